"""Parquet with embedded images, as most image datasets on the Hub are."""

import contextlib
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow

from wdsprep.errors import UsageError
from wdsprep.records import MAIN, Sample, Skip, Unit, as_captions
from wdsprep.sources import fields, members
from wdsprep.sources.base import Context, Listing, Source
from wdsprep.sources.tables.table import Table, open_parquet, parquet_rows
from wdsprep.storage.files import File

_UNIT_ROWS = 5000
_IMAGE_NAMES = ("image", "img", "jpg", "jpeg", "png", "webp", "image_bytes")


def _is_bytes(kind: Any) -> bool:
    return pyarrow.types.is_binary(kind) or pyarrow.types.is_large_binary(kind) or pyarrow.types.is_binary_view(kind)


def _holds_files(kind: Any) -> bool:
    """Plain bytes, or the `datasets` library's struct of bytes and path."""
    return _is_bytes(kind) or (pyarrow.types.is_struct(kind) and kind.get_field_index("bytes") >= 0)


def _class_names(schema: Any, column: str | None) -> list[str]:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
        if len(set(names)) == len(names):
            return list(map(str, names))
    return []


def _spans(parquet: Any, size: int) -> Iterator[tuple[int, int]]:
    """Whole row groups, so that no page is read twice."""
    start = stop = 0
    for group in range(parquet.num_row_groups):
        stop += parquet.metadata.row_group(group).num_rows
        if stop - start >= size or (stop > start and group + 1 == parquet.num_row_groups):
            yield start, stop
            start = stop


@dataclass(frozen=True, slots=True)
class ParquetAccess:
    """The file, and the names of its columns."""

    file: File
    image: str
    others: list[str]
    caption: str | None
    url: str | None
    label: str | None


def _image_column(embedded: Table, schema: Any, chosen: str | None) -> str | None:
    """The chosen one, one with a usual name, or the only one of the `datasets` library's type."""
    if chosen:
        return embedded.column(chosen, (), "--set source.image=COLUMN")
    structs = [name for name in embedded.columns if not _is_bytes(schema.field(name).type)]
    only_struct = structs[0] if len(structs) == 1 else None
    return embedded.column(None, _IMAGE_NAMES) or only_struct


def _label_column(table: Table, schema: Any, chosen: str | None, listing: Listing) -> str | None:
    label = table.column(chosen, ["label", "cls"], chosen and "--set source.label=COLUMN")
    if not label or pyarrow.types.is_integer(schema.field(label).type):
        return label
    if chosen:
        raise UsageError(f"{table.name}: the labels in {label} must be whole numbers")
    listing.warn(f"the column {label} holds no whole numbers, so it is kept only as metadata")
    return None


def _label(number: int | None, classes: list[str]) -> int | str | None:
    if number is None or number < 0:
        return None
    if not classes:
        return number
    return classes[number] if number < len(classes) else None


def _checked(key: str, data: bytes, context: Context) -> bytes:
    members.check_size(key, len(data), context)
    return data


class Parquet(Source[ParquetAccess]):
    access_type = ParquetAccess

    def list_units(self, found: File, context: Context, listing: Listing) -> str | None:
        spec = context.spec
        with found.open() as handle:
            parquet = open_parquet(handle)
        schema = parquet.schema_arrow
        table = Table(found.name, schema.names)
        embedded = Table(found.name, [field.name for field in schema if _holds_files(field.type)])
        image = _image_column(embedded, schema, spec.image)
        if not image:
            seems_a_url_list = spec.url or table.column(None, fields.URL_NAMES) or not embedded.columns
            if seems_a_url_list and not spec.kind:
                return "urls"
            if len(embedded.columns) != 1:
                columns = ", ".join(table.columns)
                raise UsageError(f"{found.name} has {columns}; name its images with --set source.image=COLUMN")
        access = ParquetAccess(
            file=found,
            image=image or embedded.columns[0],
            others=[name for name in table.columns if name not in embedded.columns],
            caption=table.column(spec.caption, fields.CAPTION_NAMES) or spec.caption,
            url=table.column(spec.url, fields.URL_NAMES),
            label=_label_column(table, schema, spec.label, listing),
        )
        listing.classes = _class_names(schema, access.label)
        listing.numbered = bool(listing.classes)
        listing.captions |= access.caption in table.columns
        listing.labels |= access.label is not None
        for start, stop in _spans(parquet, spec.unit_size or _UNIT_ROWS):
            listing.units.append(Unit("parquet", found.name, found.version, (start, stop), stop - start, access=access))
        return None

    def file_of(self, access: ParquetAccess) -> File:
        return access.file

    def read(self, unit: Unit, access: ParquetAccess, context: Context) -> Iterator[Sample | Skip]:
        start, stop = unit.span or (0, 0)
        with access.file.open() as handle:
            parquet = open_parquet(handle)
            classes = _class_names(parquet.schema_arrow, access.label)
            rows = parquet_rows(parquet, start, stop, [access.image, *access.others], 32)
            for number, row in enumerate(rows, start):
                data, path = row.pop(access.image), None
                if isinstance(data, dict):
                    data, path = data["bytes"], data.get("path")
                own_key = fields.first_text(row, None, ("__key__", "key", "id")) or path
                key = own_key or str(number)
                if data is None:
                    yield Skip(key, "no_image", "the row holds no image bytes")
                    continue
                yield Sample(
                    key=key,
                    images={MAIN: functools.partial(_checked, key, data, context)},
                    captions=as_captions(fields.first_text(row, access.caption, ())),
                    label=_label(row[access.label] if access.label else None, classes),
                    url=fields.first_text(row, access.url, ()) or "",
                    meta=fields.as_json(row),
                    fields=row,
                    progress=(number + 1 - start) / (stop - start),
                    numbered=not own_key,
                )
