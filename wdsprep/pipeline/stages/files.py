"""A sample's files as the stages hold them. A picture is like a clip of one frame."""

import hashlib
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

import numpy as np

from wdsprep.limits import Limits
from wdsprep.media.images.decode import Decoded, Header, decode_whole
from wdsprep.media.images.spec import ImageSpec
from wdsprep.media.video.clips import Taken
from wdsprep.media.video.reading import Video, is_video
from wdsprep.records import SampleFile, Size

Scaled = dict[str, np.ndarray]  # one frame, by view


@dataclass(frozen=True, slots=True)
class Picture:
    """It stays compressed until its batch is full."""

    data: bytes
    header: Header
    frames = 1

    @property
    def size(self) -> Size:
        return self.header.size

    @property
    def held_bytes(self) -> int:
        return len(self.data)

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    def decoded(self, place: int, spec: ImageSpec, shrink: float = 1.0) -> Decoded:
        return decode_whole(self.data, self.header, spec, shrink)


@dataclass(frozen=True, slots=True)
class Film:
    """An open video whose clips are still to be taken."""

    video: Video
    sha256: str

    @property
    def size(self) -> Size:
        return self.video.size


class Films:
    """Keeps the last video of each of a sample's images open, since the next span or row often names it again."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._open = limits, dict[str, tuple[Film, ExitStack]]()

    def open(self, image: str, file: SampleFile, handling: AbstractContextManager[object]) -> Film | None:
        """None if the file is no video. Raises Rejected."""
        sha256 = file.sha256()
        if image in self._open and self._open[image][0].sha256 != sha256:
            self._open.pop(image)[1].close()
        if image not in self._open:
            with ExitStack() as resources:
                stream = resources.enter_context(file.open())
                if not (file.is_streamed or is_video(stream)):
                    return None
                with handling:
                    video = resources.enter_context(Video(stream, self._limits))
                self._open[image] = Film(video, sha256), resources.pop_all()
        return self._open[image][0]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][1].close()


@dataclass(frozen=True, slots=True)
class Footage:
    """One clip of a film. Only decoding tells where a clip ends, so its frames are scaled already."""

    taken: Taken[Scaled]
    size: Size  # of the source's frames
    sha256: str  # of the whole file

    @property
    def frames(self) -> int:
        return self.taken.clip.frames

    @property
    def held_bytes(self) -> int:
        scaled = sum(pixels.nbytes for pixels in self.taken.frames[0].values())
        return scaled * self.frames + 3 * self.size[0] * self.size[1] * len(self.taken.kept)

    def decoded(self, place: int, spec: ImageSpec, shrink: float = 1.0) -> Decoded:
        """One of the frames that were kept whole."""
        return Decoded(self.taken.kept[place].whole(spec), Header(self.size, 1, False, "RGB", None))

    def scaled(self, view: str) -> np.ndarray:
        """uint8 [T, H, W, 3]."""
        return np.stack([frame[view] for frame in self.taken.frames])
