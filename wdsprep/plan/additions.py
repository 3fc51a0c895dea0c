"""Captions or labels that the sources have gained since a dataset without them was begun.

Every sample of a dataset has the same members, so all units are encoded again to store them.
"""

import dataclasses

from wdsprep.dataset.columns import CAPTION, LABEL, Role, with_role
from wdsprep.plan.merging import Merged
from wdsprep.plan.plan import Plan
from wdsprep.records import Sightings
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.kinds import VOID
from wdsprep.sources.looking import sight

_UNITS_TO_LOOK_AT = 3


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


def with_added_columns(plan: Plan, merged: Merged, listing: Listing, context: Context) -> Plan:
    gained = _gained(plan, merged, listing, context)
    if not gained:
        return plan
    what, has_all_sources = " and ".join(gained), all(x.access is not None or x.kind == VOID for x in plan.units)
    if not (context.updating and has_all_sources):
        listing.warn(
            f"the sources have {what}, and the dataset stores none; to add them, name all sources with --update"
        )
        return plan
    *columns, record = (column for column in plan.columns if column.role is not Role.LABEL)
    if "captions" in gained:
        columns.append(CAPTION)
    columns += [LABEL] if "labels" in gained else with_role(plan.columns, Role.LABEL)
    listing.warn(f"the sources now have {what}, so every unit is encoded again")
    return dataclasses.replace(plan, columns=[*columns, record]).begun_anew()
