"""The name at which each unit of a tree begins. A plan stores it, unless its sample was taken down."""

import dataclasses
from collections.abc import Iterable, Sequence

from wdsprep.dataset.takedowns import Takedowns
from wdsprep.records import Unit
from wdsprep.sources.names import without_image_suffix
from wdsprep.text import storable

ROW_MARK = "\x01"  # stands before the number of a further row that names the same picture
_NAMELESS = "\0"  # follows the beginning of the unit before, so that the units still sort as they lie


def in_order(units: Iterable[Unit]) -> list[Unit]:
    return sorted((unit for unit in units if unit.span), key=lambda unit: (unit.first, unit.span))


def is_nameless(unit: Unit) -> bool:
    return unit.first.endswith(_NAMELESS)


def _begins_at_a_dropped_sample(unit: Unit, takedowns: Takedowns) -> bool:
    name, source = storable(unit.first.partition(ROW_MARK)[0]), storable(unit.source)
    return takedowns.has_name(source, name) or takedowns.has_name(source, without_image_suffix(name, videos=True))


def without_dropped_names(units: Sequence[Unit], takedowns: Takedowns) -> list[Unit]:
    """`units` are those of a plan, so each has its own index."""
    changed, before = {}, dict[str, str]()  # the last beginning, by source
    for unit in in_order(unit for unit in units if unit.first):
        if is_nameless(unit) or _begins_at_a_dropped_sample(unit, takedowns):
            unit = dataclasses.replace(unit, first=before.get(unit.source, "") + _NAMELESS)
            changed[unit.index] = unit
        before[unit.source] = unit.first
    return [changed.get(unit.index, unit) for unit in units]
