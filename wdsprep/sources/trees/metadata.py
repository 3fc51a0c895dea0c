"""The files that describe a tree's images: metadata tables, and a dataset.json of labels."""

import posixpath
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, BinaryIO

from wdsprep.errors import UsageError
from wdsprep.sources import fields
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.tables.table import read_table
from wdsprep.storage.compression import read_whole
from wdsprep.text import decode_text, parse_json, storable

TABLES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
LABELS = "dataset.json"
_FILE_COLUMNS = ("file_name", "filename", "image_file_name", "file", "path", "image")
_GAPS = ("", "na", "n/a", "#n/a", "nan", "null")


@dataclass(slots=True)
class Row:
    """What a metadata table says of one image."""

    meta: str | None = None
    caption: str | None = None
    label: Any = None


def spelling(path: str) -> str:
    """A path in one spelling. Tables written on Windows use backslashes, and macOS takes accents apart."""
    return unicodedata.normalize("NFC", posixpath.normpath(path.strip().replace("\\", "/")))


def add_rows(
    rows: dict[str, Row], handle: BinaryIO, source: str, name: str, context: Context, listing: Listing
) -> None:
    """Adds the rows of the table `name`, by the paths of their images."""
    spec, repeated = context.spec, []
    table = read_table(handle, f"{source}/{name}", _FILE_COLUMNS, context.limits)
    file_column = table.column(None, _FILE_COLUMNS, "the header file_name") or ""
    caption_column = table.column(spec.caption, fields.CAPTION_NAMES) or spec.caption
    label_column = table.column(spec.label, ["label"]) or spec.label or "label"
    listing.captions |= caption_column in table.columns
    for cells in table.rows():
        path = spelling(posixpath.join(posixpath.dirname(name), str(cells.get(file_column) or "")))
        caption = fields.first_text(cells, caption_column, fields.CAPTION_NAMES)
        listing.captions |= caption is not None
        row = Row(fields.as_json(cells), caption, fields.lookup(cells, label_column))
        if rows.setdefault(path, row).meta != row.meta:
            repeated.append(path)
    if repeated:
        listing.warn(f"{source}: its metadata table has several rows for {repeated[0]}; the first counts")


def _label_text(value: Any) -> str | None:
    if value is None or str(value).strip().lower() in _GAPS:
        return None
    return storable(str(value).strip())


def settle_labels(rows: Collection[Row], source: str, listing: Listing) -> None:
    """Makes the labels all numbers, or all names of classes. `none` is a gap among numbers, and a class among names."""
    for row in rows:
        row.label = _label_text(row.label)
    values = {row.label for row in rows} - {None}
    present = {text for text in values if text.lower() != "none"}
    names = sorted(text for text in present if fields.whole_number(text) is None)
    if not names:
        for row in rows:
            row.label = fields.whole_number(row.label)
    elif len(present) > 2 * len(names):  # ranking them all as names would renumber the rest
        raise UsageError(f"{source}: its metadata table has the label {names[0]} among numbers; make it one")
    else:
        listing.classes += values


def read_labels(handle: BinaryIO, source: str, context: Context) -> dict[str, int]:
    """The labels of a dataset.json, by path."""
    where = f"{source}/{LABELS}"
    text = decode_text(read_whole(handle, where, context.limits))
    try:
        pairs = parse_json(text, context.limits.json_depth)["labels"] or []
        numbers = {spelling(path): fields.whole_number(label) for path, label in pairs}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UsageError(f'{where} must hold {{"labels": [[path, number], ...]}} or null ({error!r})') from None
    labels = {}
    for path, number in numbers.items():
        if number is None:
            raise UsageError(f"{where}: the label of {path} is not a whole number")
        labels[path] = number
    return labels
