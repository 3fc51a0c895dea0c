"""From a call of `encode` to its jobs: an ordinary one, or one for each side of prepared datasets."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from wdsprep.deriving.parents import find_parents, sources_by_side
from wdsprep.deriving.recipe import RecipeName, resolve_recipe
from wdsprep.errors import UsageError
from wdsprep.jobs.outcome import Result
from wdsprep.recipe.loading import load_recipe
from wdsprep.run.job import EncodeJob
from wdsprep.run.options import Options


def _job(
    sources: Sequence[str], out: str, name: RecipeName, changes: list[tuple[str, Any]], options: Options
) -> EncodeJob:
    parents = find_parents(sources, out, _kind(name, changes))
    recipe = resolve_recipe(parents, name, changes)
    if parents:
        from wdsprep.deriving.job import DeriveJob  # it imports NumPy, which rerunning a finished job never needs

        return DeriveJob(parents, out, recipe, options)
    if options.source:
        raise UsageError("--source says where a prepared dataset's images are now; other sources need no flag")
    return EncodeJob(sources, out, recipe, options)


def _kind(name: RecipeName, changes: list[tuple[str, Any]]) -> str | None:
    """What the user says that the sources are."""
    return dict(changes).get("source.kind") if name is None else load_recipe(name, changes).source.kind


def jobs_for(
    sources: Sequence[str], out: str, recipe: RecipeName, changes: Iterable[tuple[str, Any]], options: Options
) -> dict[str, EncodeJob]:
    """By the name of the side, which is empty unless the sources are splits."""
    changes = list(changes)
    return {
        side: _job(own, f"{out.rstrip('/')}/{side}" if side else out, recipe, changes, options)
        for side, own in sources_by_side(sources, out, _kind(recipe, changes)).items()
    }


def run_all(jobs: Mapping[str, EncodeJob]) -> Result:
    results = {side: job.run() for side, job in jobs.items()}
    if "" in results:
        return results[""]
    return Result(
        complete=all(result.complete for result in results.values()),
        samples=sum(result.samples for result in results.values()),
        skipped=dict(sum((Counter(result.skipped) for result in results.values()), Counter[str]())),
        failures={name: error for result in results.values() for name, error in result.failures.items()},
        shards=next(iter(results.values())).shards,
        sides={side: result.samples for side, result in results.items()},
    )
