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
_Trust = Annotated[
    bool, Option("--trust-remote-code", help="Let the dataset's models and plug-ins run their own code.")
]


def inspect(folder: flags.Folder, as_json: Annotated[bool, Option("--json", help="For programs.")] = False) -> None:
    """Show the progress, columns, statistics and skips of a finished or running job."""
    from wdsprep.audit.inspection import Inspection

    report = Inspection.of(folder)
    if as_json:
        Console().say(json.dumps(report.as_json(), indent=1))
    else:
        Console().say("\n".join(report.lines()))


def verify(
    folder: flags.Folder,
    deep: Annotated[bool, Option("--deep", help="Also encode a few samples again, in fp32, and compare.")] = False,
    repair: Annotated[bool, Option("--repair", help="Delete bad shards, so that `encode` makes them again.")] = False,
    sources: _Sources = None,
    raw: flags.Raw = None,
    seed: _Seed = 0,
    device: flags.Device = "auto",
    trusted: _Trust = False,
) -> int:
    """Check every shard: checksum, counts, shapes, finite values and unique keys."""
    from wdsprep.audit import verification
    from wdsprep.audit.state import State
    from wdsprep.dataset.migrations.runs import how_to_mend, known_faults
    from wdsprep.jobs.progress import counting
    from wdsprep.run.options import Options
    from wdsprep.run.reporting.summary import describe_size

    state, console = State.of(folder), Console()
    options = Options(device=device, precision="fp32", form="library", raw=raw)
    with counting(console, len(state.manifest.shards), "shards") as advance:
        faults = verification.verify(state, advance)
    for name, fault in sorted(faults.items()):
        console.say(f"Bad: {name}: {fault}")
    command = "`wdsprep remix`" if state.manifest.remix else "`wdsprep encode`"
    if deep and state.manifest.remix:
        from wdsprep.audit.copies import verify_copies

        more, count = verify_copies(state, set(faults), sources or (), seed)
        lines = [f"Bad: {name}: {fault}" for name, fault in more.items()]
        console.say("\n".join([*lines, f"Compared {count} samples with the datasets that they were copied from."]))
        faults |= more
    elif deep:
        from wdsprep.audit.recomputation import verify_deeply

        more, count, worst = verify_deeply(state, set(faults), sources or (), options, trusted, seed)
        console.say(
            "\n".join([*(f"Bad: {name}: {fault}" for name, fault in more.items()), ""])
            + f"Encoded {count} samples again: the largest error is {worst:.2%}."
        )
        faults |= more
    if wrong_columns := known_faults(state.manifest.models):
        console.say("\n".join(f"Bad: {encoder}: {fault}." for encoder, fault in wrong_columns.items()))
        can_be_redone = bool(state.plan and not (state.complete or state.plan.copies_known_faults))
        if repair and can_be_redone:
            console.say(f"Units to do again: {verification.start_over(state)}. Run the {command} command again.")
        else:
            console.say(how_to_mend(state.ledger.folder.url, state.complete and not faults, can_be_redone))
        return 1
    if faults and repair:
        console.say(f"Units to do again: {verification.repair(state, faults)}. Run the {command} command again.")
    elif faults:
        console.say(f"To have the bad shards made again, add --repair, then run the {command} command again.")
    else:
        unfinished = "" if state.complete else " The job is not complete."
        console.say(f"Good: {describe_size(state.manifest)}.{unfinished}")
    return 1 if faults or not state.complete else 0


def preview(
    folder: flags.Folder,
    out: Annotated[str, Option(metavar="FILE", help="The picture to write: .png, .jpg or .webp.")],
    count: Annotated[int, Option(metavar="N", min=1, max=96, help="How many samples.")] = 8,
    where: Annotated[
        list[str] | None, Option(metavar="EXPR", help="Show what `remix --where EXPR` would drop. Repeatable.")
    ] = None,
    dedup: Annotated[str | None, Option(metavar="HOW", help="Show the groups that `remix --dedup HOW` finds.")] = None,
    sources: _Sources = None,
    raw: flags.Raw = None,
    seed: _Seed = 0,
    device: flags.Device = "auto",
    trusted: _Trust = False,
) -> None:
    """Draw source crops beside their decoded latents and views, or what `remix` would drop."""
    if not out.lower().endswith((".png", ".jpg", ".jpeg", ".webp")) or not os.path.isdir(os.path.dirname(out) or "."):
        raise UsageError(f"--out {out}: name a .png, .jpg or .webp file in a folder that exists")
    from wdsprep.audit.drawing import Drawing
    from wdsprep.audit.state import State
    from wdsprep.run.options import Options

    options, console = Options(device=device, raw=raw, source=tuple(sources or ())), Console()
    drawing = Drawing(State.of(folder), options, trusted, count, seed, console.warn)
    sheet, summary = drawing.of_dropped(where or [], dedup) if where or dedup else drawing.of_samples()
    sheet.save(out, quality=90)
    console.say(f"Wrote {out}: {summary}.")
