"""`wdsprep inspect`, `verify` and `preview`."""

import json
import os
from typing import Annotated

from typer import Option

from wdsprep.commands import flags
from wdsprep.errors import UsageError
from wdsprep.jobs.console import Console

_Sources = Annotated[
    list[str] | None, Option("--source", metavar="SOURCE", help="Where the sources are now. Repeatable.")
]
_Seed = Annotated[int, Option(metavar="N", help="Chooses the units.")]


def inspect(
    folder: flags.Folder,
    as_json: Annotated[bool, Option("--json", help="For programs.")] = False,
    trusted: flags.Trust = False,
) -> None:
    """Show the progress, columns, statistics and skips of a finished or running job."""
    from wdsprep.audit.inspection import Inspection, report_as_json, report_as_text
    from wdsprep.audit.state import State

    console = Console()
    sides = {name: Inspection.of(state, trusted, console.warn) for name, state in State.of_sides(folder).items()}
    console.say(json.dumps(report_as_json(sides), indent=1) if as_json else report_as_text(sides))


def verify(
    folder: flags.Folder,
    deep: Annotated[bool, Option("--deep", help="Also encode a few samples again, in fp32, and compare.")] = False,
    repair: Annotated[bool, Option("--repair", help="Mend indexes, and have `encode` redo bad shards.")] = False,
    sources: _Sources = None,
    raw: flags.Raw = None,
    seed: _Seed = 0,
    device: flags.Device = "auto",
    trusted: flags.Trust = False,
) -> int:
    """Check every shard: checksum, index, counts, shapes, finite values and unique keys."""
    from wdsprep.audit.checking import Checking
    from wdsprep.audit.state import State
    from wdsprep.run.options import Options

    options, console = Options(device=device, precision="fp32", form="library", raw=raw), Console()
    checking = Checking(
        deep=deep, repair=repair, sources=sources or (), options=options, trusted=trusted, seed=seed, console=console
    )
    all_are_good = True
    for name, state in State.of_sides(folder).items():
        if name:
            console.say(f"Side {name}:")
        all_are_good &= checking.is_good(state)
    return 0 if all_are_good else 1


def preview(
    folder: flags.Folder,
    out: Annotated[
        str, Option(metavar="FILE", help="The picture to write: .png, .jpg, or .webp, in which clips move.")
    ],
    count: Annotated[
        int | None, Option(metavar="N", min=1, max=96, help="How many samples: 8, or 18 with --by.")
    ] = None,
    keys: Annotated[
        list[str] | None, Option("--key", metavar="NAME", help="Show the sample with this KEY or name. Repeatable.")
    ] = None,
    by: Annotated[str | None, Option(metavar="FIELD", help="Show pictures from low to high along a score.")] = None,
    where: Annotated[
        list[str] | None, Option(metavar="EXPR", help="Show what `remix --where EXPR` would drop. Repeatable.")
    ] = None,
    dedup: Annotated[str | None, Option(metavar="HOW", help="Show the groups that `remix --dedup HOW` finds.")] = None,
    sources: _Sources = None,
    raw: flags.Raw = None,
    seed: _Seed = 0,
    device: flags.Device = "auto",
    trusted: flags.Trust = False,
) -> None:
    """Draw source crops beside their decoded latents, views and captions, or what `remix` would drop."""
    if not out.lower().endswith((".png", ".jpg", ".jpeg", ".webp")) or not os.path.isdir(os.path.dirname(out) or "."):
        raise UsageError(f"--out {out}: name a .png, .jpg or .webp file in a folder that exists")
    if sum(map(bool, (keys, by, where or dedup))) > 1:
        raise UsageError("--key, --by, and --where or --dedup each choose what is shown; give only one of them")
    from wdsprep.audit.drawing import Drawing
    from wdsprep.audit.state import State
    from wdsprep.run.options import Options

    options, console = Options(device=device, raw=raw, source=tuple(sources or ())), Console()
    count, sides, may_animate = count or (18 if by else 8), State.of_sides(folder), out.lower().endswith(".webp")
    drawing = Drawing(folder, sides, options, trusted, count, seed, console.warn, may_animate)
    if where or dedup:
        sheet = drawing.of_dropped(where or [], dedup)
    elif keys:
        sheet = drawing.of_named(keys)
    else:
        sheet = drawing.along(by) if by else drawing.of_samples()
    console.say(f"Wrote {out}: {drawing.save(sheet, out)}.")
