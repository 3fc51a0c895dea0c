"""`wdsprep export` as a call."""

import os
from collections.abc import Callable
from pathlib import Path

from wdsprep.errors import UsageError
from wdsprep.export import FOR_LOADERS, find_format, target
from wdsprep.export.feed import Feed
from wdsprep.export.splits import Splits, open_splits
from wdsprep.jobs.console import Console
from wdsprep.jobs.progress import counting


def _only_feed(splits: Splits, format: str, encoder: str | None, spreadsheet_safe: bool) -> Feed:
    if splits.has_subfolders:
        raise UsageError(
            f"the format {format} has no splits; export one at a time, such as {splits.parts[0].store.files.url}"
        )
    return Feed(splits.parts[0].store, format, splits.warn, encoder, spreadsheet_safe)


def export_dataset(
    dataset: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str,
    encoder: str | None = None,
    spreadsheet_safe: bool = False,
    quiet: bool = False,
) -> None:
    """Writes `dataset` to `out` in another format. The arguments are the flags of `wdsprep export`."""
    plan = find_format(format)
    out = os.fspath(out)
    if "://" in out:
        raise UsageError(f"--out {out}: name a local folder or zip")
    console, path = Console(quiet), Path(out).expanduser()
    splits = open_splits(os.fspath(dataset), path, console.warn)

    source: Splits | Feed = splits
    owner = splits.url
    if format not in FOR_LOADERS:
        source = _only_feed(splits, format, encoder, spreadsheet_safe)
    elif encoder or spreadsheet_safe:
        raise UsageError(f"the format {format} holds every column as it is; leave out --encoder and --spreadsheet-safe")
    elif splits.in_place:
        # An export that was moved to its dataset's place is now the dataset. Its shards must never be replaced.
        owner += " in place"
    planned = plan(source)
    if isinstance(source, Feed):
        source.warn_of_what_is_left_out()

    write: Callable[..., None] = target.write_folder
    if out.lower().endswith(".zip"):
        write = target.write_zip
    with counting(console, splits.samples, "samples") as source.advance:
        write(planned, path, owner, format)

    summary = f"Exported {splits.samples:,} samples to {out}"
    if splits.has_subfolders:
        summary += ": " + ", ".join(f"{part.store.manifest.samples:,} in {part.name}" for part in splits.parts)
    console.say(f"{summary}.")
