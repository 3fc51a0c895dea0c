"""`wdsprep export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from wdsprep.commands import flags
from wdsprep.errors import UsageError
from wdsprep.export import FORMATS


def export(
    folder: flags.Folder,
    format: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(FORMATS)}.")],
    out: Annotated[str, Option(metavar="PATH", help="A folder or, for features, edm2 and repa, also a .zip.")],
    encoder: Annotated[str | None, Option(metavar="NAME", help="The text or vision encoder, if several fit.")] = None,
    safe: Annotated[bool, Option("--spreadsheet-safe", help="In metadata.csv, disarm cells such as =1+1.")] = False,
) -> None:
    """Write a dataset in the file layout of an older script."""
    from wdsprep.export import find_format, target
    from wdsprep.export.feed import Feed
    from wdsprep.reader.files import open_uncached
    from wdsprep.reader.store import Store
    from wdsprep.run.reporting.console import Console
    from wdsprep.run.reporting.progress import counting

    plan = find_format(format)
    if "://" in out:
        raise UsageError(f"--out {out}: name a local folder or zip")
    # A format may read two columns side by side, one of them a little ahead of the other.
    console, store = Console(), Store(open_uncached(folder, shards_at_once=2))
    feed = Feed(store, format, console.warn, encoder, safe)
    planned, path = plan(feed), Path(out).expanduser()
    with counting(console, store.manifest.samples, "samples") as feed.advance:
        write = target.write_zip if out.lower().endswith(".zip") else target.write_folder
        write(planned, path, store.files.url, format)
    console.say(f"Exported {store.manifest.samples:,} samples to {out}.")
