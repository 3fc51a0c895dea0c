"""Opens a video. The format is told from the content, never from a name."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, BinaryIO, Protocol

from wdsprep.errors import Rejected, require
from wdsprep.limits import Limits
from wdsprep.media.video import formats
from wdsprep.records import Size
from wdsprep.storage.liveness import beat

if TYPE_CHECKING:
    from wdsprep.media.video.frames import Frame

_RECENT = 10  # more frames than the search for cuts reads ahead, so that the next clip needs no seek back


def is_video(file: BinaryIO) -> bool:
    """A GIF or a WebP is one if it has several frames. Leaves the position at 0."""
    format = formats.format_of(file)
    moves = formats.has_several_pictures(file, format) if format in formats.ANIMATIONS else bool(format)
    file.seek(0)
    return moves


class Decoder(Protocol):
    size: Size
    fps: float
    duration: float
    last_time: float
    longest_hold: float

    def frames(self, since: float) -> Generator["Frame", None, None]:
        """In order, from a frame at or before that time."""

    def is_worth_seeking(self, now: float, wanted: float) -> bool: ...

    def close(self) -> None: ...


def _open(file: BinaryIO, limits: Limits) -> Decoder:
    format = formats.format_of(file)
    if not format:
        file.seek(0)
        head = file.read(16)
        detail = f"no mp4, mov, mkv, webm, avi, GIF or WebP starts with {head!r}" if head else "the file is empty"
        raise Rejected("unreadable_video", detail)
    formats.check_whole(file, format, limits)
    if format in formats.ANIMATIONS:
        from wdsprep.media.video.animations import Animation

        return Animation(file, format, limits)
    require("av", "reading a video", "video")
    from wdsprep.media.video.decoding import Movie

    return Movie(file, format, limits)


class Video:
    """All times are seconds after its first frame. The file stays the caller's to close."""

    def __init__(self, file: BinaryIO, limits: Limits) -> None:
        self.limits = limits
        self._decoder = decoder = _open(file, limits)
        self.size = decoder.size  # as a player shows it
        self.fps = decoder.fps  # of a variable rate, the mean
        self.duration = decoder.duration  # by its frames, whatever its header says
        self.last_time = decoder.last_time  # of its last frame
        self.longest_hold = decoder.longest_hold  # a longer wait for the next frame may be a hole
        self._running: Generator[Frame, None, None] | None = None
        self._recent: list[Frame] = []  # the last that were decoded

    def __enter__(self) -> "Video":
        return self

    def __exit__(self, *error: object) -> None:
        self._stop()
        self._decoder.close()

    def _stop(self) -> None:
        if self._running:
            self._running.close()
        self._running, self._recent = None, []

    def _can_go_on_to(self, time: float) -> bool:
        if not self._recent or self._recent[0].time > time:
            return False
        return not self._decoder.is_worth_seeking(self._recent[-1].time, time)

    def frames(self, since: float = 0.0) -> Iterator["Frame"]:
        """From the last frame at or before that time. A further call ends the use of this one's result."""
        since = max(since, 0.0)
        if not (self._running and self._can_go_on_to(since)):
            self._stop()
            self._running = self._decoder.frames(since)
        waiting = []
        for frame in self._onward(self._running):
            if frame.time <= since:
                waiting = [frame]
            else:
                yield from waiting
                waiting = []
                yield frame
        yield from waiting

    def _onward(self, running: Iterator["Frame"]) -> Iterator["Frame"]:
        yield from self._recent
        try:
            for frame in running:
                beat()
                self._recent = [*self._recent[1 - _RECENT :], frame]
                yield frame
        except Exception:  # the next call must not take this for the video's end
            self._stop()
            raise
