"""Cuts a tree's sorted samples into units.

A planned unit keeps the name at which it begins. So a file that comes or goes changes one unit, and does not shift
all those after it.
"""

import bisect
from collections.abc import Sequence

from wdsprep.records import Unit
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.packing import Piece, Row, version_of
from wdsprep.sources.trees.beginnings import ROW_MARK, in_order, is_nameless
from wdsprep.sources.unit_sizes import ROWS_OF_ONE_VIDEO, videos_per_unit

_UNITS_TO_RECOGNISE_BY = 3


class Cutter:
    def __init__(self, names: Sequence[str], row: Row, context: Context) -> None:
        """`names` has one for each sample, and is sorted."""
        self._names, self._row, self._updating = names, row, context.updating
        self._context, self._size = context, context.spec.samples_per_unit(len(names))
        self._videos = [context.is_video(name.partition(ROW_MARK)[0]) for name in names] if context.video else []
        self._weight = 1.0  # of a video, in pictures

    def _size_at(self, start: int) -> int:
        """Of a new unit that begins there. The rows of one video stay together, unless they are many."""
        if self._weight == 1:
            return self._size
        end, load = start, 0.0
        while end < len(self._names):
            is_the_same_video = ROW_MARK in self._names[end] and end - start < ROWS_OF_ONE_VIDEO
            if round(load) >= self._size and not is_the_same_video:
                break
            load, end = load + (self._weight if self._videos[end] else 1), end + 1
        return end - start + max(0, self._size - round(load))

    def pieces(self, source: str, listing: Listing) -> list[Piece]:
        if videos := sum(self._videos):
            self._weight = self._size / videos_per_unit(videos, self._context, listing)
        known = listing.planned.get(source) or self._planned_under_another_name(listing)
        planned = in_order(known)
        if not planned:
            return self._new_pieces([range(len(self._names))], 0)
        starts = self._starts(planned)
        if not self._updating:
            starts[0] = 0
        pieces, leftovers = [], [range(starts[0])]
        for unit, start, stop in zip(planned, starts, [*starts[1:], len(self._names)], strict=True):
            may_leave_more = self._updating or (unit is planned[-1] and unit.estimate == self._size_at(start))
            end = self._end_of(unit, start, stop, may_leave_more)
            if start < end and unit.span:
                pieces.append(Piece(range(start, end), unit.span, self._names[start]))
            leftovers.append(range(end, stop))
        return pieces + self._new_pieces(leftovers, max(unit.span[1] for unit in planned if unit.span))

    def _start_of(self, unit: Unit) -> int:
        if unit.first:
            return bisect.bisect_left(self._names, unit.first)
        start, _ = unit.span or (0, 0)  # a plan need not say where it begins
        return min(start, len(self._names))

    def _starts(self, planned: Sequence[Unit]) -> list[int]:
        """A unit that has no name to begin at begins where the one before it would end."""
        starts = [self._start_of(unit) for unit in planned]
        for at, unit in enumerate(planned):
            if is_nameless(unit):
                named = (starts[later] for later in range(at, len(planned)) if not is_nameless(planned[later]))
                starts[at] = at and min(starts[at - 1] + planned[at - 1].estimate, next(named, len(self._names)))
        return starts

    def _is_intact(self, unit: Unit, start: int) -> bool:
        numbers = range(start, min(start + unit.estimate, len(self._names)))
        return version_of(list(map(self._row, numbers))) == unit.version

    def _end_of(self, unit: Unit, start: int, stop: int, may_leave_more: bool) -> int:
        """A unit takes all up to the next one's start, unless it would change only by that, or grow too large."""
        if may_leave_more and start + unit.estimate < stop and self._is_intact(unit, start):
            return start + unit.estimate
        if stop - start > 2 * max(size := self._size_at(start), unit.estimate):
            return start + size
        return stop

    def _new_pieces(self, stretches: Sequence[range], span_start: int) -> list[Piece]:
        pieces = []
        for stretch in stretches:
            while stretch:
                size = self._size_at(stretch.start)
                numbers, stretch = stretch[:size], stretch[size:]
                pieces.append(Piece(numbers, (span_start, span_start + len(numbers)), self._names[numbers[0]]))
                span_start += len(numbers)
        return pieces

    def _planned_under_another_name(self, listing: Listing) -> Sequence[Unit]:
        """A tree that has moved must be cut as before, or its units could not be recognised."""
        for source, units in listing.planned.items():
            if source in listing.named:
                continue
            planned = in_order(units)
            beginnings = zip(planned, self._starts(planned), strict=True)
            present = [(x, start) for x, start in beginnings if is_nameless(x) or (x.first and self._has(x.first))]
            some = present[:: max(1, len(present) // _UNITS_TO_RECOGNISE_BY)]
            if any(self._is_intact(unit, start) for unit, start in some):
                return units
        return []

    def _has(self, name: str) -> bool:
        position = bisect.bisect_left(self._names, name)
        return position < len(self._names) and self._names[position] == name
