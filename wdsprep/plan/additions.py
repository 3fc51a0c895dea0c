"""Captions or labels that the sources have gained since a dataset without them was begun.

Every sample of a dataset has the same members, so all units are encoded again to store them. A run leaves them out
only if the user says so.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from wdsprep.dataset.columns import CAPTION, LABEL, Role, with_role
from wdsprep.errors import UsageError
from wdsprep.plan.merging import Merged
from wdsprep.plan.plan import Plan
from wdsprep.recipe import Recipe
from wdsprep.records import Batch, Sightings
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.kinds import VOID
from wdsprep.sources.looking import sight

_UNITS_TO_LOOK_AT = 3
_ROLES = {"captions": Role.CAPTION, "labels": Role.LABEL}
# A run may stop to ask about files that it meets late. These answers say "go on as you began".
_ANSWERS: list[tuple[str, Any, Any]] = [
    ("source.samples", "rows", "pictures"),
    ("source.splits", [], ["all"]),
    ("source.repeats", None, False),
]


def _to_go_on_without(lost: Sequence[str]) -> str:
    return f"To go on without them, add {' '.join(f'--set source.store_{what}=false' for what in lost)}"


def refused_changes(recipe: Recipe, stored: Plan) -> list[tuple[str, Any, Any]]:
    """The recipe's changes that the dataset cannot take. It may be told to leave out what it does not store."""
    unstored = [what for what, role in _ROLES.items() if not with_role(stored.columns, role)]
    allowed = [*_ANSWERS, *((f"source.store_{what}", None, False) for what in unstored)]
    return [change for change in recipe.changes_from(stored.recipe) if change not in allowed]


def check_nothing_is_lost(batch: Batch, plan: Plan) -> None:
    """For samples that come long after those which decided what is stored."""
    lost = [what for what in _ROLES if batch.notes.get(f"unstored_{what}")]
    if lost and not plan.is_derived:
        raise UsageError(
            f"{plan.units[batch.unit].label} has {' and '.join(lost)}, and the dataset stores none, since its first "
            f"samples had none. To store them, choose another --out and add --set source.store_{lost[0]}=true. "
            + _to_go_on_without(lost)
        )


def _gained(plan: Plan, merged: Merged, listing: Listing, context: Context) -> list[str]:
    """A recipe that says whether to store them has the last word."""
    source, seen = plan.recipe.source, Sightings()
    lacks_captions = source.store_captions is None and not with_role(plan.columns, Role.CAPTION)
    lacks_labels = source.store_labels is None and not with_role(plan.columns, Role.LABEL)
    fresh = [*(plan.units[index] for index in merged.changed), *merged.added]
    if context.updating and (lacks_captions or lacks_labels):
        named = [unit for unit in fresh or plan.units if unit.access is not None]
        seen = sight(named[:: -max(1, len(named) // _UNITS_TO_LOOK_AT)][:_UNITS_TO_LOOK_AT], context)
    gained = {
        "captions": lacks_captions and (listing.captions or seen.captions),
        "labels": lacks_labels and (listing.labels or seen.labels),
    }
    return [name for name, is_gained in gained.items() if is_gained and (fresh or context.updating)]


def with_columns_for(gained: Sequence[str], plan: Plan) -> Plan:
    """For "captions", "labels" or both. No receipt holds under the result."""
    *columns, record = (column for column in plan.columns if column.role is not Role.LABEL)
    if "captions" in gained:
        columns.append(CAPTION)
    columns += [LABEL] if "labels" in gained else with_role(plan.columns, Role.LABEL)
    return dataclasses.replace(plan, columns=[*columns, record]).begun_anew()


def with_added_columns(plan: Plan, merged: Merged, listing: Listing, context: Context) -> Plan:
    gained = _gained(plan, merged, listing, context)
    if not gained:
        return plan
    what, has_all_sources = " and ".join(gained), all(x.access is not None or x.kind == VOID for x in plan.units)
    if not (context.updating and has_all_sources):
        raise UsageError(
            f"the sources have {what}, and the dataset stores none. To store them, name all sources and add --update. "
            + _to_go_on_without(gained)
        )
    listing.warn(f"the sources now have {what}, so every unit is written again")
    return with_columns_for(gained, plan)
