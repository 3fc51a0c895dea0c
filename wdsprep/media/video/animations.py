"""Animated GIF and WebP, which Pillow decodes."""

import array
import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import BinaryIO

import numpy as np
from PIL import Image

from wdsprep.errors import Rejected, describe
from wdsprep.limits import Limits
from wdsprep.media.images.color import to_srgb
from wdsprep.media.images.decode import pillow_settings
from wdsprep.media.images.spec import WHITE, ImageSpec
from wdsprep.media.video import formats
from wdsprep.media.video.frames import LONGEST_STILL, THUMBNAIL, Frame, usual_gaps
from wdsprep.media.video.shared_file import SharedFile

# Browsers show a frame for 100 ms if it asks for 10 or fewer, and animations are made to look right in them.
_TOO_QUICK, _USUAL_DELAY = 10, 100


class _Drawn(Frame):
    def __init__(self, time: float, image: Image.Image, profile: bytes | None) -> None:
        super().__init__(time, image.size)
        self._image, self._profile = image, profile

    def pixels(self, spec: ImageSpec, share: float) -> np.ndarray:
        return np.array(to_srgb(self._image, b"", self._profile if spec.color == "srgb" else None, spec.background))

    def shrunk(self) -> np.ndarray:
        return np.array(to_srgb(self._image.resize(THUMBNAIL, Image.Resampling.BOX), b"", None, WHITE))


class Animation:
    """It is played once, however often it loops."""

    longest_hold: float = LONGEST_STILL

    def __init__(self, file: BinaryIO, format: str, limits: Limits) -> None:
        self._file, self._format = file, format.upper()
        self._starts = array.array("q", [0])  # of each frame in milliseconds, and then the end
        pictures = formats.pictures_in(file, format)
        for picture in itertools.islice(pictures, limits.frames):
            formats.check_size(picture.canvas, limits)
            if len(self._starts) == 1:
                self.size = picture.canvas
            elif picture.canvas[0] > self.size[0] or picture.canvas[1] > self.size[1]:
                raise Rejected("size_changes", f"frame {len(self._starts)} reaches past the edge of the first")
            delay = picture.milliseconds if picture.milliseconds > _TOO_QUICK else _USUAL_DELAY
            self._starts.append(self._starts[-1] + delay)
        if next(pictures, None):
            raise formats.too_many_frames(limits)
        count = len(self._starts) - 1
        if not count or 0 in self.size:
            raise Rejected("unreadable_video", "it has no frames")
        self.last_time, self.duration = self._starts[-2] / 1000, self._starts[-1] / 1000
        # The last frame often waits for the loop to start again, which says nothing about the rate.
        gaps = usual_gaps([later - earlier for earlier, later in itertools.pairwise(self._starts[:-1])])
        self.fps = 1000 * len(gaps) / sum(gaps) if gaps else 1 / self.duration

    def frames(self, since: float) -> Generator[Frame, None, None]:
        """Each frame is drawn over the ones before it, so this always starts at the first."""
        file = SharedFile(self._file)
        with _rejecting_faults(file, 0):
            image = Image.open(file, formats=[self._format])  # type: ignore[arg-type]
        for number, start in enumerate(self._starts[:-1]):
            with _rejecting_faults(file, start / 1000):
                image.seek(number)
                drawn = image.convert("RGBA" if image.has_transparency_data else "RGB")
            yield _Drawn(start / 1000, drawn, image.info.get("icc_profile"))

    def is_worth_seeking(self, now: float, wanted: float) -> bool:
        return False

    def close(self) -> None:
        """Only a running `frames` holds anything."""


@contextlib.contextmanager
def _rejecting_faults(file: SharedFile, time: float) -> Iterator[None]:
    try:
        with pillow_settings():
            yield
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise nearly anything
        raise Rejected("damaged_video", f"at {time:.2f} s: {describe(error)}") from None
    finally:
        file.raise_fault()
