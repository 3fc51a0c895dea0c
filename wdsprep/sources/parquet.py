"""Parquet with embedded images, as most image datasets on the Hub are."""

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any

import pyarrow

from wdsprep.errors import UsageError
from wdsprep.records import Sample, Skip, Unit
from wdsprep.sources import fields, members, urls
from wdsprep.sources.spec import Context, Listing
from wdsprep.sources.tables import Table, open_parquet, parquet_rows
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
        return list(map(str, names)) if len(set(names)) == len(names) else []
    return []


def _spans(parquet: Any, size: int) -> Iterator[tuple[int, int]]:
    """Whole row groups, so that no page is read twice."""
    start = stop = 0
    for group in range(parquet.num_row_groups):
        stop += parquet.metadata.row_group(group).num_rows
        if stop - start >= size or (stop > start and group + 1 == parquet.num_row_groups):
            yield start, stop
            start = stop


def add_units(file: File, context: Context, listing: Listing) -> None:
    spec = context.spec
    with file.open() as handle:
        parquet = open_parquet(handle)
    schema = parquet.schema_arrow
    table = Table(file.name, schema.names)
    embedded = Table(file.name, [field.name for field in schema if _holds_files(field.type)])
    image = embedded.column(spec.image, _IMAGE_NAMES, "--set source.image=COLUMN" if spec.image else None)
    if not image and len(structs := [x for x in embedded.columns if not _is_bytes(schema.field(x).type)]) == 1:
        image = structs[0]
    if not image and not spec.kind and (spec.url or table.column(None, fields.URL_NAMES) or not embedded.columns):
        return urls.add_units(file, context, listing)
    if not image and len(embedded.columns) != 1:
        raise UsageError(f"{file.name} has {', '.join(table.columns)}; name its images with --set source.image=COLUMN")
    label = table.column(spec.label, ["label", "cls"], "--set source.label=COLUMN" if spec.label else None)
    if label and not pyarrow.types.is_integer(schema.field(label).type):
        if spec.label:
            raise UsageError(f"{file.name}: the labels in {label} must be whole numbers")
        listing.warn(f"the column {label} holds no whole numbers, so it is kept only as metadata")
        label = None
    access = {
        "file": file.as_json(),
        "image": image or embedded.columns[0],
        "others": [name for name in table.columns if name not in embedded.columns],
        "caption": table.column(spec.caption, fields.CAPTION_NAMES) or spec.caption,
        "url": table.column(spec.url, fields.URL_NAMES),
        "label": label,
    }
    listing.classes = _class_names(schema, label)
    listing.numbered = bool(listing.classes)
    listing.captions |= access["caption"] in table.columns
    listing.labels |= label is not None
    for span in _spans(parquet, spec.unit_size or _UNIT_ROWS):
        listing.units.append(Unit("parquet", file.name, file.identity, span, span[1] - span[0], access=access))


def _checked(key: str, data: bytes, context: Context) -> bytes:
    members.check_size(key, len(data), context)
    return data


def read(unit: Unit, context: Context) -> Iterator[Sample | Skip]:
    access, (start, stop) = unit.access or {}, unit.span or (0, 0)
    with File(**access["file"]).open() as handle:
        parquet = open_parquet(handle)
        classes = _class_names(parquet.schema_arrow, access["label"])
        for number, row in enumerate(
            parquet_rows(parquet, start, stop, [access["image"], *access["others"]], 32), start
        ):
            cell = row.pop(access["image"])
            data, path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
            key = fields.first_text(row, None, ("__key__", "key", "id")) or path
            numbered, key = not key, key or str(number)
            if data is None:
                yield Skip(key, "no_image", "the row holds no image bytes")
                continue
            label = row.get(access["label"])
            if label is not None and (label < 0 or classes):
                label = classes[label] if 0 <= label < len(classes) else None
            yield Sample(
                key,
                functools.partial(_checked, key, data, context),
                fields.first_text(row, access["caption"], ()),
                label,
                fields.first_text(row, access["url"], ()) or "",
                fields.as_json(row),
                row,
                (number + 1 - start) / (stop - start),
                numbered=numbered,
            )
