"""Flags that several commands share.

torchrun reads the whole command line, and refuses any flag that abbreviates two of its own.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from typer import Argument, Option

from wdsprep.errors import UsageError

Folder = Annotated[str, Argument(metavar="DIR", help="The output folder of `encode`, local or a URL.")]
Recipe = Annotated[str | None, Option(metavar="NAME|FILE", help="What to compute: see `wdsprep recipes`.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="PATH=VALUE", help="Change a recipe field. Repeatable.")
]
UrlColumn = Annotated[str | None, Option(metavar="NAME", help="The column that holds the URLs.")]
CaptionColumn = Annotated[str | None, Option(metavar="NAME", help="The captions' column, field or suffix.")]
Rows = Annotated[int | None, Option(metavar="N", help="Only the first N rows of the URL lists.")]
Raw = Annotated[str | None, Option(metavar="DIR", help="Where downloads of URL lists are kept.")]
Part = Annotated[str | None, Option(metavar="I/N", help="This job's share of the units, I from 0.")]
AcceptDamaged = Annotated[bool, Option("--accept-damaged", help="Finish although some sources stay unreadable.")]
Update = Annotated[bool, Option("--update", help="Encode again what has changed, and drop what is gone.")]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")]


def parse_part(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)) or int(match[1]) >= int(match[2]):
        raise UsageError(f"--part {text}: write it as I/N with I from 0 to N-1, for example 0/8")
    return int(match[1]), int(match[2])


def recipe_changes(short: Mapping[str, Any], assignments: Sequence[str] | None) -> list[tuple[str, Any]]:
    """The short flags that were given, then each `--set`."""
    from wdsprep.recipe.loading import parse_assignment

    return [*((path, x) for path, x in short.items() if x is not None), *map(parse_assignment, assignments or ())]
