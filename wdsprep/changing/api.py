"""The Python calls behind `wdsprep add` and `wdsprep drop`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from wdsprep.changing.adding import AddJob
from wdsprep.changing.additions import Setting
from wdsprep.changing.dropping import DropColumnsJob
from wdsprep.dataset.splits import sides_of
from wdsprep.deriving.recipe import RecipeName
from wdsprep.errors import UsageError
from wdsprep.jobs.outcome import Result, of_all_sides
from wdsprep.run.api import Location, as_names
from wdsprep.run.options import Options


def add_jobs(dataset: str, recipe: RecipeName, changes: Sequence[Setting], options: Options) -> dict[str, AddJob]:
    """By the name of the side, which is empty unless the dataset is a split."""
    return {side.name: AddJob(side.location, recipe, changes, options) for side in sides_of(dataset)}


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
    column: str | Sequence[str] = (),
    part: tuple[int, int] | None = None,
    dry_run: bool = False,
    quiet: bool = False,
) -> Result:
    """Remove columns from `dataset` in place. The arguments are the flags of the same names."""
    if not (names := as_names(column)):
        raise UsageError("say what to drop: samples with --list, or a column with --column")
    part = Options(part=part).part
    jobs = {side.name: DropColumnsJob(side.location, names, part, quiet) for side in sides_of(dataset)}
    return of_all_sides({side: job.dry_run() if dry_run else job.run() for side, job in jobs.items()})
