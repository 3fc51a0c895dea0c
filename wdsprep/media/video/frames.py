"""One decoded frame. It becomes RGB only when it is asked for, since most frames of a video never are."""

import abc
import dataclasses
import functools
import statistics
from collections.abc import Sequence

import numpy as np

from wdsprep.media.images.geometry import Crop, aligned
from wdsprep.media.images.resize import apply_crop
from wdsprep.media.images.spec import ImageSpec
from wdsprep.records import Size

THUMBNAIL = 48, 48
LONGEST_STILL = 10.0  # seconds for which one frame may stay on the screen
_USUAL = ImageSpec()
_MOSTLY = 0.8


class Frame(abc.ABC):
    """It stays usable after its video is closed."""

    def __init__(self, time: float, size: Size) -> None:
        self.time = time  # in seconds after the video's first frame
        self.size = size  # as a player shows it

    @abc.abstractmethod
    def pixels(self, spec: ImageSpec, share: float) -> np.ndarray:
        """Upright sRGB, uint8 [H, W, 3], of any size. `share` of the sides of `size` would be enough."""

    @abc.abstractmethod
    def shrunk(self) -> np.ndarray:
        """uint8 RGB of the size THUMBNAIL, which need not be upright."""

    @functools.cached_property
    def thumbnail(self) -> np.ndarray:
        """What cuts and motion are measured on. It is int16, so that two can be subtracted."""
        return self.shrunk().astype(np.int16)

    def cut(self, crop: Crop, spec: ImageSpec) -> np.ndarray:
        """uint8 [H, W, 3] of the crop's size, resized as a still is."""
        pixels = self.pixels(spec, 1.0 if crop.shares else max(crop.scale))
        stored = pixels.shape[1], pixels.shape[0]
        if crop.shares:
            crop = dataclasses.replace(crop, region=(0, 0, *stored))
        else:
            crop = aligned(crop, self.size, stored)  # pixels that are not square are resampled only once
        left, top, right, bottom = crop.region
        return np.ascontiguousarray(apply_crop(pixels[top:bottom, left:right], crop, spec.resample, exact=False))

    def whole(self, spec: ImageSpec = _USUAL) -> np.ndarray:
        """uint8 [H, W, 3] of `size`. The spec gives the background and the handling of colours."""
        return self.cut(Crop((0, 0, *self.size), self.size, (0, 0, *self.size)), spec)


def difference(one: np.ndarray, other: np.ndarray) -> float:
    """Between two thumbnails: the mean, in levels of 255."""
    return int(np.abs(one - other).sum()) / one.size


def usual_gaps(gaps: Sequence[int]) -> Sequence[int]:
    """Those between frames that give the rate. A few pauses or lost frames do not make it variable."""
    usual = statistics.median_low(gaps or [0])
    regular = [gap for gap in gaps if abs(gap - usual) <= usual / 4]
    return regular if len(regular) >= _MOSTLY * len(gaps) else gaps
