"""The Python call behind `wdsprep remix`."""

import os
from collections.abc import Mapping, Sequence

from wdsprep.jobs.outcome import Result
from wdsprep.remixing import job
from wdsprep.remixing.request import Request
from wdsprep.run.options import Options

Location = str | os.PathLike[str]


def _as_list(values: Location | Sequence[Location]) -> list[str]:
    if isinstance(values, str | os.PathLike):
        return [os.fspath(values)]
    return [os.fspath(value) for value in values]


def _column_names(columns: str | Sequence[str] | None) -> list[str] | None:
    if columns is None:
        return None
    return [name.strip() for names in _as_list(columns) for name in names.split(",") if name.strip()]


def remix(
    datasets: Location | Sequence[Location],
    out: Location,
    *,
    shuffle: int | None = None,
    shard_samples: int | None = None,
    split: Mapping[str, float] | None = None,
    split_by: str | None = None,
    keep: Location | Sequence[Location] = (),
    drop: Location | Sequence[Location] = (),
    where: str | Sequence[str] = (),
    join: Location | None = None,
    join_on: str | None = None,
    dedup: str | None = None,
    columns: str | Sequence[str] | None = None,
    anonymous: bool = False,
    trust_names: bool = False,
    part: tuple[int, int] | None = None,
    dry_run: bool = False,
    quiet: bool = False,
) -> Result:
    """Shuffle, split, merge or clean `datasets` into `out`, or go on where an earlier call stopped.

    `shuffle` is a seed, and `split` gives each side's share or count, as in `{"val": 0.01}`. The other arguments are
    the flags of the same names. Under torchrun, call it on every rank. Raises `UsageError` for a wrong call or
    unusable input.
    """
    request = Request(
        datasets=_as_list(datasets),
        shuffle=shuffle,
        shard_samples=shard_samples,
        split=dict(split or {}),
        split_by=split_by,
        keep=_as_list(keep),
        drop=_as_list(drop),
        where=_as_list(where),
        join=None if join is None else os.fspath(join),
        join_on=join_on,
        dedup=dedup,
        columns=_column_names(columns),
        anonymous=anonymous,
        trust_names=trust_names,
    )
    options = Options(part=part, quiet=quiet)
    if dry_run:
        return job.dry_run(request, quiet)
    return job.RemixJob(request, os.fspath(out), options.part, quiet).run()
