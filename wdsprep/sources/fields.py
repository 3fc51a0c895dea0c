"""Captions, URLs and labels among a sample's metadata."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from wdsprep.dataset.fields import lookup as lookup
from wdsprep.dataset.fields import plain_name as plain_name
from wdsprep.dataset.fields import spelled_as_in as spelled_as_in
from wdsprep.errors import Rejected
from wdsprep.text import plain_digits

CAPTION_NAMES = ("caption", "text", "txt", "captions", "prompt")
FILE_NAMES = (
    "file_name",
    "filename",
    "image_file_name",
    "file",
    "path",
    "image",
    "image_file",
    "image_path",
    "image_name",
    "file_path",
    "filepath",
    "img",
)
GAPS = ("", "na", "n/a", "#n/a", "nan", "null")  # as spreadsheets write a missing value
URL_NAMES = ("url", "image_url", "img_url", "link")


def first_text(fields: Mapping[str, Any], chosen: str | None, usual: Iterable[str]) -> str | None:
    """The chosen field as text or, with no choice, the first of the usual ones that is there."""
    if chosen:
        values = [lookup(fields, chosen)]
    else:
        values = [fields.get(spelling) for name in usual for spelling in (name, name.upper(), name.title())]
    for value in values:
        if isinstance(value, list):
            value = next(iter(value), None)
        if isinstance(value, str) or (isinstance(value, int | float) and value == value):
            return str(value)
    return None


def as_texts(value: Any) -> list[str]:
    """The texts of a cell that may hold a list, which a CSV writes as JSON."""
    if isinstance(value, str) and value.startswith('["'):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    items = value if isinstance(value, list) else [value]
    texts = (first_text({"": item}, None, [""]) for item in items)
    return [text for text in texts if text and text.strip()]


def whole_number(value: Any) -> int | None:
    """Also `3.0`, which pandas writes once a column has a gap, and numpy's `3.0e+00`."""
    text = plain_digits(str(value))
    if not re.fullmatch(r"[-+]?[0-9]{1,18}(\.[0-9]*)?([eE][-+][0-9]{1,2})?", text):
        return None
    number = Decimal(text)
    if number != int(number) or abs(number) >= 10**18:
        return None
    return int(number)


def as_label(value: Any) -> int | None:
    if value is None or value != value or not str(value).strip():
        return None
    if (number := whole_number(value)) is None:
        raise Rejected("bad_label", f"{str(value).strip()[:40]!r} is not a whole number")
    return number


def as_json(fields: Mapping[str, Any]) -> str:
    """A table row as JSON text. Dates and decimals become strings, bytes hexadecimal, and NaN null."""
    text = json.dumps(fields, ensure_ascii=False, default=lambda x: x.hex() if isinstance(x, bytes) else str(x))
    if "NaN" in text or "Infinity" in text:
        return json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
    return text
