"""A sample of format 1 does not store its file's hash. Its source may still tell it, so that no new name hides it."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Sequence

from wdsprep import sources
from wdsprep.dataset.migrations import places
from wdsprep.errors import Rejected, SourceError, UsageError
from wdsprep.plan.plan import Plan, by_source
from wdsprep.records import MAIN, Sample, Skip, Unit
from wdsprep.sources.base import Context, Listing, source_of
from wdsprep.sources.looking import look


def _as_listed(planned: Sequence[Unit], plan: Plan, context: Context) -> list[Unit]:
    """Those that have not changed, since nothing else proves which picture a KEY was given to."""
    listing = Listing(lambda _: None, by_source(plan.units), plan.classes, set(plan.class_sources))
    for source in dict.fromkeys(unit.source for unit in planned):
        with contextlib.suppress(UsageError, SourceError, OSError):
            sources.list_units([source], context, listing)
    now = {(unit.source, unit.span, unit.version): unit for unit in listing.units}
    pairs = ((unit, now.get((unit.source, unit.span, unit.version))) for unit in planned)
    return [dataclasses.replace(old, access=new.access) for old, new in pairs if new]


def _hashes_in(unit: Unit, keys: Collection[str], context: Context) -> dict[str, str]:
    def of_wanted(items: Iterator[Sample | Skip]) -> dict[str, str]:
        found = {}
        for position, item in enumerate(items):
            if (key := places.key_of(unit, position)) in keys and isinstance(item, Sample):
                found[str(key)] = item.images[MAIN].sha256()
        return found

    with contextlib.suppress(Rejected, UsageError, SourceError, OSError):
        return look(unit, context, of_wanted)
    return {}


def hashes_from_sources(plan: Plan, keys: Collection[str], out: str) -> dict[str, str]:
    """By KEY, as far as they can be had. Only a dataset that reads sources itself can meet these files again."""
    if plan.remix or plan.is_derived:
        return {}
    numbers = {place[0] for place in map(places.place_of, keys) if place}
    planned = [unit for unit in plan.units if unit.index in numbers and not source_of(unit.kind).is_downloaded]
    planned = [unit for unit in planned if not unit.source.startswith("pipe:")]
    recipe = plan.recipe
    context = Context(
        recipe.source, recipe.limits, out, view_files=recipe.view_files, is_joined=bool(recipe.join), asks=False
    )
    return {key: x for unit in _as_listed(planned, plan, context) for key, x in _hashes_in(unit, keys, context).items()}
