"""`wdsprep remix`."""

import functools
import os
from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Option

from wdsprep.commands import flags
from wdsprep.commands.status import exit_status
from wdsprep.errors import UsageError

_LIST = "KEYs, source keys, URLs or file hashes"


def _parse_split(entries: Sequence[str]) -> dict[str, float]:
    sizes: dict[str, float] = {}
    for entry in (part.strip() for text in entries for part in text.split(",")):
        name, _, size = entry.partition("=")
        if name in sizes:
            raise UsageError(f"--split names {name} twice; give it one size")
        try:
            sizes[name] = float(size)
        except ValueError:
            raise UsageError(f"--split {entry}: write it as val=0.01 for a share, or val=5000 for a count") from None
    return sizes


def remix(
    datasets: Annotated[list[str], Argument(metavar="DATASET...", help="Complete datasets or splits, local or URLs.")],
    out: Annotated[str, Option(metavar="DIR", help="Where the result goes: a folder, or a URL such as s3://.")],
    shuffle: Annotated[int | None, Option(metavar="SEED", help="Shuffle the whole set.")] = None,
    shard_samples: Annotated[int | None, Option(metavar="N", help="Samples in every shard but the last.")] = None,
    split: Annotated[
        list[str] | None, Option(metavar="NAME=SIZE", help="Hold out a share or a count, as in val=0.01. Repeatable.")
    ] = None,
    split_by: Annotated[str | None, Option(metavar="FIELD", help="Keep samples with one value on one side.")] = None,
    keep: Annotated[list[str] | None, Option(metavar="LIST", help=f"Keep only these {_LIST}. Repeatable.")] = None,
    drop: Annotated[
        list[str] | None, Option(metavar="LIST", help=f"Drop these {_LIST}, and copies. Repeatable.")
    ] = None,
    where: Annotated[
        list[str] | None, Option(metavar="EXPR", help="Keep what meets it, as in 'sharpness > 50'. Repeatable.")
    ] = None,
    join: Annotated[str | None, Option(metavar="TABLE", help="Keep only the samples that it lists.")] = None,
    join_on: Annotated[str | None, Option(metavar="FIELD", help="url (default), key, sha256 or another field.")] = None,
    dedup: Annotated[str | None, Option(metavar="HOW", help="Drop duplicates: exact, near or COLUMN:COSINE.")] = None,
    columns: Annotated[str | None, Option(metavar="A,B", help="Keep only these columns, and what they need.")] = None,
    anonymous: Annotated[bool, Option("--anonymous", help="Leave out paths, URLs and source metadata.")] = False,
    trust_names: flags.TrustNames = False,
    part: flags.Part = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Give the counts. Write nothing.")] = False,
    quiet: Annotated[bool, Option("--quiet", help="Print only warnings and errors.")] = False,
) -> int:
    """Shuffle, split, merge and clean datasets, with no model. Run it again to resume."""
    from wdsprep.remixing import api

    if dry_run and os.environ.get("RANK", "0") != "0":
        return 0
    run = functools.partial(
        api.remix,
        datasets,
        out,
        shuffle=shuffle,
        shard_samples=shard_samples,
        split=_parse_split(split or ()),
        split_by=split_by,
        keep=keep or (),
        drop=drop or (),
        where=where or (),
        join=join,
        join_on=join_on,
        dedup=dedup,
        columns=columns,
        anonymous=anonymous,
        trust_names=trust_names,
        part=flags.parse_part(part),
        dry_run=dry_run,
        quiet=quiet,
    )
    return exit_status(lambda: run().complete or dry_run)
