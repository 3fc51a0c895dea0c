"""The controls that a text encoder sees, as tensors that travel with a batch. Their sizes may differ within it."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from PIL import Image, ImageOps

from wdsprep.encoders.base import ON_HOST
from wdsprep.encoders.prompt import NAME
from wdsprep.media.images.spec import View

Controls = list[Image.Image]  # of one sample, in order


def _tensor_names(view: str) -> tuple[str, str]:
    return f"{NAME}/{view}/pixels{ON_HOST}", f"{NAME}/{view}/sides{ON_HOST}"


def pack(pictures: Mapping[str, Sequence[np.ndarray]]) -> dict[str, np.ndarray]:
    """`pictures` has each sample's uint8 [H, W, 3], by view."""
    tensors: dict[str, np.ndarray] = {}
    for view, rows in pictures.items():
        sides = np.array([row.shape[:2] for row in rows])
        pixels = np.zeros((len(rows), *sides.max(0), 3), np.uint8)
        for padded, row in zip(pixels, rows, strict=True):
            padded[: row.shape[0], : row.shape[1]] = row
        tensors |= dict(zip(_tensor_names(view), (pixels, sides), strict=True))
    return tensors


def _of_view(tensors: Mapping[str, torch.Tensor], view: View, mirrored: bool) -> list[Image.Image]:
    pixels, sides = (tensors[name].numpy() for name in _tensor_names(view.name))
    pictures = [Image.fromarray(row[:height, :width]) for row, (height, width) in zip(pixels, sides, strict=True)]
    if mirrored and view.spec.flip:
        return [ImageOps.mirror(picture) for picture in pictures]
    return pictures


def unpack(tensors: Mapping[str, torch.Tensor], views: Sequence[View], mirrored: bool) -> list[Controls]:
    """For each sample. A view that the batch lacks is left out."""
    present = [view for view in views if _tensor_names(view.name)[0] in tensors]
    by_view = [_of_view(tensors, view, mirrored) for view in present]
    return [list(controls) for controls in zip(*by_view, strict=True)]
