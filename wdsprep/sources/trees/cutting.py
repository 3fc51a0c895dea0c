"""Cuts a tree's sorted samples into units.

A planned unit keeps the name at which it begins. So a file that comes or goes changes one unit, and does not shift
all those after it.
"""

import bisect
from collections.abc import Sequence

from wdsprep.records import Unit
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.packing import Piece, Row, version_of
from wdsprep.sources.trees.beginnings import in_order, is_nameless

_UNITS_TO_RECOGNISE_BY = 3


class Cutter:
    def __init__(self, names: Sequence[str], row: Row, context: Context) -> None:
        """`names` has one for each sample, and is sorted."""
        self._names, self._row, self._updating = names, row, context.updating
        self._size = context.spec.samples_per_unit(len(names))

    def pieces(self, source: str, listing: Listing) -> list[Piece]:
        known = listing.planned.get(source) or self._planned_under_another_name(listing)
        planned = in_order(known)
        if not planned:
            return self._new_pieces([range(len(self._names))], 0)
        starts = self._starts(planned)
        if not self._updating:
            starts[0] = 0
        pieces, leftovers = [], [range(starts[0])]
        for unit, start, stop in zip(planned, starts, [*starts[1:], len(self._names)], strict=True):
            may_leave_more = self._updating or (unit is planned[-1] and unit.estimate == self._size)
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
        if stop - start > 2 * max(self._size, unit.estimate):
            return start + self._size
        return stop

    def _new_pieces(self, stretches: Sequence[range], span_start: int) -> list[Piece]:
        pieces = []
        for stretch in stretches:
            for offset in range(0, len(stretch), self._size):
                numbers = stretch[offset : offset + self._size]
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
