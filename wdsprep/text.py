"""Text and JSON as people's editors save them, and names that are safe to store."""

import functools
import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

_STRINGS_AND_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, or else Windows-1252.

    The order is fixed. A statistical detector would take some short UTF-8 captions for another encoding.
    """
    from bs4.dammit import UnicodeDammit  # a finished job's rerun decodes nothing, and this takes a while to import

    return UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "cp1252", "latin-1"]).unicode_markup or ""


def decode_lines(stream: BinaryIO, head: bytes, longest: int) -> Iterator[str]:
    """The same for a stream that starts with `head`, line by line, since a table may be larger than memory."""
    text = io.TextIOWrapper(stream, json.detect_encoding(head), "surrogateescape", newline="")
    for line in iter(functools.partial(text.readline, longest), ""):
        yield line if line.isascii() else decode_text(line.encode("utf-8", "surrogateescape"))


def storable(text: str) -> str:
    """`text` as valid UTF-8: the raw bytes of a file name become \\xNN, other lone surrogates \\uNNNN."""
    if text.isascii():
        return text
    try:
        return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeEncodeError:
        return text.encode("utf-8", "backslashreplace").decode()


def printable(text: str) -> str:
    """`text` with no character that a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def parse_json(text: str, max_depth: int) -> Any:
    """Like `json.loads`, but deep nesting is a ValueError and not a crash."""
    if text.count("[") + text.count("{") > max_depth:
        depth = 0
        for token in _STRINGS_AND_BRACKETS.finditer(text):
            first = text[token.start()]
            depth += (first in "[{") - (first in "]}")
            if depth > max_depth:
                raise ValueError(
                    f"nesting exceeds limits.json_depth ({max_depth}); raise it with --set limits.json_depth=N"
                )
    return json.loads(text)


def human_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 1000 or unit == "TB":
            break
        count /= 1000
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def human_time(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{second:02d}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def first_few(names: Sequence[str], most: int = 5) -> str:
    """As in "a, b, c, d, e and 7 more"."""
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return ", ".join(names) or "nothing"
