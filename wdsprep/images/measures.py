"""A few numbers about a whole image, by which `remix` filters and finds duplicates.

All but the file's hash come from one grey thumbnail of a fixed size, so they do not depend on the recipe's size or crop.
Stored measures are compared with those of later releases: never change how one is computed.
"""

import functools
import hashlib
import math
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from wdsprep.images.decode import Decoded, decode_whole
from wdsprep.images.spec import ImageSpec
from wdsprep.records import Size

_LONG_SIDE = 256  # of the thumbnail
_LEAST_SIDE = 16
_FREQUENCIES = 16  # along each axis, so the perceptual hash has 256 bits
_NOISE = 0.005  # in grey levels: a cosine that is weaker than this may come from rounding alone
_LEAST_DRAFT = 384  # a JPEG that is decoded any smaller has lost some of the thumbnail's detail


def _whole_pixels(data: bytes, decoded: Decoded) -> np.ndarray:
    """The pixels that are at hand, unless `image.draft` has made them too small."""
    full_side = max(decoded.header.size)
    if max(decoded.pixels.shape[:2]) >= min(full_side, _LEAST_DRAFT):
        return decoded.pixels
    return decode_whole(data, decoded.header, ImageSpec(), min(1.0, _LEAST_DRAFT / full_side)).pixels


def _thumbnail(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Grey uint8 [H, W], in the shape of `size`."""
    width, height = (max(_LEAST_SIDE, round(side * _LONG_SIDE / max(size))) for side in size)
    batch = torch.from_numpy(np.ascontiguousarray(pixels))[None].permute(0, 3, 1, 2)
    # The kernel is several times as fast down the rows as along them, so the rows go first.
    for shape in ((height, pixels.shape[1]), (height, width)):
        batch = interpolate(batch, shape, mode="bilinear", antialias=True)
    return np.asarray(Image.fromarray(batch[0].permute(1, 2, 0).numpy()).convert("L"))


@functools.cache
def _cosines(length: int) -> torch.Tensor:
    """The slowest waves of the discrete cosine transform, one in each row."""
    places = (np.arange(length) + 0.5) / length
    return torch.from_numpy(np.cos(np.pi * np.outer(np.arange(_FREQUENCIES), places)) / length).float()


def _perceptual_hash(grey: np.ndarray) -> str:
    """A bit for each wave that is stronger than the median one. A flat picture gets hardly any."""
    # In torch, since NumPy's matrix product would start threads of its own in every worker.
    waves = _cosines(grey.shape[0]) @ torch.from_numpy(grey.astype(np.float32)) @ _cosines(grey.shape[1]).T
    strengths = waves.numpy().ravel()
    median = np.sort(strengths)[len(strengths) // 2 - 1]
    return np.packbits(strengths > median + _NOISE).tobytes().hex()


def _variance(values: np.ndarray) -> float:
    values = values.astype(np.float32).ravel()
    values -= values.mean()
    return float(np.einsum("i,i", values, values)) / len(values)


def _laplacian(grey: np.ndarray) -> np.ndarray:
    grey = grey.astype(np.int16)
    neighbours = grey[:-2, 1:-1] + grey[2:, 1:-1] + grey[1:-1, :-2] + grey[1:-1, 2:]
    return neighbours - 4 * grey[1:-1, 1:-1]


def measure(data: bytes, decoded: Decoded) -> dict[str, Any]:
    """`data` is the image's file."""
    grey = _thumbnail(_whole_pixels(data, decoded), decoded.header.size)
    return {
        "sha256": hashlib.sha256(data).hexdigest(),
        "phash": _perceptual_hash(grey),
        "sharpness": round(_variance(_laplacian(grey)), 2),
        "contrast": round(math.sqrt(_variance(grey)), 2),
    }
