"""Parquet with embedded images, as most image datasets on the Hub are."""

import dataclasses
import itertools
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
    rows_at_a_time,
    to_samples,
)
from wdsprep.sources.tables.table import open_parquet, parquet_rows
from wdsprep.sources.unit_sizes import videos_per_unit
from wdsprep.storage.files import File

_UNIT_ROWS = 5000
_MOST_PARTS = 16  # of a row group with videos in it, since each part reads the rows before it too
_SMALL_ROW = 2**14  # bytes. Such a row has only a video's path.


def _spans(parquet: Any, size: int) -> Iterator[tuple[int, int]]:
    """Whole row groups, so that no page is read twice."""
    start = stop = 0
    for group in range(parquet.num_row_groups):
        stop += parquet.metadata.row_group(group).num_rows
        if stop - start >= size or (stop > start and group + 1 == parquet.num_row_groups):
            yield start, stop
            start = stop


def _spans_of_videos(parquet: Any, size: int, is_local: bool) -> Iterator[tuple[int, int]]:
    """A row group is cut further where reading its first rows again costs little."""
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    has_only_paths = sum(group.total_byte_size for group in groups) < _SMALL_ROW * parquet.metadata.num_rows
    for start, stop in _spans(parquet, size):
        parts = max(1, (stop - start) // size)
        if not has_only_paths:
            parts = min(parts, _MOST_PARTS if is_local else 1)
        yield from itertools.pairwise(start + (stop - start) * part // parts for part in range(parts + 1))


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
                step = 1 if context.video else min(count, 8)
                return (row[column] for row in parquet_rows(parquet, 0, count, [column], step))

            access = choose_columns(found, parquet.schema_arrow, cells_of, context, listing)
        if not access:
            return "urls"
        spans = _spans(parquet, context.spec.unit_size or _UNIT_ROWS)
        if access.has_videos:
            size = videos_per_unit(parquet.metadata.num_rows, context, listing)
            spans = _spans_of_videos(parquet, size, found.is_local)
        for start, stop in spans:
            listing.units.append(Unit("parquet", found.name, found.version, (start, stop), stop - start, access=access))
        return None

    def file_of(self, access: RowsAccess) -> File:
        return access.file

    def read(self, unit: Unit, access: RowsAccess, context: Context) -> Iterator[Sample | Skip]:
        span = unit.span or (0, 0)
        with access.file.open() as handle:
            parquet = open_parquet(handle)
            rows = parquet_rows(parquet, *span, access.columns, rows_at_a_time(access))
            earlier = _names_before(parquet, span[0], access)
            for sample in to_samples(rows, span, access, class_names(parquet.schema_arrow, access.label), context):
                if isinstance(sample, Sample) and sample.key in earlier:
                    sample = dataclasses.replace(sample, occurrences=earlier[sample.key])
                yield sample
