"""`wdsprep encode`."""

import os
from typing import Annotated, Any

from typer import Argument, Option

from wdsprep.commands import flags
from wdsprep.commands.status import exit_status
from wdsprep.errors import UsageError

_SOURCES = "Tars, folders, zips, parquet, URL lists or COCO captions: paths, URLs, globs or ranges."


def _named_models(section: str, entries: list[str] | None) -> dict[str, str]:
    paths = {}
    for entry in entries or ():
        name, equals, model = entry.partition("=")
        if not (equals and model):
            raise UsageError(f"--{section} {entry}: write it as NAME=MODEL; NAME becomes part of the members' names")
        if model == "none":
            paths[f"{section}.{name}"] = model
        else:
            paths[f"{section}.{name}.model"] = model
    return paths


def encode(
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help=_SOURCES)],
    out: Annotated[str, Option(metavar="DIR", help="Where the shards go: a folder, or a URL such as s3://.")],
    recipe: flags.Recipe = None,
    assignments: flags.Assignments = None,
    model: Annotated[
        str | None, Option(metavar="PIPELINE", help="Store what this pipeline or checkpoint trains on.")
    ] = None,
    size: Annotated[str | None, Option(metavar="N|WxH", help="The output size in pixels.")] = None,
    vae: Annotated[str | None, Option(metavar="MODEL|none", help="A Hub name, a folder or a file.")] = None,
    text: Annotated[list[str] | None, Option(metavar="NAME=MODEL", help="A text encoder. Repeatable.")] = None,
    vision: Annotated[list[str] | None, Option(metavar="NAME=MODEL", help="A vision encoder. Repeatable.")] = None,
    kind: Annotated[str | None, Option(metavar="NAME", help="Such as tar, folder, parquet or urls.")] = None,
    url_col: flags.UrlColumn = None,
    caption_col: flags.CaptionColumn = None,
    rows: flags.Rows = None,
    raw: flags.Raw = None,
    join: Annotated[str | None, Option(metavar="TABLE", help="Keep only the samples that it lists.")] = None,
    join_on: Annotated[str | None, Option(metavar="FIELD", help="url (default), key or a metadata field.")] = None,
    join_caption: Annotated[str | None, Option(metavar="COL[,COL]", help="The first not empty is the caption.")] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Exactly the first N kept samples.")] = None,
    accept_damaged: flags.AcceptDamaged = False,
    update: flags.Update = False,
    missing: Annotated[
        str | None, Option(metavar="keep|drop", help="For a source that is gone: keep or drop its samples.")
    ] = None,
    source: Annotated[
        list[str] | None,
        Option("--source", metavar="PATH", help="Where a prepared dataset's images are now. Repeatable."),
    ] = None,
    part: flags.Part = None,
    device: flags.Device = "auto",
    precision: Annotated[str, Option(metavar="NAME", help="auto, fp32, bf16 or fp16.")] = "auto",
    batch_size: Annotated[int | None, Option(metavar="N", help="Samples per batch.")] = None,
    workers: Annotated[int | None, Option(metavar="N", help="Decoding processes per device.")] = None,
    threads: Annotated[int | None, Option(metavar="N", help="The model's CPU threads per process.")] = None,
    form: Annotated[str, Option(metavar="NAME", help="How the models run, such as library or compiled.")] = "auto",
    dry_run: Annotated[bool, Option("--dry-run", help="Estimate the size and the time. Write nothing.")] = False,
    wandb: Annotated[str | None, Option(metavar="PROJECT", help="Log the run to Weights & Biases.")] = None,
    quiet: Annotated[bool, Option("--quiet", help="Print only warnings and errors.")] = False,
) -> int:
    """Encode images and captions into shards. Run it again to resume."""
    from wdsprep.deriving.calls import jobs_for, run_all
    from wdsprep.run.options import Options

    short: dict[str, Any] = {
        "model": model,
        "image.size": size,
        "vae" if vae == "none" else "vae.model": vae,
        **_named_models("text", text),
        **_named_models("vision", vision),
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
    jobs = jobs_for(sources, out, recipe, flags.recipe_changes(short, assignments), options)
    if dry_run:
        from wdsprep.run import trial

        if os.environ.get("RANK", "0") == "0":
            for job in jobs.values():
                trial.dry_run(job)
        return 0
    return exit_status(lambda: run_all(jobs).complete)
