"""Carries out a `Crop`, with Pillow's filters at the speed of torch's uint8 kernels."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from wdsprep.media.images.decode import Decoded
from wdsprep.media.images.geometry import Crop
from wdsprep.media.images.spec import ImageSpec
from wdsprep.records import Size

# torch's uint8 resize is vectorised for AVX2 and up; elsewhere Pillow's is the faster.
_TORCH_FILTERS = ("bicubic", "bilinear") if "AVX" in torch.backends.cpu.get_cpu_capability() else ()
_MAX_WASTE = 16


def _resize(pixels: np.ndarray, size: Size, resample: str, exact: bool = True) -> np.ndarray:
    if pixels.shape[1::-1] == size:
        return pixels
    if exact or resample not in _TORCH_FILTERS:
        return np.array(Image.fromarray(pixels).resize(size, Image.Resampling[resample.upper()]))
    batch = torch.from_numpy(np.ascontiguousarray(pixels))[None].permute(0, 3, 1, 2)  # channels-last
    return interpolate(batch, size[::-1], mode=resample, antialias=True)[0].permute(1, 2, 0).numpy()


def _resample(pixels: np.ndarray, size: Size, resample: str, box: Sequence[float]) -> np.ndarray:
    height, width = pixels.shape[:2]
    inside = box[0], box[1], min(box[2], width), min(box[3], height)
    return np.array(Image.fromarray(pixels).resize(size, Image.Resampling[resample.upper()], inside))


def apply_crop(pixels: np.ndarray, crop: Crop, resample: str, exact: bool) -> np.ndarray:
    """`pixels` are those of the crop's region, as [H, W, 3] or, with `exact`, as [H, W]."""
    for _ in range(crop.halvings):
        pixels = _resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2), "box")
    left, top, right, bottom = crop.window
    box = [share * pixels.shape[1 - at % 2] for at, share in enumerate(crop.shares or (0, 0, 1, 1))]
    if crop.resized[0] * crop.resized[1] > _MAX_WASTE * crop.size[0] * crop.size[1]:
        # A sliver of 1 x 5000 would be blown up to a gigabyte: resample only the window.
        scales = [(box[axis + 2] - box[axis]) / crop.resized[axis] for axis in (0, 1)]
        window = [box[at % 2] + edge * scales[at % 2] for at, edge in enumerate(crop.window)]
        return _resample(pixels, crop.size, resample, window)
    if crop.shares:
        pixels = _resample(pixels, crop.resized, resample, box)
    else:
        pixels = _resize(pixels, crop.resized, resample, exact)
    if top < 0 or bottom > crop.resized[1]:
        return np.pad(pixels, [(-top, bottom - crop.resized[1]), (0, 0), (0, 0)][: pixels.ndim])
    return pixels[top:bottom, left:right]


def least_share(crop: Crop, spec: ImageSpec) -> float:
    """Of the image's sides, that must be decoded for this crop."""
    if spec.draft and not crop.halvings and not crop.shares:
        return min(1.0, max(crop.scale))
    return 1.0


def cut_pixels(decoded: Decoded, crop: Crop, spec: ImageSpec, exact: bool = False) -> np.ndarray:
    """uint8 [H, W, 3] of the crop's size. `exact` gives Pillow's very pixels; torch rounds a few the other way."""
    return apply_crop(decoded.region(crop.region), crop, spec.resample, exact)
