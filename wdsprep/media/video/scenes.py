"""Finds scene cuts, on thumbnails of the source's frames.

A cut is a jump that stands out from the motion around it, after which the picture is another one, and which is
no edge of a flash. Fades and dissolves are not found.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from wdsprep.media.video.frames import THUMBNAIL, Frame, difference

_CONTEXT = 6  # frames on each side. It is also the longest flash.
_LEAST_JUMP = 5.0  # in levels of 255, which a cut between two dark shots still has
_STANDS_OUT = 2.5  # times the motion around it
_LIKENESS = 0.85  # a correlation above which two pictures show the same
_SHIFT = 4  # how far a camera may have jerked, in a thumbnail's pixels
_BLACK = 8  # in levels of 255
_WIDEST_BAR = 17  # in a thumbnail's pixels, as beside a picture of 9:16 in a frame of 16:9


def _centered(pixels: np.ndarray) -> np.ndarray:
    return pixels - pixels.mean((0, 1))


def _bar(brightest: np.ndarray) -> int:
    """The width of the black bars at both ends of a row of levels, with the pixel in which each ends."""
    is_lit = np.maximum(brightest, brightest[::-1]) > _BLACK
    width = int(is_lit.argmax())
    return min(width + 1, _WIDEST_BAR) if width else 0


def _without_bars(one: np.ndarray, other: np.ndarray) -> list[np.ndarray]:
    """Two shots of a phone's video in a wide frame would be alike for their bars alone."""
    brightest = np.maximum(one, other)
    top, left = _bar(brightest.max((1, 2))), _bar(brightest.max((0, 2)))
    return [pixels[top : len(pixels) - top, left : pixels.shape[1] - left] for pixels in (one, other)]


def _is_same_picture(one: np.ndarray, other: np.ndarray) -> bool:
    """But for its brightness, its contrast and a small shift."""
    one, other = _without_bars(one, other)
    height, width = one.shape[0] - 2 * _SHIFT, one.shape[1] - 2 * _SHIFT
    middle = _centered(one[_SHIFT:-_SHIFT, _SHIFT:-_SHIFT])
    for top, left in itertools.product(range(2 * _SHIFT + 1), repeat=2):
        part = _centered(other[top : top + height, left : left + width])
        if (middle * part).sum() > _LIKENESS * np.sqrt((middle**2).sum() * (part**2).sum()):
            return True
    return False


def _is_flash(before: Sequence[np.ndarray], after: Sequence[np.ndarray]) -> bool:
    """Whether the brighter side of a jump soon looks like the darker side again. Both lead away from the jump."""
    dark, bright = sorted((before, after), key=lambda side: side[0].sum())
    jump = difference(dark[0], bright[0])
    if bright[0].mean() - dark[0].mean() < 0.75 * jump:  # light only adds
        return False
    return any(difference(dark[0], one) < jump / 2 or _is_same_picture(dark[0], one) for one in bright[1:])


def _is_cut(thumbnails: Sequence[np.ndarray], jumps: Sequence[float], at: int) -> bool:
    """`jumps` has each thumbnail's difference from the one before it."""
    if jumps[at] < _LEAST_JUMP * (1 - 2 * _WIDEST_BAR / THUMBNAIL[0]):  # since bars never change
        return False
    # The second largest, because a further cut may be near, and because drawn films hold each picture for a while.
    around = sorted([0.0, 0.0, *jumps[max(at - _CONTEXT, 0) : at], *jumps[at + 1 : at + 1 + _CONTEXT]])[-2]
    if jumps[at] < _STANDS_OUT * around:
        return False
    before, after = thumbnails[at - 1 :: -1], thumbnails[at:]
    if difference(*_without_bars(before[0], after[0])) < _LEAST_JUMP:
        return False
    return not _is_same_picture(before[0], after[0]) and not _is_flash(before, after)


def with_cuts(frames: Iterable[Frame]) -> Iterator[tuple[Frame, bool]]:
    """Each frame, and whether a new shot starts with it. This reads a few frames ahead."""
    waiting: collections.deque[Frame] = collections.deque()
    thumbnails: list[np.ndarray] = []
    jumps: list[float] = []

    def judged() -> tuple[Frame, bool]:
        is_cut = _is_cut(thumbnails, jumps, len(thumbnails) - len(waiting))
        return waiting.popleft(), is_cut

    for frame in frames:
        jumps.append(difference(thumbnails[-1], frame.thumbnail) if thumbnails else 0.0)
        thumbnails.append(frame.thumbnail)
        waiting.append(frame)
        del thumbnails[: -2 * _CONTEXT - 2], jumps[: -2 * _CONTEXT - 2]
        if len(waiting) > _CONTEXT:
            yield judged()
    while waiting:
        yield judged()
