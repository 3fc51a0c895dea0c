"""Arrow files, as the `datasets` library's `save_to_disk` writes them. They have no index, so each is one unit."""

import itertools
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow

from wdsprep.errors import SourceError, UsageError
from wdsprep.records import Sample, Skip, Unit
from wdsprep.sources.base import Context, Listing, Source
from wdsprep.sources.tables.embedded import RowsAccess, choose_columns, class_names, rows_at_a_time, to_samples
from wdsprep.sources.tables.table import Row, arrow_errors
from wdsprep.storage.files import File

_TYPICAL_ROW_BYTES = 100_000
_FILE_MARK = b"ARROW1\0\0"  # what follows it is a stream
_END_MARK = b"\xff\xff\xff\xff\0\0\0\0"


def _open(file: File, context: Context) -> Any:
    """A batch is read whole, and one of videos may have gigabytes. Mapped, it takes no memory of the process's own."""
    if not (context.video and file.is_local):
        return file.open()
    file.check_unchanged()
    return pyarrow.memory_map(file.location)


def _open_stream(handle: BinaryIO) -> Any:
    if handle.read(len(_FILE_MARK)) != _FILE_MARK:
        handle.seek(0)
    with arrow_errors("Arrow"):
        return pyarrow.ipc.open_stream(handle)


def _rows(stream: Any, columns: list[str], step: int) -> Iterator[Row]:
    with arrow_errors("Arrow"):
        for batch in stream:
            for start in range(0, len(batch), step):
                yield from batch.select(columns).slice(start, step).to_pylist()


class Arrow(Source[RowsAccess]):
    access_type = RowsAccess

    def list_units(self, found: File, context: Context, listing: Listing) -> None:
        with _open(found, context) as handle:
            stream = _open_stream(handle)

            def cells_of(column: str, count: int) -> list[Any]:
                handle.seek(0)
                return [row[column] for row in itertools.islice(_rows(_open_stream(handle), [column], 1), count)]

            access = choose_columns(found, stream.schema, cells_of, context, listing)
        if not access:
            raise UsageError(
                f"{found.name} has {', '.join(stream.schema.names)}; name its images with --set source.image=COLUMN. "
                "If it lists URLs, save it with `to_parquet`"
            )
        estimate = 1 + (found.size or 0) // _TYPICAL_ROW_BYTES
        listing.units.append(Unit("arrow", found.name, found.version, None, estimate, access=access))

    def file_of(self, access: RowsAccess) -> File:
        return access.file

    def read(self, unit: Unit, access: RowsAccess, context: Context) -> Iterator[Sample | Skip]:
        with _open(access.file, context) as handle:
            stream = _open_stream(handle)
            rows = _rows(stream, access.columns, rows_at_a_time(access))
            classes = class_names(stream.schema, access.label)
            yield from to_samples(rows, (0, unit.estimate), access, classes, context)
            handle.seek(handle.tell() - len(_END_MARK))  # the library takes a cut between batches for the end
            if handle.read(len(_END_MARK)) != _END_MARK:
                raise SourceError("the Arrow file is cut off")
