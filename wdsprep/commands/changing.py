"""`wdsprep add` and `wdsprep drop`."""

import os
from typing import Annotated

from typer import Argument, Option

from wdsprep.commands import flags
from wdsprep.commands.status import exit_status

Dataset = Annotated[str, Argument(metavar="DATASET", help="A complete dataset or a split: a folder, or a URL.")]


def add(
    dataset: Dataset,
    recipe: flags.Recipe = None,
    assignments: flags.Assignments = None,
    model: flags.Model = None,
    size: flags.Size = None,
    frames: flags.Frames = None,
    vae: flags.Vae = None,
    text: flags.Text = None,
    vision: flags.Vision = None,
    scorer: flags.Scorer = None,
    captioner: flags.Captioner = None,
    caption_col: flags.CaptionColumn = None,
    join: Annotated[str | None, Option(metavar="TABLE", help="A table with new captions or fields.")] = None,
    join_on: flags.JoinOn = None,
    join_caption: flags.JoinCaption = None,
    source: flags.Source = None,
    raw: flags.Raw = None,
    accept_damaged: flags.AcceptDamaged = False,
    part: flags.Part = None,
    device: flags.Device = "auto",
    precision: flags.Precision = "auto",
    batch_size: flags.BatchSize = None,
    workers: flags.Workers = None,
    threads: flags.Threads = None,
    form: flags.Form = "auto",
    dry_run: flags.Estimate = False,
    wandb: flags.Wandb = None,
    quiet: flags.Quiet = False,
) -> int:
    """Compute new columns for a dataset, in place. Run it again to resume."""
    from wdsprep.changing.api import add_jobs
    from wdsprep.jobs.outcome import of_all_sides
    from wdsprep.run.options import Options

    short = flags.model_fields(model, size, frames, vae, text=text, vision=vision, scorers=scorer, captioners=captioner)
    short |= {"source.caption": caption_col, "join.table": join, "join.on": join_on, "join.caption": join_caption}
    options = Options(
        device=device,
        precision=precision,
        batch_size=batch_size,
        workers=workers,
        threads=threads,
        form=form,
        part=flags.parse_part(part),
        accept_damaged=accept_damaged,
        source=tuple(source or ()),
        raw=raw,
        wandb=wandb,
        quiet=quiet,
    )
    jobs = add_jobs(dataset, recipe, flags.recipe_changes(short, assignments), options)
    if dry_run:
        for job in jobs.values() if os.environ.get("RANK", "0") == "0" else ():
            job.dry_run()
        return 0
    return exit_status(lambda: of_all_sides({side: job.run() for side, job in jobs.items()}).complete)


def drop(
    dataset: Dataset,
    lists: Annotated[
        list[str] | None,
        Option("--list", metavar="FILE", help="KEYs, source keys, URLs or file hashes to take down. Repeatable."),
    ] = None,
    column: Annotated[
        list[str] | None, Option(metavar="NAME", help="An encoder, a view or a column to remove. Repeatable.")
    ] = None,
    trust_names: flags.TrustNames = False,
    raw: Annotated[
        str | None, Option(metavar="DIR", help="A raw folder elsewhere, to erase their downloads in.")
    ] = None,
    part: flags.Part = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would go. Change nothing.")] = False,
    quiet: flags.Quiet = False,
) -> int:
    """Remove samples or columns from a dataset, in place."""
    from wdsprep.changing import api

    if dry_run and os.environ.get("RANK", "0") != "0":
        return 0

    def run() -> bool:
        result = api.drop(
            dataset,
            list=lists or (),
            column=column or (),
            trust_names=trust_names,
            raw=raw,
            part=flags.parse_part(part),
            dry_run=dry_run,
            quiet=quiet,
        )
        return result.complete or dry_run

    return exit_status(run)
