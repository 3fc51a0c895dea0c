"""`wdsprep encode`."""

import re
from typing import Annotated, Any

from typer import Argument, Option

from wdsprep.errors import UsageError

# torchrun reads the whole command line and refuses any flag that abbreviates two of its own.


def _parse_part(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise UsageError(f"--part {text}: write it as I/N, for example 0/8")
    return int(match[1]), int(match[2])


def encode(
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="Tars: paths, globs, ranges or folders.")],
    out: Annotated[str, Option(metavar="DIR", help="Where the shards go. Name it again to resume.")],
    recipe: Annotated[str | None, Option(metavar="NAME|FILE", help="What to compute.")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="PATH=VALUE", help="Change a recipe field. Repeatable.")
    ] = None,
    size: Annotated[str | None, Option(metavar="N|WxH", help="The output size in pixels.")] = None,
    vae: Annotated[str | None, Option(metavar="MODEL|none", help="A Hub name or a folder.")] = None,
    caption_col: Annotated[str | None, Option(metavar="NAME", help="The caption's column, field or suffix.")] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Exactly the first N kept samples.")] = None,
    accept_damaged: Annotated[
        bool, Option("--accept-damaged", help="Finish although some sources stay unreadable.")
    ] = False,
    part: Annotated[str | None, Option(metavar="I/N", help="This job's share of the units, I from 0.")] = None,
    device: Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    precision: Annotated[str, Option(metavar="NAME", help="auto, fp32, bf16 or fp16.")] = "auto",
    batch_size: Annotated[int | None, Option(metavar="N", help="Samples per batch.")] = None,
    workers: Annotated[int | None, Option(metavar="N", help="Decoding processes per device.")] = None,
    threads: Annotated[int | None, Option(metavar="N", help="The model's CPU threads per process.")] = None,
    compile_: Annotated[str, Option("--compile", metavar="WHEN", help="torch.compile: auto, on or off.")] = "auto",
    quiet: Annotated[bool, Option("--quiet", help="Print only warnings and errors.")] = False,
) -> int:
    """Encode images and captions into shards. Run it again to resume."""
    from wdsprep.recipe.loading import load_recipe, parse_assignment
    from wdsprep.run.console import Console
    from wdsprep.run.job import Job
    from wdsprep.run.options import Options

    short: dict[str, Any] = {
        "image.size": size,
        "vae" if vae == "none" else "vae.model": vae,
        "source.caption": caption_col,
        "limit": limit,
    }
    changes = [(path, value) for path, value in short.items() if value is not None]
    resolved = load_recipe(recipe, [*changes, *map(parse_assignment, assignments or ())])
    options = Options(
        device=device,
        precision=precision,
        batch_size=batch_size,
        workers=workers,
        threads=threads,
        compile=compile_,
        part=_parse_part(part),
        accept_damaged=accept_damaged,
        quiet=quiet,
    )
    try:
        return 0 if Job(sources, out, resolved, options).run().complete else 1
    except KeyboardInterrupt:
        Console().error("interrupted; run the same command again to go on")
        return 1
