"""Captions, URLs and labels among a sample's metadata."""

import json
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from wdsprep.errors import Rejected

CAPTION_NAMES = ("caption", "text", "txt", "captions", "prompt")
URL_NAMES = ("url", "image_url", "img_url", "link")


def lookup(fields: Mapping[str, Any], name: str) -> Any:
    """The field of that name, or else the one at that dotted path; None if there is neither."""
    if name in fields:
        return fields[name]
    head, dot, rest = name.partition(".")
    inner = fields.get(head)
    if head not in fields and head in ("json", "meta"):  # people write the member's name before a field of it
        inner = fields
    if dot and isinstance(inner, Mapping):
        return lookup(inner, rest)
    return None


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


def whole_number(value: Any) -> int | None:
    """Also `3.0`, which pandas writes once a column has a gap, and numpy's `3.0e+00`."""
    if not re.fullmatch(r"\s*[-+]?[0-9]{1,18}(\.[0-9]*)?([eE][-+][0-9]{1,2})?\s*", str(value)):
        return None
    number = Decimal(str(value))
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
