"""Arrow files, as the `datasets` library's `save_to_disk` writes them. They have no index, so each is one unit."""

import itertools
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow

from wdsprep.errors import SourceError, UsageError
from wdsprep.records import Sample, Skip, Unit
from wdsprep.sources.base import Context, Listing, Source
from wdsprep.sources.tables.embedded import RowsAccess, choose_columns, class_names, to_samples
from wdsprep.sources.tables.table import Row, arrow_errors
from wdsprep.storage.files import File

_TYPICAL_ROW_BYTES = 100_000
_FILE_MARK = b"ARROW1\0\0"  # what follows it is a stream
_END_MARK = b"\xff\xff\xff\xff\0\0\0\0"
_ROWS_AT_A_TIME = 32


def _open_stream(handle: BinaryIO) -> Any:
    if handle.read(len(_FILE_MARK)) != _FILE_MARK:
        handle.seek(0)
    with arrow_errors("Arrow"):
        return pyarrow.ipc.open_stream(handle)


def _rows(stream: Any, columns: list[str]) -> Iterator[Row]:
    with arrow_errors("Arrow"):
        for batch in stream:
            for start in range(0, len(batch), _ROWS_AT_A_TIME):
                yield from batch.select(columns).slice(start, _ROWS_AT_A_TIME).to_pylist()


class Arrow(Source[RowsAccess]):
    access_type = RowsAccess

    def list_units(self, found: File, context: Context, listing: Listing) -> None:
        with found.open() as handle:
            stream = _open_stream(handle)

            def cells_of(column: str, count: int) -> list[Any]:
                handle.seek(0)
                return [row[column] for row in itertools.islice(_rows(_open_stream(handle), [column]), count)]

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
        with access.file.open() as handle:
            stream = _open_stream(handle)
            classes = class_names(stream.schema, access.label)
            yield from to_samples(_rows(stream, access.columns), (0, unit.estimate), access, classes, context)
            handle.seek(handle.tell() - len(_END_MARK))  # the library takes a cut between batches for the end
            if handle.read(len(_END_MARK)) != _END_MARK:
                raise SourceError("the Arrow file is cut off")
