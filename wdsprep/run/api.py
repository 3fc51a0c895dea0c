"""The Python call behind `wdsprep encode`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from wdsprep.deriving.calls import jobs_for, run_all
from wdsprep.errors import UsageError
from wdsprep.jobs.outcome import Result
from wdsprep.run.options import Options

Location = str | os.PathLike[str]


def as_names(locations: Location | Sequence[Location]) -> list[str]:
    if isinstance(locations, str | os.PathLike):
        return [os.fspath(locations)]
    return [os.fspath(location) for location in locations]


def prepare(
    sources: Location | Sequence[Location] = (),
    out: Location = "",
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
    update: bool = False,
    missing: str | None = None,
    source: Location | Sequence[Location] = (),
    raw: Location | None = None,
    wandb: str | None = None,
    quiet: bool = False,
) -> Result:
    """Encode `sources` into shards in `out`, or go on where an earlier call stopped.

    `recipe` is a built-in recipe's name, a YAML file or a dict, and `set` changes its fields by path, as
    in `{"vae.latent": "mean"}`. The other arguments are the flags of the same names. Under torchrun,
    call it on every rank. With `update`, `out` is enough. Raises `UsageError` for a wrong call or unusable input.
    """
    if not out:
        raise UsageError("name the dataset's folder as `out`")
    options = Options(
        device=device,
        precision=precision,
        batch_size=batch_size,
        workers=workers,
        threads=threads,
        form=form,
        part=part,
        accept_damaged=accept_damaged,
        update=update,
        missing=missing,
        source=tuple(as_names(source)),
        raw=None if raw is None else os.fspath(raw),
        wandb=wandb,
        quiet=quiet,
    )
    return run_all(jobs_for(as_names(sources), os.fspath(out), recipe, (set or {}).items(), options))
