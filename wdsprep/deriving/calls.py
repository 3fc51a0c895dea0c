"""From a call of `encode` to its jobs: an ordinary one, or one for each side of prepared datasets."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from wdsprep.dataset import layout
from wdsprep.dataset.splits import sides_of
from wdsprep.deriving.parents import Parent, find_parents, sources_by_side
from wdsprep.deriving.recipe import RecipeName, derived_recipe, resolve_recipe
from wdsprep.deriving.stored_call import (
    Changes,
    is_the_first_call,
    plan_to_update,
    recipe_beside_sources,
    revised_recipe,
    stored_recipe,
    stored_sources,
)
from wdsprep.errors import UsageError
from wdsprep.jobs.outcome import Result, of_all_sides
from wdsprep.plan.plan import Plan, load_plan
from wdsprep.recipe import Recipe
from wdsprep.run.job import EncodeJob
from wdsprep.run.options import Options
from wdsprep.storage import open_folder


def _job(sources: Sequence[str], parents: Sequence[Parent], out: str, recipe: Recipe, options: Options) -> EncodeJob:
    if parents:
        from wdsprep.deriving.job import DeriveJob  # it imports NumPy, which rerunning a finished job never needs

        return DeriveJob(parents, out, recipe, options)
    if options.source:
        raise UsageError("--source says where a prepared dataset's images are now; other sources need no flag")
    return EncodeJob(sources, out, recipe, options)


def _as_stored(out: str, named: Recipe | None, changes: Changes, options: Options) -> dict[str, EncodeJob]:
    """For an update that names no source."""
    jobs = {}
    for side in sides_of(out):
        plan = plan_to_update(side.location)
        sources, recipe = stored_sources(plan), named or stored_recipe(plan, changes)
        parents = find_parents(sources, side.location, recipe.source.kind) if plan.is_derived else []
        own = dataclasses.replace(options, raw=options.raw or plan.raw or None)
        jobs[side.name] = _job(sources, parents, side.location, recipe, own)
    return jobs


def _recipe(parents: Sequence[Parent], named: Recipe | None, changes: Changes) -> Recipe:
    if parents:
        return derived_recipe(parents[0].manifest, named, changes)
    return named or resolve_recipe(None, changes)


def _stored_plan(out: str, options: Options) -> Plan | None:
    """Only where it can bear on the call's recipe, since every rank reads it."""
    folder = open_folder(out)
    return load_plan(folder) if options.update or folder.exists(layout.plan_name(1)) else None


def jobs_for(
    sources: Sequence[str], out: str, name: RecipeName, changes: Iterable[tuple[str, Any]], options: Options
) -> dict[str, EncodeJob]:
    """By the name of the side, which is empty unless the sources are splits."""
    changes, jobs = list(changes), {}
    if not (sources or options.update):
        raise UsageError("name at least one source, or add --update to follow the stored ones")
    named = None if name is None else resolve_recipe(name, changes)  # it takes nothing over from prepared datasets
    if not sources:
        return _as_stored(out, named, changes, options)
    kind = named.source.kind if named else dict(changes).get("source.kind")
    for side, own in sources_by_side(sources, out, kind).items():
        folder = f"{out.rstrip('/')}/{side}" if side else out
        stored = _stored_plan(folder, options)
        parents = find_parents(own, folder, kind or (stored.recipe.source.kind if stored else None))
        on_its_own = functools.cache(functools.partial(_recipe, parents, named, changes))
        if stored and is_the_first_call(stored, on_its_own):
            recipe = revised_recipe(stored, on_its_own())
        elif stored and options.update and not named:
            recipe = recipe_beside_sources(stored, changes, on_its_own)
        else:
            recipe = on_its_own()
        jobs[side] = _job(own, parents, folder, recipe, options)
    return jobs


def run_all(jobs: Mapping[str, EncodeJob]) -> Result:
    return of_all_sides({side: job.run() for side, job in jobs.items()})
