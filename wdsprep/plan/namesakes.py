"""Settles what each unit's KEYs are made from, once a plan has its units."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from wdsprep.dataset.keys import base_name
from wdsprep.records import Unit
from wdsprep.sources.kinds import VOID


def _numbers(units: Sequence[Unit], planned: Sequence[Unit]) -> dict[str, int]:
    """By source. A planned one keeps its number, and a new one gets the lowest that is free."""
    sources = dict.fromkeys(unit.source for unit in units if unit.kind != VOID)
    numbers = {unit.source: unit.namesake for unit in planned if unit.kind != VOID and unit.source in sources}
    taken = defaultdict(set)
    for source, number in numbers.items():
        taken[base_name(source)].add(number)
    unused = defaultdict[str, Iterator[int]](itertools.count)
    for source in sources:
        if source not in numbers:
            name = base_name(source)
            numbers[source] = next(number for number in unused[name] if number not in taken[name])
    return numbers


def with_namesakes(units: Sequence[Unit], planned: Sequence[Unit]) -> list[Unit]:
    """Sources of one base name may hold the same file under the same name, so they are numbered."""
    numbers = _numbers(units, planned)

    def settled(unit: Unit) -> Unit:
        namesake = numbers.get(unit.source, 0)
        return unit if namesake == unit.namesake else dataclasses.replace(unit, namesake=namesake)

    return list(map(settled, units))
