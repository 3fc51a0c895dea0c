"""The Python calls behind `wdsprep add` and `wdsprep drop`."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from wdsprep.changing.adding import AddJob
from wdsprep.changing.additions import Setting
from wdsprep.changing.dropping import DropColumnsJob
from wdsprep.changing.takedown.job import TakedownJob
from wdsprep.dataset.splits import sides_of
from wdsprep.deriving.recipe import RecipeName
from wdsprep.errors import UsageError
from wdsprep.jobs.outcome import Result, of_all_sides
from wdsprep.run.api import Location, as_names
from wdsprep.run.options import Options


def add_jobs(dataset: str, recipe: RecipeName, changes: Sequence[Setting], options: Options) -> dict[str, AddJob]:
    """By the name of the side, which is empty unless the dataset is a split."""
    jobs = {side.name: AddJob(side.location, recipe, changes, options) for side in sides_of(dataset)}
    for job in jobs.values():
        job.sides = jobs.values()
    return jobs


def add(
    dataset: Location,
    *,
    recipe: Location | Mapping[str, Any] | None = None,
    set: Mapping[str, Any] | None = None,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | None = None,
    workers: int | None = None,
    threads: int | None = None,
    form: str = "auto",
    part: tuple[int, int] | None = None,
    accept_damaged: bool = False,
    source: Location | Sequence[Location] = (),
    raw: Location | None = None,
    wandb: str | None = None,
    quiet: bool = False,
) -> Result:
    """Compute new columns for `dataset` in place, or go on where an earlier call stopped.

    `set` names them by their fields in the recipe, as in `{"text.t5": "google-t5/t5-small"}`. The other arguments are
    those of `prepare`. Under torchrun, call it on every rank. Raises `UsageError` for a wrong call or unusable input.
    """
    options = Options(
        device=device,
        precision=precision,
        batch_size=batch_size,
        workers=workers,
        threads=threads,
        form=form,
        part=part,
        accept_damaged=accept_damaged,
        source=tuple(as_names(source)),
        raw=None if raw is None else os.fspath(raw),
        wandb=wandb,
        quiet=quiet,
    )
    jobs = add_jobs(os.fspath(dataset), recipe, list((set or {}).items()), options)
    return of_all_sides({side: job.run() for side, job in jobs.items()})


def drop(
    dataset: Location,
    *,
    list: Location | Sequence[Location] = (),
    column: str | Sequence[str] = (),
    trust_names: bool = False,
    raw: Location | None = None,
    part: tuple[int, int] | None = None,
    dry_run: bool = False,
    quiet: bool = False,
) -> Result:
    """Remove samples or columns from `dataset` in place. The arguments are the flags of the same names.

    Raises `UsageError`, and changes nothing, for a list that matches no sample or all of them.
    """
    lists, names, part = as_names(list), as_names(column), Options(part=part).part
    if not (lists or names):
        raise UsageError("say what to drop: samples with --list, or a column with --column")
    if lists and part:
        raise UsageError(
            "--part is for --column; one job takes the listed samples out of the few shards that hold them"
        )
    if not lists and (trust_names or raw is not None):
        raise UsageError(f"{'--trust-names' if trust_names else '--raw'} is for samples; name them with --list")
    jobs = {side.name: DropColumnsJob(side.location, names, part, quiet) for side in sides_of(dataset) if names}
    if lists:
        for job in jobs.values():
            job.check()
        takedown = TakedownJob(os.fspath(dataset), lists, None if raw is None else os.fspath(raw), trust_names, quiet)
        result = takedown.dry_run() if dry_run else takedown.run()
        if not (jobs and (result.complete or dry_run)):
            return result
    of_columns = of_all_sides({side: job.dry_run() if dry_run else job.run() for side, job in jobs.items()})
    if not lists:
        return of_columns
    return result if dry_run else dataclasses.replace(of_columns, unmatched=result.unmatched)
