"""Carries out a `Crop`, with Pillow's filters at the speed of torch's uint8 kernels."""

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from wdsprep.images.decode import Decoded
from wdsprep.images.geometry import Crop
from wdsprep.images.spec import ImageSpec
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


def _apply(pixels: np.ndarray, crop: Crop, resample: str, exact: bool) -> np.ndarray:
    for _ in range(crop.halvings):
        pixels = _resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2), "box")
    left, top, right, bottom = crop.window
    if crop.resized[0] * crop.resized[1] > _MAX_WASTE * crop.size[0] * crop.size[1]:
        # A sliver of 1 x 5000 would be blown up to a gigabyte: resample only the window.
        x, y = pixels.shape[1] / crop.resized[0], pixels.shape[0] / crop.resized[1]
        box = left * x, top * y, min(right * x, pixels.shape[1]), min(bottom * y, pixels.shape[0])
        return np.array(Image.fromarray(pixels).resize(crop.size, Image.Resampling[resample.upper()], box))
    pixels = _resize(pixels, crop.resized, resample, exact)
    if top < 0 or bottom > crop.resized[1]:
        return np.pad(pixels, ((-top, bottom - crop.resized[1]), (0, 0), (0, 0)))
    return pixels[top:bottom, left:right]


def least_share(crop: Crop, spec: ImageSpec) -> float:
    """Of the image's sides, that must be decoded for this crop."""
    if spec.draft and not crop.halvings:
        return min(1.0, max(crop.scale))
    return 1.0


def cut_pixels(decoded: Decoded, crop: Crop, spec: ImageSpec, exact: bool = False) -> np.ndarray:
    """uint8 [H, W, 3] of the crop's size. `exact` gives Pillow's very pixels; torch rounds a few the other way."""
    return _apply(decoded.region(crop.region), crop, spec.resample, exact)
