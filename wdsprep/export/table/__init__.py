"""`--format table`: a row for each sample, and beside it a row for each that an earlier step left out."""

import functools
from collections.abc import Iterator
from pathlib import Path

from wdsprep.dataset import past
from wdsprep.dataset.field_columns import as_array, as_values
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.shard_reader import ShardReader
from wdsprep.dataset.table import Table, add_column, caption_names, metadata_of, table_of
from wdsprep.deriving.kept import has_a_fixed_crop
from wdsprep.errors import UsageError
from wdsprep.export.feed import Export
from wdsprep.export.sides import Sides
from wdsprep.export.table.writing import WRITERS, write_table
from wdsprep.recipe.token_counts import TokenCounter
from wdsprep.storage.addresses import is_url

_OF_A_SKIP = ("step", "reason", "detail", "source", "source_key", "key")
_OF_THE_KEPT = ("key", "source_key")  # for a duplicate: the sample that it gave way to


def _rows_of(shard: ShardReader, side: str, manifest: Manifest, counter: TokenCounter) -> Table:
    table = table_of(shard, has_a_fixed_crop(manifest), bool(manifest.video))
    for number, caption in enumerate(caption_names(shard)):
        for name, values in counter.columns(as_values(table[caption]), number).items():
            add_column(table, name, as_array(values))
    if side:
        add_column(table, "split", as_array([side] * shard.record.samples))
    for name, column in metadata_of(shard).items():
        add_column(table, name, column)
    return table


def _samples(sides: Sides, trusted: bool) -> Iterator[Table]:
    counter = TokenCounter(sides.manifest, trusted, sides.warn)
    for part in sides.parts:
        for shard in part.reader.each_shard():
            yield _rows_of(shard, part.name if sides.has_subfolders else "", sides.manifest, counter)
            sides.advance(shard.record.samples)


def _skipped(sides: Sides) -> Iterator[Table]:
    def rows(lines: list[past.Line]) -> Table:
        columns = {name: [line.get(name) for line in lines] for name in _OF_A_SKIP}
        columns |= {f"kept_{name}": [line.get("kept", {}).get(name) for line in lines] for name in _OF_THE_KEPT}
        return {name: as_array(values) for name, values in columns.items()}

    yield rows([])  # so that even an empty table has its columns
    yield from map(rows, past.read([part.reader for part in sides.parts], sides.warn))


def skipped_beside(path: Path) -> Path:
    return path.with_stem(f"{path.stem}-skipped")


def table(sides: Sides, path: Path, trusted: bool) -> Export:
    """Unlike the other formats, it goes into the folder that `path` lies in."""
    if path.suffix.lower() not in WRITERS or path.is_dir():
        raise UsageError(f"--out {path}: name a {' or '.join(WRITERS)} file for the table, such as samples.parquet")
    if not is_url(sides.url) and path.resolve().is_relative_to(Path(sides.url).resolve()):
        raise UsageError(
            f"--out {path} lies in the dataset's folder, where it would keep the captions of samples that are dropped "
            "later; name a file outside it"
        )
    return Export([skipped_beside(path).name, path.name], functools.partial(_write, sides, path, trusted))


def _write(sides: Sides, path: Path, trusted: bool, folder: Path) -> None:
    write_table(_samples(sides, trusted), folder / path.name, sides.warn)
    write_table(_skipped(sides), folder / skipped_beside(path).name, sides.warn)
