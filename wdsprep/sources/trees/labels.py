"""The dataset.json in which StyleGAN's and EDM's tools list the labels of a folder or zip."""

from typing import Any, BinaryIO

from wdsprep.errors import UsageError
from wdsprep.sources import fields
from wdsprep.sources.base import Context
from wdsprep.sources.names import spelling
from wdsprep.storage.streams.compression import read_whole
from wdsprep.text import Decoder, parse_json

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
