"""The labels of a folder or a zip: those of its table, and the dataset.json of StyleGAN's and EDM's tools."""

from collections.abc import Collection
from typing import Any, BinaryIO

from wdsprep.errors import UsageError
from wdsprep.sources import fields
from wdsprep.sources.arranging.pairing import TableRow
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.names import spelling
from wdsprep.storage.streams.compression import read_whole
from wdsprep.text import GAPS, Decoder, parse_json, storable

LABELS = "dataset.json"


def _is_another_tools(document: Any) -> bool:
    if not (isinstance(document, dict) and "labels" in document):
        return True
    labels = document["labels"]
    return bool(labels) and not (isinstance(labels, list) and isinstance(labels[0], list))


def read_labels(handle: BinaryIO, source: str, context: Context) -> dict[str, int] | None:
    """By path. None if it is another tool's file of that name."""
    where = f"{source}/{LABELS}"
    text = Decoder(context.spec.encoding).decode(read_whole(handle, where, context.limits), where)
    try:
        document = parse_json(text, context.limits.json_depth)
        if _is_another_tools(document):
            return None
        numbers = {spelling(path): fields.whole_number(label) for path, label in document["labels"] or []}
    except (ValueError, TypeError, AttributeError) as error:
        if '"labels"' not in text:
            return None
        raise UsageError(f'{where} must hold {{"labels": [[path, number], ...]}} or null ({error!r})') from None
    labels = {}
    for path, number in numbers.items():
        if number is None:
            raise UsageError(f"{where}: the label of {path} is not a whole number")
        labels[path] = number
    return labels


def _label_text(value: Any) -> str | None:
    if value is None or str(value).strip().lower() in GAPS:
        return None
    return storable(str(value).strip())


def settle_labels(rows: Collection[TableRow], source: str, listing: Listing) -> None:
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
