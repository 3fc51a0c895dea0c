"""`wdsprep encode`."""

import os
from typing import Annotated, Any

from typer import Argument, Option

from wdsprep.commands import flags
from wdsprep.commands.status import exit_status

_SOURCES = "Tars, folders, zips, parquet, URL lists or COCO captions: paths, URLs, globs or ranges."


def encode(
    *,
    sources: Annotated[list[str] | None, Argument(metavar="SOURCE...", help=_SOURCES, show_default=False)] = None,
    out: Annotated[str, Option(metavar="DIR", help="Where the shards go: a folder, or a URL such as s3://.")],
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
    kind: Annotated[str | None, Option(metavar="NAME", help="Such as tar, folder, parquet or urls.")] = None,
    url_col: flags.UrlColumn = None,
    caption_col: flags.CaptionColumn = None,
    rows: flags.Rows = None,
    raw: flags.Raw = None,
    join: Annotated[str | None, Option(metavar="TABLE", help="Keep only the samples that it lists.")] = None,
    join_on: flags.JoinOn = None,
    join_caption: flags.JoinCaption = None,
    limit: Annotated[int | None, Option(metavar="N", help="Exactly the first N kept samples.")] = None,
    accept_damaged: flags.AcceptDamaged = False,
    update: flags.Update = False,
    missing: Annotated[
        str | None, Option(metavar="keep|drop", help="For a source that is gone: keep or drop its samples.")
    ] = None,
    source: flags.Source = None,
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
    """Encode images and captions into shards. Run it again to resume."""
    from wdsprep.deriving.calls import jobs_for, run_all
    from wdsprep.run.options import Options

    short: dict[str, Any] = {
        **flags.model_fields(model, size, frames, vae, text=text, vision=vision, scorers=scorer, captioners=captioner),
        "source.kind": kind,
        "source.url": url_col,
        "source.caption": caption_col,
        "source.rows": rows,
        "join.table": join,
        "join.on": join_on,
        "join.caption": join_caption,
        "limit": limit,
    }
    options = Options(
        device=device,
        precision=precision,
        batch_size=batch_size,
        workers=workers,
        threads=threads,
        form=form,
        part=flags.parse_part(part),
        accept_damaged=accept_damaged,
        update=update,
        missing=missing,
        source=tuple(source or ()),
        raw=raw,
        wandb=wandb,
        quiet=quiet,
    )
    jobs = jobs_for(sources or (), out, recipe, flags.recipe_changes(short, assignments), options)
    if dry_run:
        from wdsprep.run import trial

        if os.environ.get("RANK", "0") == "0":
            for job in jobs.values():
                trial.dry_run(job)
        return 0
    return exit_status(lambda: run_all(jobs).complete)
