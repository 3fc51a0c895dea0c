"""Holds the units that a call lists against those that are already planned."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from wdsprep.records import Basis, Unit, Version
from wdsprep.sources.kinds import VOID


class Change(NamedTuple):
    """A finished unit whose source has another version now."""

    unit: Unit
    now: Version


def _fingerprint(unit: Unit) -> tuple[object, ...]:
    """What a unit is known by under another name. A size and a time alone need the file's name too."""
    name = "" if unit.version.is_unique else os.path.basename(unit.source)
    return name, unit.span, unit.version


def _is_another_file(old: Unit, new: Unit) -> bool:
    with contextlib.suppress(OSError):
        return old.version.basis is Basis.LOCAL_TIME and not os.path.samefile(old.source, new.source)
    return False


def _follow_moves(planned: Sequence[Unit], listed: Sequence[Unit], warn: Callable[[str], None]) -> list[Unit]:
    """A source that is now reached by another name keeps its units; it would be encoded twice otherwise."""
    known, named = {unit.source for unit in planned}, {unit.source for unit in listed}
    unnamed = [unit for unit in planned if unit.source not in named]
    by_content = {_fingerprint(unit): unit for unit in unnamed if unit.version}
    moves: dict[str, str] = {}
    for unit in (unit for unit in listed if unit.source not in known):
        old = by_content.pop(_fingerprint(unit), None)
        if old and not _is_another_file(old, unit):
            moves[unit.source] = old.source
    if moves:
        warn("{} is taken for {}, which has the same content".format(*next(iter(moves.items()))))

    by_name = {os.path.basename(unit.source): unit.source for unit in unnamed}
    for new in named - known - moves.keys():
        if twin := by_name.get(os.path.basename(new)):
            warn(f"{new} is added as new data; if it is a copy of {twin}, it will count twice")
            break
    return [dataclasses.replace(unit, source=moves[unit.source]) if unit.source in moves else unit for unit in listed]


def merge_units(
    planned: Sequence[Unit], listed: Sequence[Unit], finished: Collection[int], warn: Callable[[str], None]
) -> tuple[list[Unit], list[Change]]:
    """The planned units, brought up to date, then the new ones; and the finished units that have changed."""
    now = {(unit.source, unit.span): unit for unit in _follow_moves(planned, listed, warn)}
    named = {source for source, _ in now}
    units, changes = [], []
    for old in planned:
        if old.kind == VOID or old.source not in named:
            units.append(old)
            continue
        new = now.pop((old.source, old.span), None) or Unit(VOID, old.source, Version("no such slice"), old.span)
        if old.index in finished and new.version != old.version:
            is_command = new.version.basis is Basis.COMMAND
            if is_command:
                warn("a pipe: command has changed, and is taken to give the tar of the same name that it gave before")
            if is_command or not new.version:  # nothing says that the content changed
                new = dataclasses.replace(new, version=old.version)
            else:
                changes.append(Change(old, new.version))
        units.append(dataclasses.replace(new, index=old.index))
    units += [dataclasses.replace(unit, index=index) for index, unit in enumerate(now.values(), len(units))]
    return units, changes
