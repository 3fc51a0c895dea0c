"""Recognises a planned source under another name. It would be encoded twice otherwise.

Only a source that the call no longer names can have moved, and only to a name that the plan does not know. The two are
one source if they begin with the same pictures, or if they have a version that no other source can have. Where no
picture of the planned one is known, as before it has been read, its name and version stand in for them.

Whether a source that has moved has also changed is for merging.py to tell.
"""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from wdsprep.errors import UsageError
from wdsprep.jobs.receipts import Receipt
from wdsprep.plan.gone import is_gone
from wdsprep.plan.plan import by_source
from wdsprep.records import Content, Unit
from wdsprep.sources.base import Context
from wdsprep.sources.looking import THREADS, can_be_read_again, first_pictures
from wdsprep.storage.addresses import is_url

_LEAST_TO_READ = 32
_LEAST_OF_A_TREE = 1000  # its samples are sorted by name, so new ones may have come before the known ones


class Sign(NamedTuple):
    """A listed source is the planned one if it shows more than half of these marks."""

    source: str
    marks: frozenset[Hashable]
    only_if_gone: bool = False  # from its old place


def _name(unit: Unit) -> str:
    return os.path.basename(unit.source)


def _signs(unit: Unit, pictures: Sequence[str], is_known: bool, is_begun: bool) -> Iterator[Sign]:
    """Of a planned unit. `is_known` says that there are pictures to know its source by."""
    if unit.version.is_unique:
        yield Sign(unit.source, frozenset([(unit.span, unit.version)]))
    if is_known:
        yield Sign(unit.source, frozenset(pictures))
    elif unit.version and not unit.source.startswith(("pipe:", "hf://")):
        yield Sign(unit.source, frozenset([(_name(unit), unit.version)]))
        yield Sign(unit.source, frozenset([unit.version]), only_if_gone=True)
        if not is_begun or unit.version.size:
            yield Sign(unit.source, frozenset([(_name(unit), unit.version.size if is_begun else unit.kind)]), True)


def _listed_marks(unit: Unit) -> list[Hashable]:
    name = _name(unit)
    return [(unit.span, unit.version), (name, unit.version), unit.version, (name, unit.version.size), (name, unit.kind)]


class _Missing:
    """The planned sources that the call does not name."""

    def __init__(
        self, sources: Mapping[str, Sequence[Unit]], receipts: Mapping[int, Receipt], readable_kinds: set[str]
    ) -> None:
        self._signs: dict[Hashable, list[Sign]] = defaultdict(list)  # by each of their marks
        self._is_gone = functools.cache(is_gone)
        self._reach, self._looks = 0, set[Hashable]()
        self.unproven: set[str] = set()  # those that have stored samples, and no known picture
        for units in sources.values():
            finished = {unit.index: receipts[unit.index] for unit in units if unit.index in receipts}
            contents = {n: x.content for n, x in finished.items() if x.content and x.content.pictures}
            self._add(units, contents if units[0].kind in readable_kinds else {}, is_begun=bool(finished))

    def _add(self, units: Sequence[Unit], contents: Mapping[int, Content], is_begun: bool) -> None:
        for unit in units:
            pictures = contents[unit.index].pictures if unit.index in contents else ()
            for sign in _signs(unit, pictures, bool(contents), is_begun):
                for mark in sign.marks:
                    self._signs[mark].append(sign)
        if contents:
            self._reach = max(self._reach, *(content.reach for content in contents.values()))
            self._looks |= {_name(units[0]), units[0].version.size}
        elif is_begun:
            self.unproven.add(units[0].source)

    def _shown_by(self, marks: set[Hashable]) -> Counter[str]:
        shared = Counter(sign for mark in marks for sign in self._signs.get(mark, ()))
        shown = (sign for sign, count in shared.items() if 2 * count > len(sign.marks))
        return Counter(sign.source for sign in shown if not sign.only_if_gone or self._is_gone(sign.source))

    def candidates(self, units: Sequence[Unit], context: Context) -> Counter[str]:
        """For a listed source: those that it may be, with the number of signs for each."""
        first, marks = units[0], {mark for unit in units for mark in _listed_marks(unit)}
        is_proven = first.version.is_unique and any((unit.span, unit.version) in self._signs for unit in units)
        is_local = not (is_url(first.source) or first.source.startswith("pipe:"))
        is_worth_reading = is_local or not self._looks.isdisjoint([_name(first), first.version.size])
        if self._looks and is_worth_reading and not is_proven:
            count = max(2 * self._reach, _LEAST_OF_A_TREE if first.first else _LEAST_TO_READ)
            marks.update(first_pictures(units, context, count))
        return self._shown_by(marks)


def find_moves(
    planned: Sequence[Unit], listed: Sequence[Unit], receipts: Mapping[int, Receipt], context: Context
) -> dict[str, str]:
    """The planned name of each source that has moved, by its new name. `receipts` are those of the finished units."""
    before, now = by_source(planned), by_source(listed)
    unnamed = {source: units for source, units in before.items() if source not in now}
    unknown = {source: units for source, units in now.items() if source not in before}
    if not (unnamed and unknown):
        return {}
    unreadable_kinds = {units[0].kind for units in unknown.values() if not can_be_read_again(units[0])}
    missing = _Missing(unnamed, receipts, {units[0].kind for units in unnamed.values()} - unreadable_kinds)
    with ThreadPoolExecutor(THREADS) as pool:
        candidates = dict(
            zip(unknown, pool.map(lambda x: missing.candidates(x, context), unknown.values()), strict=True)
        )

    def likelihood(pair: tuple[str, str]) -> tuple[bool, int, bool]:
        new, old = pair
        is_begun = any(unit.index in receipts for unit in unnamed[old])
        return (
            is_begun and old not in missing.unproven,
            candidates[new][old],
            _name(now[new][0]) == _name(before[old][0]),
        )

    moves: dict[str, str] = {}
    for new, old in sorted(((x, y) for x in unknown for y in candidates[x]), key=likelihood, reverse=True):
        if new in moves or old not in unnamed:
            continue
        rivals = [x for x in candidates[new] if x in unnamed and likelihood((new, x)) == likelihood((new, old))]
        if len(rivals) > 1 and not missing.unproven.isdisjoint(rivals):
            raise UsageError(f"{new} may be {' or '.join(rivals[:2])}, which are gone; give it its old name back")
        moves[new] = old
        del unnamed[old]
    return moves
