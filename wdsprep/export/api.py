"""`wdsprep export` as a call."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path

from wdsprep.errors import UsageError
from wdsprep.export import FOR_LOADERS, FOR_TRAINERS, TABLE, find_format, target
from wdsprep.export.feed import Export, Feed
from wdsprep.export.sides import Sides, open_sides
from wdsprep.jobs.console import Console
from wdsprep.jobs.progress import counting


def _in_subfolders(exports: Mapping[str, Export]) -> Export:
    def write(folder: Path) -> None:
        for name, export in exports.items():
            (folder / name).mkdir()
            export.write(folder / name)

    def left_out() -> int:
        return sum(export.left_out() for export in exports.values())

    return Export(list(exports), write, advice=next(iter(exports.values())).advice, left_out=left_out)


def _is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def _plan_for_a_loader(sides: Sides, format: str, path: Path, encoder: str | None) -> dict[Path, Export]:
    if encoder:
        raise UsageError(f"the format {format} holds every column as it is; leave out --encoder")
    sides.warn_of_missing_values()
    return {path: find_format(format)(sides)}


def _plan_for_a_script(sides: Sides, format: str, path: Path, encoder: str | None) -> dict[Path, Export]:
    """The scripts read all that a folder or a zip holds, so each side of a split gets its own."""
    warn_once, exports = functools.cache(sides.warn), {}
    for part in sides.parts:
        out = path.resolve() / part.folder
        feed = Feed(part.reader, format, warn_once, sides.url, out, encoder, lambda count: sides.advance(count))
        exports[part.name] = find_format(format)(feed)
        if format not in FOR_TRAINERS:
            feed.warn_of_what_is_left_out()
            exports[part.name] = dataclasses.replace(exports[part.name], left_out=feed.left_out)
    if not sides.has_subfolders:
        return {path: exports[sides.parts[0].name]}
    if _is_zip(path):
        return {path.with_stem(f"{path.stem}-{name}"): export for name, export in exports.items()}
    sides.check_for_copy(format)
    return {path: _in_subfolders(exports)}


def _export_table(sides: Sides, path: Path, trusted: bool, console: Console) -> None:
    """Each file's name is a format of its own, so that one table never replaces another."""
    from wdsprep.export.table import skipped_beside, table

    export = table(sides, path, trusted)
    with counting(console, sides.samples, "samples") as sides.advance:
        target.write_folder(export, path.parent, sides.url, f"{TABLE} {path.name}")
    console.say(
        f"Exported {sides.samples:,} samples to {path}, and those that were left out to {skipped_beside(path)}."
    )


def export_dataset(
    dataset: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str,
    encoder: str | None = None,
    trust_remote_code: bool = False,
    quiet: bool = False,
) -> None:
    """Writes `dataset` to `out` in another format. The arguments are the flags of `wdsprep export`."""
    find_format(format)
    out = os.fspath(out)
    if "://" in out:
        raise UsageError(f"--out {out}: name a local folder or file")
    console, path = Console(quiet), Path(out).expanduser()
    sides = open_sides(os.fspath(dataset), path, console.warn)
    if format == TABLE:
        if encoder:
            raise UsageError("the table has the lengths for every text encoder; leave out --encoder")
        return _export_table(sides, path, trust_remote_code, console)

    plan = _plan_for_a_loader if format in FOR_LOADERS else _plan_for_a_script
    exports, owner = plan(sides, format, path, encoder), sides.url
    if format in FOR_LOADERS and sides.in_place:
        # An export that was moved to its dataset's place is now the dataset. Its shards must never be replaced.
        owner += " in place"
    write = target.write_zip if _is_zip(path) else target.write_folder
    with counting(console, sides.samples, "samples") as sides.advance:
        for place, export in exports.items():
            write(export, place, owner, format)

    samples = sides.samples - sum(export.left_out() for export in exports.values())
    summary = f"Exported {samples:,} samples to {', '.join(map(str, exports))}"
    if sides.has_subfolders and samples == sides.samples:
        summary += ": " + ", ".join(f"{part.reader.manifest.samples:,} in {part.name}" for part in sides.parts)
    console.say(f"{summary}.")
    for advice in filter(None, (export.advice for export in exports.values())):
        console.say(advice)
