"""Rows that hold their images, as those of parquet and Arrow files do: which column is what, and a row's sample."""

import base64
import binascii
import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow

from wdsprep.errors import Rejected, UsageError
from wdsprep.records import MAIN, Sample, Skip, as_captions, picture_name
from wdsprep.sources import fields, members
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.names import is_image
from wdsprep.sources.remarks import MORE_IMAGES
from wdsprep.sources.tables.table import Row, Table, column_origins
from wdsprep.storage.addresses import is_url
from wdsprep.storage.files import File

_IMAGE_NAMES = ("image", "img", "jpg", "jpeg", "png", "webp", "image_bytes")
_OTHER_NAMES = (*_IMAGE_NAMES, "images", "image_base64", "base64", "image_path", "file_name", "path")
_KEY_NAMES = ("__key__", "key", "id")
_LONGEST_PATH = 1024
_EMBED_THEM = "to embed the images, save the dataset with `save_to_disk` or `push_to_hub`"


def _is_bytes(kind: Any) -> bool:
    return pyarrow.types.is_binary(kind) or pyarrow.types.is_large_binary(kind) or pyarrow.types.is_binary_view(kind)


def _holds_files(kind: Any) -> bool:
    """Plain bytes, or the `datasets` library's struct of bytes and path."""
    return _is_bytes(kind) or (pyarrow.types.is_struct(kind) and kind.get_field_index("bytes") >= 0)


def _is_a_list_of_files(kind: Any) -> bool:
    return hasattr(kind, "value_field") and _holds_files(kind.value_type)


def class_names(schema: Any, column: str | None) -> list[str]:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
        if len(set(names)) == len(names):
            return list(map(str, names))
    return []


@dataclass(frozen=True, slots=True)
class RowsAccess:
    """The file, and the names of its columns."""

    file: File
    images: dict[str, str]  # by their names in a sample. `COLUMN.1` is the second of a list.
    others: list[str]
    caption: str | None
    url: str | None
    label: str | None

    @property
    def columns(self) -> list[str]:
        return [*dict.fromkeys(_split_place(place)[0] for place in self.images.values()), *self.others]


def _split_place(place: str) -> tuple[str, int | None]:
    column, _, number = place.rpartition(".")
    if column and number.isdecimal():
        return column, int(number)
    return place, None


def _find(table: Table, place: str, flag: str | None = None) -> str | None:
    column, number = _split_place(place)
    found = table.column(column, (), flag)
    return found if not found or number is None else f"{found}.{number}"


def _seems_an_image(value: Any) -> bool:
    """For text: a file's path, or a file in base64."""
    return isinstance(value, str) and not is_url(value) and (is_image(value) or len(value) > _LONGEST_PATH // 16)


def _image_column(table: Table, schema: Any, first_row: Callable[[str], Row], context: Context) -> str | None:
    """None if the file seems to be a list of URLs."""
    spec, embedded = context.spec, Table(table.name, [field.name for field in schema if _holds_files(field.type)])
    if spec.image:
        return _find(table, spec.image, "--set source.image=COLUMN")
    embedded.columns = [x for x in embedded.columns if x not in {_find(table, file) for file in context.view_files}]
    structs = [name for name in embedded.columns if not _is_bytes(schema.field(name).type)]
    if usual := embedded.column(None, _IMAGE_NAMES):
        return usual
    if len(structs) == 1:  # the only one of the `datasets` library's type
        return structs[0]
    if (spec.url or table.column(None, fields.URL_NAMES)) and not spec.kind:
        return None
    candidates = embedded.columns or [field.name for field in schema if _is_a_list_of_files(field.type)]
    if not candidates and (text := table.column(None, _OTHER_NAMES)) and _seems_an_image(first_row(text).get(text)):
        return text
    if len(candidates) == 1:
        return candidates[0]
    if candidates or spec.kind:
        raise UsageError(f"{table.name} has {', '.join(table.columns)}; name its images with --set source.image=COLUMN")
    return None


def _label_column(table: Table, schema: Any, chosen: str | None, listing: Listing) -> str | None:
    label = table.column(chosen, ["label", "cls"], chosen and "--set source.label=COLUMN")
    if not label or pyarrow.types.is_integer(schema.field(label).type):
        return label
    if chosen:
        raise UsageError(f"{table.name}: the labels in {label} must be whole numbers")
    listing.warn(f"the column {label} holds no whole numbers, so it is kept only as metadata")
    return None


def choose_columns(
    file: File, schema: Any, first_row: Callable[[str], Row], context: Context, listing: Listing
) -> RowsAccess | None:
    """`first_row` reads one column of the first row. None if the file seems to be a list of URLs."""
    spec, table = context.spec, Table(file.name, schema.names)
    image = _image_column(table, schema, first_row, context)
    if not image:
        return None
    images = {picture_name(x): _find(table, x, "the view's `file`") or "" for x in context.view_files} | {MAIN: image}
    used = {_split_place(place)[0] for place in images.values()}
    unused = [field.name for field in schema if _holds_files(field.type) and field.name not in used]
    if pictures := [name for name in unused if not _is_bytes(schema.field(name).type) or "mask" in name.lower()]:
        listing.warn(
            f"the images in the column {pictures[0]} are not used; "
            f"to store them, add --set views.NAME.file={pictures[0]}"
        )
    access = RowsAccess(
        file=file,
        images=images,
        others=[name for name in table.columns if name not in (*used, *unused)],
        caption=table.column(spec.caption, fields.CAPTION_NAMES) or spec.caption,
        url=table.column(spec.url, fields.URL_NAMES),
        label=_label_column(table, schema, spec.label, listing),
    )
    listing.classes = class_names(schema, access.label)
    listing.numbered = bool(listing.classes)
    listing.captions |= access.caption in table.columns
    listing.labels |= access.label is not None
    listing.origins |= column_origins(access.caption, access.label)
    return access


def _label(number: int | None, classes: list[str]) -> int | str | None:
    if number is None or number < 0:
        return None
    if not classes:
        return number
    return classes[number] if number < len(classes) else None


def _cell(row: Row, place: str) -> tuple[bytes | str | None, str | None]:
    """What a cell holds of an image: its bytes or some text for them, and its path."""
    column, number = _split_place(place)
    value = row[column]
    if isinstance(value, list):
        value = next(iter(value[number or 0 :]), None)
    if isinstance(value, dict):
        data, path = value.get("bytes"), value.get("path")
        return path if data is None else data, path
    if isinstance(value, str) and len(value) < _LONGEST_PATH and is_image(value):
        return value, value
    if isinstance(value, bytes | str):
        return value, None
    return None, None


def _read_path(path: str, table: File, context: Context) -> bytes:
    """A table from elsewhere must not name the files of this machine."""
    if not table.is_local or is_url(path):
        raise Rejected("not_embedded", f"the row holds only the path {path}; {_EMBED_THEM}")
    place = os.path.join(os.path.dirname(table.location), path)
    if not os.path.isfile(place):
        raise Rejected("not_embedded", f"the row holds only a path, and {place} is not there; {_EMBED_THEM}")
    members.check_size(path, os.path.getsize(place), context)
    with open(place, "rb") as file:
        return file.read()


def _read_image(key: str, value: bytes | str, path: str | None, table: File, context: Context) -> bytes:
    if path and value == path:
        return _read_path(path, table, context)
    members.check_size(key, len(value), context)
    if isinstance(value, bytes):
        return value
    try:
        return base64.b64decode(value.rpartition("base64,")[2])
    except (binascii.Error, ValueError):
        raise Rejected("unreadable_image", f"its text is neither a path nor base64: {value[:40]!r}") from None


def _remarks(key: str, row: Row, access: RowsAccess) -> dict[str, str]:
    main = row[_split_place(access.images[MAIN])[0]]
    has_unused_images = isinstance(main, list) and len(main) > len(access.images) and access.images[MAIN] in row
    return {MORE_IMAGES: key} if has_unused_images else {}


def own_name(row: Row, access: RowsAccess) -> str | None:
    """A row that has none goes by its number. The row needs only the columns of `naming_columns`."""
    others = {name: row[name] for name in access.others if name in row}
    has_path = _split_place(access.images[MAIN])[0] in row
    return fields.first_text(others, None, _KEY_NAMES) or (_cell(row, access.images[MAIN])[1] if has_path else None)


def naming_columns(schema: Any, access: RowsAccess) -> list[str]:
    """Those that `own_name` looks at, without the images' bytes."""
    columns = [name for name in access.others if fields.plain_name(name) in map(fields.plain_name, _KEY_NAMES)]
    image = schema.field(_split_place(access.images[MAIN])[0])
    is_list = hasattr(image.type, "value_field")
    kind = image.type.value_type if is_list else image.type
    if pyarrow.types.is_struct(kind) and kind.get_field_index("path") >= 0:
        return [*columns, f"{image.name}.list.{image.type.value_field.name}.path" if is_list else f"{image.name}.path"]
    if pyarrow.types.is_string(kind) or pyarrow.types.is_large_string(kind):
        return [*columns, image.name]
    return columns


def to_samples(
    rows: Iterable[Row], span: tuple[int, int], access: RowsAccess, classes: list[str], context: Context
) -> Iterator[Sample | Skip]:
    """`span` gives the number of the first row, and about that of the last."""
    start, stop = span
    for number, row in enumerate(rows, start):
        cells = {name: _cell(row, place) for name, place in access.images.items()}
        others = {name: row[name] for name in access.others}
        own_key = own_name(row, access)
        key = own_key or str(number)
        if cells[MAIN][0] is None:
            yield Skip(key, "no_image", "the row holds no image bytes")
            continue
        yield Sample(
            key=key,
            images={
                name: functools.partial(_read_image, key, value, path, access.file, context)
                for name, (value, path) in cells.items()
                if value is not None
            },
            captions=as_captions(fields.first_text(others, access.caption, ())),
            label=_label(others[access.label] if access.label else None, classes),
            url=fields.first_text(others, access.url, ()) or "",
            meta=fields.as_json(others),
            fields=others,
            progress=min(1.0, (number + 1 - start) / (stop - start)),
            numbered=not own_key,
            remarks=_remarks(key, row, access),
        )
