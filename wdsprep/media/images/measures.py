"""A few numbers about a whole image, by which `remix` filters and finds duplicates.

All but the file's hash come from one thumbnail of a fixed size, whatever the recipe's size or crop.
Every sum is of whole numbers that a float64 holds exactly, so its order, and with that the processor, does not matter.
Stored measures are compared with those of later releases: never change how one is computed.
"""

import base64
import functools
import hashlib
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from wdsprep.media.images.color import srgb_transform
from wdsprep.media.images.decode import Decoded, Header, decode_whole
from wdsprep.media.images.likeness import COLORS, GRID_SIDE, HASH_SIDE
from wdsprep.media.images.spec import ImageSpec
from wdsprep.records import Size

_LONG_SIDE = 128  # of the thumbnail
_LEAST_SIDE = 16
_LINES_PER_ROW = 3  # so many lines of a large image make one row of the thumbnail
_NOISE = 0.005  # in grey levels: a cosine that is weaker than this may come from rounding alone
_GROUND_LEVELS = 4  # a pixel this close to the commonest grey is part of the ground
_LEAST_MARKED_SHARE = 0.05
_BLANK_HASH = "0" * (HASH_SIDE**2 // 4)
_WAVE_HEIGHT = 2**14  # the cosines are rounded to whole numbers up to this
_LUMA = 77, 150, 29  # the shares of red, green and blue in grey, in 256ths
_LEAST_DRAFT = 256  # a JPEG that is decoded any smaller has lost some of the thumbnail's detail


class Thumbnail(NamedTuple):
    pixels: np.ndarray
    sha256: str  # of the file that it was made from
    readings: list[np.ndarray]  # the same with the file's own values, and in sRGB if its profile makes that differ


def _whole_pixels(data: bytes, decoded: Decoded) -> np.ndarray:
    """The pixels that are at hand, unless `image.draft` has made them too small."""
    full_side = max(decoded.header.size)
    if max(decoded.pixels.shape[:2]) >= min(full_side, _LEAST_DRAFT):
        return decoded.pixels
    return decode_whole(data, decoded.header, ImageSpec(), min(1.0, _LEAST_DRAFT / full_side)).pixels


def _grey(pixels: np.ndarray) -> np.ndarray:
    """int16 [H, W]. Weighing every run of three bytes, and keeping each third, is faster than parting the channels."""
    values = pixels.astype(np.uint16).ravel()
    weighed = values[:-2] * _LUMA[0]
    weighed += values[1:-1] * _LUMA[1]
    weighed += values[2:] * _LUMA[2]
    grey = weighed[::3] + 128
    grey >>= 8
    return grey.view(np.int16).reshape(pixels.shape[:2])


def _resized(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """uint8 [H, W, 3]."""
    batch = torch.from_numpy(np.ascontiguousarray(pixels))[None].permute(0, 3, 1, 2)
    # The kernel is several times as fast down the rows as along them, so the rows go first.
    for shape in ((height, pixels.shape[1]), (height, width)):
        batch = interpolate(batch, shape, mode="bilinear", antialias=True)
    return batch.numpy()[0].transpose(1, 2, 0)


def _shrunk(pixels: np.ndarray, size: Size) -> np.ndarray:
    """In the shape of `size`."""
    width, height = (max(_LEAST_SIDE, round(side * _LONG_SIDE / max(size))) for side in size)
    lines = height * _LINES_PER_ROW
    if len(pixels) >= 2 * lines:  # reading all of a large image would cost more than all the rest
        pixels = pixels[np.arange(1, 2 * lines, 2) * len(pixels) // (2 * lines)]
    return _resized(pixels, width, height)


@functools.cache
def _cosines(length: int) -> torch.Tensor:
    """The slowest waves of the discrete cosine transform, one in each row."""
    places = (np.arange(length) + 0.5) / length
    return torch.from_numpy(np.round(np.cos(np.pi * np.outer(np.arange(HASH_SIDE), places)) * _WAVE_HEIGHT))


def _is_nearly_blank(grey: np.ndarray) -> bool:
    """Slow waves show where a small mark on a plain ground lies, but not which mark it is."""
    some = grey[::2, ::2].ravel()
    ground = int(np.bincount(some).argmax())
    return bool(np.count_nonzero(np.abs(some - ground) > _GROUND_LEVELS) < _LEAST_MARKED_SHARE * len(some))


def _perceptual_hash(grey: np.ndarray) -> str:
    """A bit for each wave that is stronger than the median one."""
    height, width = grey.shape
    # In torch, since NumPy's matrix product would start threads of its own in every worker.
    strengths = (_cosines(height) @ torch.from_numpy(grey) @ _cosines(width).T).numpy().ravel()
    median = np.sort(strengths)[len(strengths) // 2 - 1]
    return np.packbits(strengths > median + _NOISE * height * width * _WAVE_HEIGHT**2).tobytes().hex()


def _variance(values: np.ndarray) -> float:
    total, squares = np.einsum("ij->", values), np.einsum("ij,ij->", values, values)
    return (int(squares) * values.size - int(total) ** 2) / values.size**2


def _laplacian(grey: np.ndarray) -> np.ndarray:
    """Of the pixels that have four neighbours."""
    edges = grey[1:-1, 1:-1] * -4
    for neighbours in (grey[:-2, 1:-1], grey[2:, 1:-1], grey[1:-1, :-2], grey[1:-1, 2:]):
        edges += neighbours
    return edges


def _readings(data: bytes, header: Header, pixels: np.ndarray) -> list[np.ndarray]:
    """One copy of a photo has lost its colour profile, and another has been converted. Both must be found."""
    transform = header.profile and srgb_transform(header.profile, "RGB")
    if not transform:
        return [pixels]
    if not header.jpeg:  # only a JPEG's pixels are converted later
        pixels = _shrunk(decode_whole(data, header, ImageSpec(color="ignore")).pixels, header.size)
    return [pixels, np.array(transform.apply(Image.fromarray(pixels)))]


def take_thumbnail(data: bytes, decoded: Decoded, sha256: str = "") -> Thumbnail:
    """`data` is the image's file, and `sha256` its digest if that is known."""
    pixels = _shrunk(_whole_pixels(data, decoded), decoded.header.size)
    return Thumbnail(pixels, sha256 or hashlib.sha256(data).hexdigest(), _readings(data, decoded.header, pixels))


def measure(thumbnail: Thumbnail) -> dict[str, Any]:
    """Call it for a batch in one go. Between two decodes, with the processor's caches cold, it takes far longer."""
    grey = _grey(thumbnail.pixels)
    levels = grey.astype(np.float64)
    grids = b"".join(_resized(pixels, GRID_SIDE, GRID_SIDE).tobytes() for pixels in thumbnail.readings)
    return {
        "sha256": thumbnail.sha256,
        "phash": _BLANK_HASH if _is_nearly_blank(grey) else _perceptual_hash(levels),
        "sharpness": round(_variance(_laplacian(grey).astype(np.float64)), 2),
        "contrast": round(math.sqrt(_variance(levels)), 2),
        COLORS: base64.b64encode(grids).decode(),
    }
