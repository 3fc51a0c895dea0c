"""Chooses a video's clips, and takes their frames as the video goes by.

A clip is a row of moments, `start + N / fps`. Each moment shows the source's frame that is nearest to it or, in
a long wait for the next frame, the one that a player shows.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from wdsprep.errors import Rejected
from wdsprep.media.video import formats
from wdsprep.media.video.frames import LONGEST_STILL, Frame, difference
from wdsprep.media.video.reading import Video
from wdsprep.media.video.scenes import with_cuts
from wdsprep.media.video.spec import VideoSpec
from wdsprep.records import Clip

Rendered = TypeVar("Rendered")
Kept = Callable[[int], Iterable[int]]  # from a clip's length to the places whose frames are kept whole

_TIE = 2**-17  # seconds. A moment halfway between two frames takes the earlier, however its sum was rounded.
_ROUNDING = 0.001  # tables give times in milliseconds
_EARLIEST = 0.1  # seconds by which a frame may be shown before its time
_UNCHANGED = 0.5  # in levels of 255. A cursor or a typed word changes a thumbnail by less.


@dataclass(frozen=True, slots=True)
class Taken(Generic[Rendered]):
    clip: Clip
    frames: list[Rendered]
    kept: dict[int, Frame]
    motion: float  # the mean difference between the thumbnails of one frame and the next, in levels of 255
    repeated: int  # frames that are shown again, because the source's rate is lower


@dataclass(frozen=True, slots=True)
class _Turn:
    """A source's frame, and the moments to which it is the nearest."""

    frame: Frame
    since: float
    until: float
    ends_shot: bool


def _until(time: float, next_time: float) -> float:
    """The last moment that shows a frame, from its time and the next one's."""
    return max((time + next_time) / 2, next_time - _EARLIEST) + _TIE


def _last_moment(video: Video) -> float:
    return _until(video.last_time, min(video.duration, video.last_time + LONGEST_STILL))


def _is_a_hole(video: Video, frame: Frame, following: Frame) -> bool:
    """A screen recorder writes no frames while nothing moves. If the picture has moved on, frames were lost."""
    wait = following.time - frame.time
    if wait <= video.longest_hold:
        return False
    return wait > LONGEST_STILL or difference(frame.thumbnail, following.thumbnail) > _UNCHANGED


def _turns(video: Video, since: float, find_cuts: bool) -> Iterator[_Turn]:
    """A hole in the video ends a shot as a cut does, and the moments in it belong to no frame."""
    frames = video.frames(since)
    marked = with_cuts(frames) if find_cuts else ((frame, False) for frame in frames)
    half_frame = min(0.5 / video.fps, _EARLIEST)
    start = -math.inf if since <= 0 else None
    for (frame, _), (following, is_cut) in itertools.pairwise(itertools.chain(marked, [(None, True)])):
        assert frame
        is_last = not following or _is_a_hole(video, frame, following)
        if following and not is_last:
            until = _until(frame.time, following.time)
        else:
            until = _last_moment(video) if frame.time == video.last_time else frame.time + half_frame + _TIE
        yield _Turn(frame, frame.time if start is None else start, until, is_cut or is_last)
        start = None if is_last else until


@dataclass(frozen=True, slots=True)
class _Shown(Generic[Rendered]):
    """What is held of one moment. The whole frame is large, so it is held only where it may be asked for."""

    time: float
    rendered: Rendered
    thumbnail: np.ndarray
    frame: Frame | None


class _Take(Generic[Rendered]):
    """The moments from one start, as far as they have gone by."""

    def __init__(self, start: float, fps: float, render: Callable[[Frame], Rendered], places: set[int]) -> None:
        self.start, self.fps, self._render, self._places = start, fps, render, places
        self.shown: list[_Shown[Rendered]] = []

    @property
    def next_moment(self) -> float:
        return self.start + len(self.shown) / self.fps

    def add(self, frame: Frame) -> None:
        is_repeat = bool(self.shown) and self.shown[-1].time == frame.time
        rendered = self.shown[-1].rendered if is_repeat else self._render(frame)
        whole = frame if len(self.shown) in self._places else None
        self.shown.append(_Shown(frame.time, rendered, frame.thumbnail, whole))

    def taken(self, clip: Clip, kept: Kept, offset: int = 0) -> Taken[Rendered]:
        shown = self.shown[offset : offset + clip.frames]
        steps = list(itertools.pairwise(shown))
        motion = sum(difference(one.thumbnail, other.thumbnail) for one, other in steps) / max(len(steps), 1)
        return Taken(
            clip,
            [one.rendered for one in shown],
            {place: frame for place in kept(clip.frames) if (frame := shown[place].frame)},
            round(motion, 4),
            sum(one.time == other.time for one, other in steps),
        )


def take_clip(video: Video, clip: Clip, render: Callable[[Frame], Rendered], kept: Kept) -> Taken[Rendered]:
    """A known clip again, or a control's frames at the moments of its target."""
    last = clip.start + (clip.frames - 1) / clip.fps
    if last > _last_moment(video):
        raise Rejected("too_short", f"it has {video.duration:.2f} s, and the clip needs a frame at {last:.2f} s")
    take = _Take(clip.start, clip.fps, render, set(kept(clip.frames)))
    for turn in _turns(video, clip.start, find_cuts=False):
        if take.next_moment < turn.since - _TIE:
            break
        while take.next_moment <= turn.until:
            take.add(turn.frame)
            if len(take.shown) == clip.frames:
                return take.taken(clip, kept)
    raise Rejected("damaged_video", f"it has no frame near {take.next_moment:.2f} s")


class _Chooser(Generic[Rendered]):
    """Chooses among the frames of one stretch of a video."""

    def __init__(
        self,
        video: Video,
        spec: VideoSpec,
        stretch: tuple[float, float],
        render: Callable[[Frame], Rendered],
        kept: Kept,
    ) -> None:
        self._video, self._spec, self._render, self._kept = video, spec, render, kept
        self._fps = spec.rate or video.fps
        # The frames from `_begin` to just before `_end` are the stretch's.
        self._begin, self._end = stretch[0] - _ROUNDING, stretch[1] - _ROUNDING
        self._last = min(_last_moment(video), self._end)
        self._zero = self._moment_of_first_frame()
        self._places: dict[int, set[int]] = {}
        self.has_met_cut = False

    def _moment_of_first_frame(self) -> float:
        """Half a frame early, if a clip is then one length longer and still repeats no frame.

        Many videos last exactly 5 s, and so do the 80 steps between 81 frames at 16 a second.
        """
        early = -0.5 / self._video.fps
        if self._video.fps < 1.01 * self._fps or self._begin > 0:
            return 0.0
        longer, usual = (self._spec.fitting(self._moments(start, self._last)) for start in (early, 0.0))
        return early if longer > usual else 0.0

    def _moments(self, start: float, last: float) -> int:
        return max(math.floor((last - start) * self._fps) + 1, 0)

    def _lengths(self, available: int) -> Iterator[int]:
        """Of the clips that so many moments give."""
        while length := self._spec.fitting(available):
            yield length
            available -= length
            if self._spec.clips != "chunk":
                return

    def _new_take(self, start: float, length: int) -> _Take[Rendered]:
        """A cut may end it early, so it keeps the frames that any shorter clips would ask for."""
        if length not in self._places:
            places = self._places.setdefault(length, set())
            for lengths in {tuple(self._lengths(available)) for available in range(1, length + 1)}:
                for offset, one in _with_offsets(lengths):
                    places.update(offset + place for place in self._kept(one))
        return _Take(start, self._fps, self._render, self._places[length])

    def _clips_of(self, take: _Take[Rendered]) -> Iterator[Taken[Rendered]]:
        for offset, length in _with_offsets(list(self._lengths(len(take.shown)))):
            clip = Clip(take.start + offset / self._fps, length, self._fps, self._video.fps)
            yield take.taken(clip, self._kept, offset)

    def _sweep(self, begin: float, last: float) -> Iterator[Taken[Rendered]]:
        """One clip after the other, among the moments from `begin` to `last`."""
        take: _Take[Rendered] | None = None
        length = 0
        for turn in _turns(self._video, begin, self._spec.cuts == "avoid"):
            frame = turn.frame
            if frame.time < self._begin or turn.until < begin:
                continue
            if frame.time >= self._end:
                break
            start = begin if turn.since <= begin and begin > self._begin else (frame.time or self._zero)
            while not take or take.next_moment <= turn.until:
                if not take or len(take.shown) == length:
                    start = take.next_moment if take else start
                    if not (length := self._spec.fitting(self._moments(start, last))):
                        return
                    take = self._new_take(start, length)
                take.add(frame)
                if len(take.shown) == length:
                    yield from self._clips_of(take)
                    if not self._spec.fitting(self._moments(take.next_moment, last)):
                        return
            if turn.ends_shot:
                self.has_met_cut |= frame.time < self._video.last_time
                if len(take.shown) < length:
                    yield from self._clips_of(take)
                take = None
        if take and len(take.shown) < length:
            yield from self._clips_of(take)

    def _spread(self, count: int) -> Iterator[Taken[Rendered]]:
        """Each clip lies in the middle of its own part of the stretch, unless a cut is in its way."""
        first = max(math.ceil(self._begin * self._video.fps), 0) / self._video.fps or self._zero
        total = self._moments(first, self._last)
        if not (length := self._spec.fitting(total)):
            return
        count = min(count, total // length)
        found = 0
        for part in range(count):
            low, high = part * total // count, (part + 1) * total // count
            last = min(first + (high - 0.5) / self._fps, self._last)
            for moment in dict.fromkeys([(low + high - length) // 2, low]):
                if taken := next(self._sweep(first + moment / self._fps if moment else self._begin, last), None):
                    found += 1
                    yield taken
                    break
        if count > 1 and not found:  # the only long shot may lie across two parts
            yield from self._spread(1)

    def clips(self) -> Iterator[Taken[Rendered]]:
        placement = self._spec.clips
        if placement in ("head", "chunk"):
            return itertools.islice(self._sweep(self._begin, self._last), 1 if placement == "head" else None)
        return self._spread(placement if isinstance(placement, int) else 1)


def _with_offsets(lengths: Sequence[int]) -> Iterator[tuple[int, int]]:
    return zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)


def _attempts(spec: VideoSpec) -> list[VideoSpec]:
    """Where clips are allowed too, a single frame is the last resort, and a video gives only one."""
    if spec.frames[0] > 1 or spec.longest == 1:
        return [spec]
    placement = "head" if spec.clips in ("head", "chunk") else "middle"
    single = spec.model_copy(update={"frames": (1,), "clips": placement, "cuts": "ignore"})
    return [spec.model_copy(update={"frames": spec.frames[1:]}), single]


def choose_clips(
    video: Video,
    spec: VideoSpec,
    stretch: tuple[float, float | None],
    render: Callable[[Frame], Rendered],
    kept: Kept,
) -> Iterator[Taken[Rendered]]:
    """Gives at least one clip, or raises Rejected. Damage further on can also be raised after some clips."""
    start, end = stretch[0], math.inf if stretch[1] is None else stretch[1]
    if start and start >= video.duration:
        raise Rejected("outside_video", f"its span starts at {start:.2f} s, and the video has {video.duration:.2f} s")
    fps, seconds = spec.rate or video.fps, max(min(end, video.duration) - start, 0)
    if seconds * fps > video.limits.frames:
        raise formats.too_many_frames(video.limits)
    for attempt in _attempts(spec):
        chooser, is_empty = _Chooser(video, attempt, (start, end), render, kept), True
        for taken in chooser.clips():
            is_empty = False
            yield taken
            del taken  # or it would be held while the next is taken
        if not is_empty:
            return
    needed = f"{spec.frames[0]} frames at {fps:.4g} fps need {spec.frames[0] / fps:.2f} s"
    if chooser.has_met_cut:
        raise Rejected("no_long_shot", f"its {seconds:.2f} s are broken up by cuts or holes, and {needed}")
    raise Rejected("too_short", f"it has {seconds:.2f} s, and {needed}")
