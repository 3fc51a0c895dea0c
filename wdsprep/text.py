"""Text and JSON as people's editors save them, and names that are safe to store."""

import functools
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

_STRINGS_AND_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)


def is_unicode(data: bytes) -> bool:
    """Whether it is valid UTF-8, UTF-16 or UTF-32. The encoding of any other text can only be guessed."""
    try:
        data.decode(json.detect_encoding(data))
    except UnicodeError:
        return False
    return True


def _decode_as(data: bytes, encoding: str) -> str:
    """A set of files in an old encoding often has some in UTF-8 too, which their bytes nearly always show."""
    text = data.decode(encoding, "replace")
    # A few Chinese or Japanese characters can pass for UTF-8 by chance, but only for its letters of two bytes.
    passes_by_chance = len(text) < len(data) and max(data) < 0xE0 and "\ufffd" not in text
    if is_unicode(data) and not passes_by_chance:
        return decode_text(data)
    return data.decode(encoding)


def decode_text(data: bytes, encoding: str | None = None) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, or else `encoding`, or else Windows-1252.

    The order is fixed. A statistical detector would take some short UTF-8 captions for another encoding. Only with an
    `encoding` can this raise UnicodeError.
    """
    if not data:
        return ""
    if encoding:
        return _decode_as(data, encoding)
    from bs4.dammit import UnicodeDammit  # a finished job's rerun decodes nothing, and this takes a while to import

    return UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "cp1252", "latin-1"]).unicode_markup or ""


@dataclass
class Decoder:
    """Decodes many texts, and counts those whose encoding it had to guess."""

    encoding: str | None = None
    guesses: int = 0
    example: str = ""

    def decode(self, data: bytes) -> str:
        text = decode_text(data, self.encoding)
        if not (self.encoding or is_unicode(data)):
            self.guesses += 1
            self.example = self.example or text.strip()[:80]
        return text

    def lines(self, stream: BinaryIO, head: bytes, longest: int) -> Iterator[str]:
        """Of a stream that starts with `head`, one by one, since a table may be larger than memory."""
        form = json.detect_encoding(head)
        text = io.TextIOWrapper(stream, form, "surrogateescape", newline="")
        for line in iter(functools.partial(text.readline, longest), ""):
            is_settled = line.isascii() or (self.encoding and form != "utf-8")
            yield line if is_settled else self.decode(line.encode("utf-8", "surrogateescape"))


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
