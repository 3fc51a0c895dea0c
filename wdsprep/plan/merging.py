"""Holds the units that a call lists against those that are already planned."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from wdsprep.errors import ReadsOtherwise
from wdsprep.jobs.receipts import Receipt
from wdsprep.plan.moves import Moves, is_gone
from wdsprep.plan.plan import Plan, refusal
from wdsprep.records import Basis, Unit, Version
from wdsprep.sources.base import Listing
from wdsprep.sources.kinds import VOID
from wdsprep.storage import Folder, versions
from wdsprep.text import first_few


class Change(NamedTuple):
    """A finished unit whose source has another version now."""

    unit: Unit
    now: Version


def _under_planned_names(listed: Sequence[Unit], planned_as: Mapping[str, str]) -> list[Unit]:
    """A source that has moved keeps its name in the plan, and in its samples."""
    return [dataclasses.replace(x, source=planned_as[x.source]) if x.source in planned_as else x for x in listed]


def _emptied(unit: Unit) -> Unit:
    """A unit keeps its number for good, since the others' shards are named by theirs."""
    return Unit(VOID, unit.source, Version("no such slice"), unit.span, index=unit.index)


def _brought_up_to_date(old: Unit, new: Unit, is_finished: bool, warn: Callable[[str], None]) -> Unit:
    """It keeps its old version where nothing says that the content has changed."""
    new = dataclasses.replace(new, index=old.index)
    if new.version == old.version:
        return new
    if new.kind != VOID and versions.is_unchanged(old.source, old.version.text, new.version.text):
        return dataclasses.replace(new, version=old.version)
    is_command = new.version.basis is Basis.COMMAND
    if is_command and is_finished:
        warn("a pipe: command has changed, and is taken to give the tar of the same name that it gave before")
    one_side_is_blind = not new.version or (is_finished and not old.version)  # a server could not say, at the time
    if is_command or (one_side_is_blind and new.kind != VOID):
        return dataclasses.replace(new, version=old.version, estimate=old.estimate)
    return new


def merge_units(
    planned: Sequence[Unit], listed: Sequence[Unit], finished: Collection[int], warn: Callable[[str], None]
) -> tuple[list[Unit], list[Change]]:
    """The planned units, brought up to date, then the new ones; and the finished units that have changed."""
    now = {(unit.source, unit.span): unit for unit in listed}
    named = {source for source, _ in now}
    units, changes = [], []
    for old in planned:
        if old.kind == VOID or old.source not in named:
            units.append(old)
            continue
        listed_unit = now.pop((old.source, old.span), None) or _emptied(old)
        new = _brought_up_to_date(old, listed_unit, old.index in finished, warn)
        if old.index in finished and new.version != old.version:
            changes.append(Change(old, new.version))
        units.append(new)
    units += [dataclasses.replace(unit, index=index) for index, unit in enumerate(now.values(), len(units))]
    return units, changes


def _without_what_is_gone(units: Sequence[Unit], warn: Callable[[str], None]) -> list[Unit]:
    unnamed = dict.fromkeys(unit.source for unit in units if unit.access is None and unit.kind != VOID)
    gone = dict.fromkeys(filter(is_gone, unnamed))
    if gone:
        warn(f"dropping the samples of what is gone: {first_few(list(gone))}")
    return [_emptied(unit) if unit.source in gone else unit for unit in units]


def match_units(
    planned: Sequence[Unit], listing: Listing, receipts: Mapping[int, Receipt], updating: bool
) -> tuple[list[Unit], list[Change], dict[str, str]]:
    """As `merge_units`, for sources that may have moved. Also gives the planned name of each that has."""
    moves = Moves(planned, listing.units, receipts)
    moves.find(updating, listing.warn)
    listed = _under_planned_names(listing.units, moves.planned_as)
    return *merge_units(planned, listed, receipts, listing.warn), moves.planned_as


def _refuse_another_decoding(changed: Sequence[Unit], listing: Listing) -> None:
    """A unit's version covers the captions from its table, so it changes when the table is decoded otherwise."""
    for unit in changed:
        if table := listing.doubtful_tables.get(unit.source):
            raise ReadsOtherwise(f"read other captions from {table}, which is not UTF-8 (or the source has changed)")


def updated_units(
    stored: Plan, listing: Listing, receipts: Mapping[int, Receipt], updating: bool, folder: Folder
) -> list[Unit]:
    """All units. Refuses a finished one that has changed, unless this is an update or the unit was damaged."""
    units, changes, planned_as = match_units(stored.units, listing, receipts, updating)
    if updating:
        return _without_what_is_gone(units, listing.warn)
    if stored.has_an_older_reading:
        _refuse_another_decoding([change.unit for change in changes], listing)
    new_names, refused = {old: new for new, old in planned_as.items()}, []
    for unit, now in changes:
        where = f" at {new_names[unit.source]}" if unit.source in new_names else ""
        if not receipts[unit.index].damage:
            refused.append((unit.label, unit.version.text, now.text + where))
    if refused:
        advice = ", or add --update to encode again what has changed" + versions.advice(*refused[0])
        raise refusal(folder, "source", refused, advice)
    return units
