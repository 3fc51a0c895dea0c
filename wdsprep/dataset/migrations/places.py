"""In format 1, a sample's KEY was its place: its unit's number and its position in that unit.

Its crop and its noise followed from that place. A unit that an earlier release planned keeps this rule for as long as
its source does not change, so that it gives the same samples when it is encoded, repaired or checked.
"""

import dataclasses
from collections.abc import Iterable, Mapping

from wdsprep.records import Unit


def key_at(unit: int, position: int) -> str:
    return f"{unit:06d}_{position:08d}"


def place_of(key: str) -> tuple[int, int] | None:
    """None for a KEY of format 2."""
    unit, separator, position = key.partition("_")
    return (int(unit), int(position)) if separator else None


def key_of(unit: Unit, position: int) -> str | None:
    """None unless the unit keeps that rule."""
    return key_at(unit.index, position) if unit.is_keyed_by_place else None


def numbers_samples(units: Iterable[Unit]) -> bool:
    """Whether any of these keeps that rule. Its KEYs are then not those of a parent, and depend on its number."""
    return any(unit.is_keyed_by_place for unit in units)


def carried_over(old: Unit, new: Unit) -> Unit:
    """For a listed unit that is the planned one, unchanged."""
    return dataclasses.replace(new, is_keyed_by_place=True) if old.is_keyed_by_place else new


def keyed_anew(unit: Unit) -> Unit:
    """For a dataset of which nothing stays."""
    return dataclasses.replace(unit, is_keyed_by_place=False)


def unprovable(planned: Iterable[Unit], listed: Iterable[Unit], has_digests: Mapping[str, bool]) -> list[Unit]:
    """The units whose pictures are wanted, have no digest, and are not listed unchanged, which was their only proof.

    `has_digests` has the wanted sources, each with whether all its samples have their files' digests.
    """
    unchanged = {(unit.source, unit.span) for unit in listed if unit.is_keyed_by_place}
    lacking = (unit for unit in planned if unit.is_keyed_by_place and not has_digests.get(unit.source, True))
    return [unit for unit in lacking if (unit.source, unit.span) not in unchanged]
