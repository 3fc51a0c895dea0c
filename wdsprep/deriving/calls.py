"""From a call of `encode` to its jobs: an ordinary one, or one for each side of prepared datasets."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from wdsprep.deriving.parents import Parent, find_parents, sources_by_side
from wdsprep.deriving.recipe import RecipeName, derived_recipe, resolve_recipe
from wdsprep.errors import UsageError
from wdsprep.jobs.outcome import Result, of_all_sides
from wdsprep.recipe import Recipe
from wdsprep.run.job import EncodeJob
from wdsprep.run.options import Options


def _job(sources: Sequence[str], parents: Sequence[Parent], out: str, recipe: Recipe, options: Options) -> EncodeJob:
    if parents:
        from wdsprep.deriving.job import DeriveJob  # it imports NumPy, which rerunning a finished job never needs

        return DeriveJob(parents, out, recipe, options)
    if options.source:
        raise UsageError("--source says where a prepared dataset's images are now; other sources need no flag")
    return EncodeJob(sources, out, recipe, options)


def jobs_for(
    sources: Sequence[str], out: str, name: RecipeName, changes: Iterable[tuple[str, Any]], options: Options
) -> dict[str, EncodeJob]:
    """By the name of the side, which is empty unless the sources are splits."""
    changes, jobs = list(changes), {}
    named = None if name is None else resolve_recipe(name, changes)  # it takes nothing over from prepared datasets
    kind = named.source.kind if named else dict(changes).get("source.kind")
    for side, own in sources_by_side(sources, out, kind).items():
        folder = f"{out.rstrip('/')}/{side}" if side else out
        parents = find_parents(own, folder, kind)
        recipe = derived_recipe(parents[0].manifest, named, changes) if parents else named
        jobs[side] = _job(own, parents, folder, recipe or resolve_recipe(None, changes), options)
    return jobs


def run_all(jobs: Mapping[str, EncodeJob]) -> Result:
    return of_all_sides({side: job.run() for side, job in jobs.items()})
