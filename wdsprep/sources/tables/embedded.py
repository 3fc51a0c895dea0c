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

from wdsprep.dataset.fields import cell, field_in, plain_name
from wdsprep.errors import Rejected, UsageError
from wdsprep.records import MAIN, Sample, SampleFile, Skip, picture_name, refusing
from wdsprep.sources import fields, references
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.choosing import choose
from wdsprep.sources.confined import LocalFiles
from wdsprep.sources.conventions import CAPTION_NAMES, INSTRUCTION_NAMES, URL_NAMES, VIDEO_NAMES
from wdsprep.sources.names import has_video_suffix, is_media
from wdsprep.sources.roles import Companions, as_controls, as_flags, main_column
from wdsprep.sources.span_doubts import refuse_unknown_fields
from wdsprep.sources.streamed import in_memory
from wdsprep.sources.tables.table import Row, Table, column_origins
from wdsprep.sources.unread_videos import VideosFound, moves, only_videos
from wdsprep.storage.addresses import is_url
from wdsprep.storage.files import File

FirstCells = Callable[[str, int], Iterable[Any]]  # reads a column of so many rows

_LISTS_TO_MEASURE = 64
_ROWS_TO_FIND_A_VIDEO = 2
_IMAGE_NAMES = ("image", "img", "jpg", "jpeg", "png", "webp", "image_bytes")
_OTHER_NAMES = (*_IMAGE_NAMES, "images", "image_base64", "base64", "image_path", "file_name", "path")
_KEY_NAMES = ("__key__", "key", "id")
_LONGEST_PATH = 1024
_FIRST_BYTES = (b"\xff\xd8", b"\x89PNG", b"RIFF", b"GIF8", b"II*\0", b"MM\0*")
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
    images: dict[str, str]  # by their names in a sample. `COLUMN.1` is the second of a list, and `COLUMN.-1` the last.
    others: list[str]
    label: str | None
    has_videos: bool = False

    @property
    def columns(self) -> list[str]:
        return [*dict.fromkeys(_split_place(place)[0] for place in self.images.values()), *self.others]


def _split_place(place: str) -> tuple[str, int | None]:
    column, _, number = place.rpartition(".")
    if column and number.removeprefix("-").isdecimal():
        return column, int(number)
    return place, None


def _find(table: Table, place: str, flag: str | None = None) -> str | None:
    column, number = _split_place(field_in(place))
    found = table.column(column, (), flag)
    return found if not found or number is None else f"{found}.{number}"


def _seems_an_image(value: Any, context: Context) -> bool:
    """For text: a file's path, or a file in base64."""
    return (
        isinstance(value, str) and not is_url(value) and (context.is_media(value) or len(value) > _LONGEST_PATH // 16)
    )


def _is_a_video(value: Any) -> bool:
    """Of a cell. An animated picture is none here, since it is as small as any other."""
    if isinstance(value, dict):
        return _is_a_video(value.get("path") if value.get("bytes") is None else value["bytes"])
    if isinstance(value, str):
        return has_video_suffix(value) and not is_url(value)
    return (
        isinstance(value, bytes)
        and not value.startswith((b"GIF8", b"\xff\xd8", b"\x89PNG"))
        and (value[8:12] != b"WEBP" and moves(value))
    )


def _is_there(value: Any, file: File, context: Context) -> bool:
    """Whether a cell holds a file, or names one that can be read."""
    path = value.get("bytes") or value.get("path") if isinstance(value, dict) else value
    files = LocalFiles([os.path.dirname(file.location)], context)
    return not isinstance(path, str) or (file.is_local and files.find(path) is not None)


def _video_columns(file: File, table: Table, schema: Any, cells_of: FirstCells, context: Context) -> list[str]:
    """By their first rows. A table of pictures may well say which video each was taken from."""
    may_hold_one = (x.name for x in schema if _holds_files(x.type) or str(x.type) in ("string", "large_string"))
    first = {name: next(filter(None, cells_of(name, _ROWS_TO_FIND_A_VIDEO)), None) for name in may_hold_one}
    videos = [name for name, value in first.items() if _is_a_video(value)]
    if videos and (table.column(None, URL_NAMES) or {*_picture_columns(table, schema, cells_of, context)} - {*videos}):
        return [name for name in videos if _is_there(first[name], file, context)]
    return videos


def _picture_columns(table: Table, schema: Any, cells_of: FirstCells, context: Context) -> list[str]:
    """Plain bytes and text count only if the first row's look like a picture, or if the name says so."""

    def holds_pictures(field: Any) -> bool:
        if _is_a_list_of_files(field.type) or (_holds_files(field.type) and not _is_bytes(field.type)):
            return True
        if _is_bytes(field.type):
            return bool(Table("", [field.name]).column(None, _IMAGE_NAMES)) or _is_a_picture(
                _first(cells_of, field.name)
            )
        return False

    embedded = [field.name for field in schema if holds_pictures(field)]
    if embedded:
        return embedded
    if table.column(None, URL_NAMES):
        return []
    texts = {x.name: _first(cells_of, x.name) for x in schema if "string" in str(x.type) and "<" not in str(x.type)}
    usual = table.column(None, _OTHER_NAMES)
    paths = [x for x, text in texts.items() if isinstance(text, str) and context.is_media(text) and not is_url(text)]
    return [usual] if usual and _seems_an_image(texts.get(usual), context) and len(paths) < 2 else paths


def _first(cells_of: FirstCells, column: str) -> Any:
    return next(iter(cells_of(column, 1)), None)


def _is_a_picture(data: Any) -> bool:
    return isinstance(data, bytes) and data.startswith(_FIRST_BYTES)


def _image_column(table: Table, schema: Any, cells_of: FirstCells, videos: list[str], context: Context) -> str | None:
    """None if the file seems to be a list of URLs."""
    spec, columns = context.spec, list(dict.fromkeys([*videos, *_picture_columns(table, schema, cells_of, context)]))
    chosen = _find(table, spec.image, "--set source.image=COLUMN") if spec.image else None
    are_plain_bytes = all(_is_bytes(schema.field(name).type) for name in columns)
    usual = Table(table.name, columns).column(None, (*_IMAGE_NAMES, *_OTHER_NAMES))
    usual = videos[0] if len(videos) == 1 else Table(table.name, videos).column(None, VIDEO_NAMES) or usual
    if not (chosen or spec.kind or usual) and are_plain_bytes and (spec.url or table.column(None, URL_NAMES)):
        return None
    if not columns:  # a file that is damaged, or of a rare format, is still a picture's
        columns = [field.name for field in schema if _is_bytes(field.type)]
    lists = {
        x: max((len(own or ()) for own in cells_of(x, _LISTS_TO_MEASURE)), default=0)
        for x in columns
        if _is_a_list_of_files(schema.field(x).type)
    }
    taken = {_find(table, file) for file in context.view_files}
    whole = [x for x in columns if not any(_split_place(y or "")[0] == x for y in (*taken, chosen)) or x in lists]
    if len(whole) > 1 or chosen:  # a stop names each place of a list
        places = [y for x in whole for y in ([f"{x}.{at}" for at in range(lists[x])] if x in lists else [x])]
        own = context.with_spec(image=chosen)
        chosen = chosen if chosen and not context.seeks_controls else main_column(table.name, places, usual, own)
    main = chosen or next(iter(whole), None)
    if not main and spec.kind:
        raise UsageError(f"{table.name} has {', '.join(table.columns)}; name its images with --set source.image=COLUMN")
    if main in lists:
        return _place_in_list(table.name, main, lists[main], {_split_place(x or "") for x in taken}, context)
    return main


def _place_in_list(table: str, column: str, length: int, taken: set[tuple[str, int | None]], context: Context) -> str:
    """An editing set lists its pictures in the order of the edit, so the last is the one to learn."""
    numbers = {number or 0 for name, number in taken if name == column}
    if numbers:
        return f"{column}.-1" if 0 in numbers else f"{column}.0"
    if length < 2 or context.spec.samples == "pictures" or not context.asks:
        return column
    raise Companions(
        f"each row of {table} has several pictures in {column}",
        f"{column}.-1",
        [f"{column}.{number}" for number in range(length - 1)],
        is_certain=True,
        otherwise=f"To take only the first, add --set source.image={column}.0",
    )


def _label_column(table: Table, schema: Any, chosen: str | None, listing: Listing) -> str | None:
    """None also for a path or a template, which each row fills in."""
    label = table.field(chosen, "--set source.label=COLUMN") or table.column(None, ["label", "cls"])
    if label not in table.columns:
        return None
    if pyarrow.types.is_integer(schema.field(label).type):
        return label
    if chosen:
        raise UsageError(f"{table.name}: the labels in {label} must be whole numbers")
    listing.warn(f"the column {label} holds no whole numbers, so it is kept only as metadata")
    return None


def _holds_only_videos(table: Table, image: str | None, cells_of: FirstCells) -> bool:
    """Only a column with a telling name is read for this."""
    if not image and table.column(None, URL_NAMES):
        return False
    column = Table(table.name, [image] if image else table.columns).column(None, VIDEO_NAMES)
    return bool(column and _is_a_video(_first(cells_of, column)))


def choose_columns(
    file: File, schema: Any, cells_of: FirstCells, context: Context, listing: Listing
) -> RowsAccess | None:
    """None if the file seems to be a list of URLs."""
    spec, table = context.spec, Table(file.name, schema.names)
    videos = (
        _video_columns(file, table, schema, cells_of, context) if context.video or context.expects_no_videos else []
    )
    if videos and not context.video and (not spec.image or _find(table, spec.image) in videos):
        raise VideosFound(f"the column {videos[0]} of {file.name}")
    image = _image_column(table, schema, cells_of, videos if context.video else [], context)
    if not context.video and _holds_only_videos(table, image, cells_of):
        raise only_videos(file.name)
    if not image:
        return None
    if not context.is_joined:
        refuse_unknown_fields(file.name, table.columns, context)
    found = {x: _find(table, x) for x in context.view_files if references.is_a_field(x)}
    for name in (
        x for x, place in found.items() if not (place or context.is_joined or "/" in x or context.is_media(x))
    ):
        table.column(field_in(name), (), "the view's `file`")
    images = {picture_name(x): place for x, place in found.items() if place} | {MAIN: image}
    used = {_split_place(place)[0] for place in images.values()}
    unused = [x.name for x in schema if (_holds_files(x.type) or _is_a_list_of_files(x.type)) and x.name not in used]
    if pictures := [name for name in unused if not _is_bytes(schema.field(name).type) or "mask" in name.lower()]:
        listing.warn(
            f"the images in the column {pictures[0]} are not used; "
            f"to store them, add --set views.NAME.file={pictures[0]}"
        )
    others = [name for name in table.columns if name not in (*used, *unused)]
    access = RowsAccess(file, images, others, _label_column(table, schema, spec.label, listing), bool(used & {*videos}))
    caption = (
        table.field(spec.caption, None) if spec.caption else table.column(None, (*CAPTION_NAMES, *INSTRUCTION_NAMES))
    )
    listing.classes = class_names(schema, access.label)
    listing.numbered = bool(listing.classes)
    listing.captions |= caption in table.columns
    listing.labels |= access.label is not None
    listing.origins |= column_origins(caption, access.label)
    return access


def _label(number: int | None, classes: list[str]) -> int | str | None:
    if number is None or number < 0:
        return None
    if not classes:
        return number
    return classes[number] if number < len(classes) else None


def _cell(row: Row, place: str, videos: bool) -> tuple[bytes | str | None, str | None]:
    """What a cell holds of an image: its bytes or some text for them, and its path."""
    column, number = _split_place(place)
    value = row[column]
    if isinstance(value, list):
        value = cell(row, f"{column}.{number or 0}")
    if isinstance(value, dict):
        data, path = value.get("bytes"), value.get("path")
        return path if data is None else data, path
    if isinstance(value, str) and len(value) < _LONGEST_PATH and is_media(value, videos):
        return value, value
    if isinstance(value, bytes | str):
        return value, None
    return None, None


def _file_at(path: str, files: LocalFiles | None) -> SampleFile:
    """A table from elsewhere must not name the files of this machine."""
    if not files or is_url(path):
        return refusing("not_embedded", f"the row holds only the path {path}; {_EMBED_THEM}")
    return files.find(path) or refusing(
        "not_embedded", f"the row holds only a path, and {path} is not there; {_EMBED_THEM}"
    )


def _read_image(key: str, value: bytes | str, path: str | None, files: LocalFiles | None, context: Context) -> bytes:
    if path and value == path:
        return _file_at(path, files).read()
    context.check_size(key, len(value))
    if isinstance(value, bytes):
        return value
    try:
        return base64.b64decode(value.rpartition("base64,")[2])
    except (binascii.Error, ValueError):
        raise Rejected("unreadable_image", f"its text is neither a path nor base64: {value[:40]!r}") from None


def _file(key: str, value: bytes | str, path: str | None, files: LocalFiles | None, context: Context) -> SampleFile:
    if context.video and isinstance(value, str) and _is_a_video(value):
        return _file_at(value, files)
    if context.video and isinstance(value, bytes) and (context.is_video(path or "") or _is_a_video(value)):
        return in_memory(path or key, value, context)
    if context.expects_no_videos and _is_a_video(value):
        raise VideosFound(path or f"the row {key}")
    return SampleFile(functools.partial(_read_image, key, value, path, files, context))


def _refuse_longer_lists(row: Row, access: RowsAccess, context: Context) -> None:
    """Views that take a list's pictures from its start are meant to take them all."""
    places = [_split_place(place) for place in dict.fromkeys(access.images.values())]
    for column in (
        name for name, number in places if not number and (name, number) != _split_place(access.images[MAIN])
    ):
        taken = sum(name == column for name, _ in places)
        if isinstance(row[column], list) and len(row[column]) > taken and context.spec.samples == "rows":
            at = 1 + max(at or 0 for name, at in places if name == column)
            flags = as_flags(as_controls([f"{column}.{at}"], len(context.view_files)))
            raise UsageError(
                f"a row of {access.file.name} has {len(row[column])} pictures in {column}, and only {taken} are used. "
                f"To store one more, add {flags}. To leave the rest out, add --set source.samples=pictures"
            )


def _places(row: Row, access: RowsAccess, context: Context) -> dict[str, str]:
    """In a short list, a view's place may be the main picture's. Then the row has no such view."""
    if context.asks and context.view_files:
        _refuse_longer_lists(row, access, context)
    column, number = _split_place(main := access.images[MAIN])
    if not isinstance(row[column], list):
        return access.images
    if number is None and context.spec.image is None:
        _place_in_list(access.file.name, column, len(row[column]), set(), context)
    own = f"{column}.{(number or 0) % max(1, len(row[column]))}"
    return {name: place for name, place in access.images.items() if place != own} | {MAIN: main}


def own_name(row: Row, access: RowsAccess) -> str | None:
    """A row that has none goes by its number. The row needs only the columns of `naming_columns`."""
    others = {name: row[name] for name in access.others if name in row}
    has_path = _split_place(access.images[MAIN])[0] in row
    key = next(filter(None, (fields.first_text(others[name]) for name in fields.among(others, _KEY_NAMES))), None)
    return key or (_cell(row, access.images[MAIN], access.has_videos)[1] if has_path else None)


def rows_at_a_time(access: RowsAccess) -> int:
    return 1 if access.has_videos else 32


def naming_columns(schema: Any, access: RowsAccess) -> list[str]:
    """Those that `own_name` looks at, without the images' bytes."""
    columns = [name for name in access.others if plain_name(name) in map(plain_name, _KEY_NAMES)]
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
    files = LocalFiles([os.path.dirname(access.file.location)] * access.file.is_local, context)
    own_labels = context.with_spec(label=None) if access.label else context
    own_files = files if access.file.is_local else None
    for number, row in enumerate(rows, start):
        cells = {name: _cell(row, place, context.takes_videos) for name, place in _places(row, access, context).items()}
        others = {name: row[name] for name in access.others}
        own_key = own_name(row, access)
        key = own_key or str(number)
        if cells[MAIN][0] is None:
            yield Skip(key, "no_image", "the row holds no image bytes")
            continue
        sample = Sample(
            key=key,
            images={
                name: _file(key, value, path, own_files, context)
                for name, (value, path) in cells.items()
                if value is not None
            },
            label=_label(others[access.label] if access.label else None, classes),
            meta=fields.as_json(others),
            fields=others,
            progress=min(1.0, (number + 1 - start) / (stop - start)),
            numbered=not own_key,
            find=files.find,
        )
        try:
            yield choose(sample, own_labels, others, finds_views=True)
        except Rejected as rejected:
            yield Skip.of(sample, rejected)
