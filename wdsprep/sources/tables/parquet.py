"""Parquet with embedded images, as most image datasets on the Hub are."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

from wdsprep.records import Sample, Skip, Unit
from wdsprep.sources.base import Context, Listing, Source
from wdsprep.sources.tables.embedded import (
    RowsAccess,
    choose_columns,
    class_names,
    naming_columns,
    own_name,
    to_samples,
)
from wdsprep.sources.tables.table import open_parquet, parquet_rows
from wdsprep.storage.files import File

_UNIT_ROWS = 5000


def _spans(parquet: Any, size: int) -> Iterator[tuple[int, int]]:
    """Whole row groups, so that no page is read twice."""
    start = stop = 0
    for group in range(parquet.num_row_groups):
        stop += parquet.metadata.row_group(group).num_rows
        if stop - start >= size or (stop > start and group + 1 == parquet.num_row_groups):
            yield start, stop
            start = stop


def _names_before(parquet: Any, start: int, access: RowsAccess) -> Counter[str | None]:
    """A name may repeat in another unit of the file, and its samples must still get KEYs of their own."""
    columns = naming_columns(parquet.schema_arrow, access)
    rows = parquet_rows(parquet, 0, start, columns, 1024) if columns else ()
    return Counter(own_name(row, access) for row in rows)


class Parquet(Source[RowsAccess]):
    access_type = RowsAccess

    def list_units(self, found: File, context: Context, listing: Listing) -> str | None:
        with found.open() as handle:
            parquet = open_parquet(handle)

            def cells_of(column: str, count: int) -> Iterator[Any]:
                return (row[column] for row in parquet_rows(parquet, 0, count, [column], min(count, 8)))

            access = choose_columns(found, parquet.schema_arrow, cells_of, context, listing)
        if not access:
            return "urls"
        for start, stop in _spans(parquet, context.spec.unit_size or _UNIT_ROWS):
            listing.units.append(Unit("parquet", found.name, found.version, (start, stop), stop - start, access=access))
        return None

    def file_of(self, access: RowsAccess) -> File:
        return access.file

    def read(self, unit: Unit, access: RowsAccess, context: Context) -> Iterator[Sample | Skip]:
        span = unit.span or (0, 0)
        with access.file.open() as handle:
            parquet = open_parquet(handle)
            rows = parquet_rows(parquet, *span, access.columns, 32)
            earlier = _names_before(parquet, span[0], access)
            for sample in to_samples(rows, span, access, class_names(parquet.schema_arrow, access.label), context):
                if isinstance(sample, Sample) and sample.key in earlier:
                    sample = dataclasses.replace(sample, occurrences=earlier[sample.key])
                yield sample
