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
Trust = Annotated[bool, Option("--trust-remote-code", help="Let the dataset's models and plug-ins run their own code.")]
Raw = Annotated[str | None, Option(metavar="DIR", help="Where downloads of URL lists are kept.")]
Part = Annotated[str | None, Option(metavar="I/N", help="This job's share of the units, I from 0.")]
AcceptDamaged = Annotated[bool, Option("--accept-damaged", help="Finish although some sources stay unreadable.")]
Update = Annotated[bool, Option("--update", help="Encode only what has changed. It needs only --out.")]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")]
Model = Annotated[str | None, Option(metavar="PIPELINE", help="Store what this pipeline or checkpoint trains on.")]
Size = Annotated[str | None, Option(metavar="N|WxH", help="The output size in pixels, or several: 512,1024.")]
Frames = Annotated[str | None, Option(metavar="N,N", help="The lengths of clips, such as 17,49,81.")]
Vae = Annotated[str | None, Option(metavar="MODEL|none", help="A Hub name, a folder or a file.")]
Text = Annotated[list[str] | None, Option(metavar="NAME=MODEL", help="A text encoder. Repeatable.")]
Vision = Annotated[list[str] | None, Option(metavar="NAME=MODEL", help="A vision encoder. Repeatable.")]
Scorer = Annotated[list[str] | None, Option(metavar="NAME=MODEL", help="A model that gives a score. Repeatable.")]
Captioner = Annotated[list[str] | None, Option(metavar="NAME=MODEL", help="A model that writes captions. Repeatable.")]
JoinOn = Annotated[str | None, Option(metavar="FIELD", help="url (default), key or a metadata field.")]
JoinCaption = Annotated[str | None, Option(metavar="COL[,COL]", help="The first not empty is the caption.")]
Source = Annotated[
    list[str] | None, Option("--source", metavar="PATH", help="Where a prepared dataset's images are now. Repeatable.")
]
Precision = Annotated[str, Option(metavar="NAME", help="auto, fp32, bf16 or fp16.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="Samples per batch.")]
Workers = Annotated[int | None, Option(metavar="N", help="Decoding processes per device.")]
Threads = Annotated[int | None, Option(metavar="N", help="The model's CPU threads per process.")]
Form = Annotated[str, Option(metavar="NAME", help="How the models run, such as library or compiled.")]
Estimate = Annotated[bool, Option("--dry-run", help="Estimate the size and the time. Write nothing.")]
Wandb = Annotated[str | None, Option(metavar="PROJECT", help="Log the run to Weights & Biases.")]
TrustNames = Annotated[bool, Option("--trust-names", help="Go by names where no hash proves a picture.")]
Quiet = Annotated[bool, Option("--quiet", help="Print only warnings and errors.")]


def parse_part(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)) or int(match[1]) >= int(match[2]):
        raise UsageError(f"--part {text}: write it as I/N with I from 0 to N-1, for example 0/8")
    return int(match[1]), int(match[2])


def _named_models(section: str, entries: list[str] | None) -> dict[str, str]:
    paths, flag = {}, f"--{section.removesuffix('s')}"
    for entry in entries or ():
        name, equals, model = entry.partition("=")
        if not (equals and model):
            raise UsageError(f"{flag} {entry}: write it as NAME=MODEL; NAME becomes part of the members' names")
        if model == "none":
            paths[f"{section}.{name}"] = model
        else:
            paths[f"{section}.{name}.model"] = model
    return paths


def model_fields(
    model: str | None, size: str | None, frames: str | None, vae: str | None, **sections: list[str] | None
) -> dict[str, Any]:
    """The recipe's fields that the model flags of `encode` and `add` stand for. `sections` have NAME=MODEL entries."""
    fields = {"model": model, "image.size": size, "video.frames": frames, "vae" if vae == "none" else "vae.model": vae}
    for section, entries in sections.items():
        fields |= _named_models(section, entries)
    return fields


def recipe_changes(short: Mapping[str, Any], assignments: Sequence[str] | None) -> list[tuple[str, Any]]:
    """The short flags that were given, then each `--set`."""
    from wdsprep.recipe.loading import parse_assignment

    return [*((path, x) for path, x in short.items() if x is not None), *map(parse_assignment, assignments or ())]
