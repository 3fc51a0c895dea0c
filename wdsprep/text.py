"""Text and JSON as people's editors save them, and names that are safe to store."""

import functools
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

_STRINGS_AND_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)


def _is_unicode(data: bytes) -> bool:
    """Whether it is valid UTF-8, UTF-16 or UTF-32. The encoding of any other text can only be guessed."""
    try:
        data.decode(json.detect_encoding(data))
    except UnicodeError:
        return False
    return True


def decode_text(data: bytes, encoding: str | None = None) -> str:
    """In the encoding that a byte-order mark states, or else in `encoding`, which alone can raise UnicodeError.

    With neither, the order is fixed: Unicode, and then Windows-1252. A statistical detector would take some short UTF-8
    captions for another encoding.
    """
    if not data:
        return ""
    from bs4 import dammit  # a finished job's rerun decodes nothing, and this takes a while to import

    if encoding:
        body, stated = dammit.EncodingDetector.strip_byte_order_mark(data)
        return body.decode(stated or encoding)
    encodings = [json.detect_encoding(data), "cp1252", "latin-1"]
    return dammit.UnicodeDammit(data, user_encodings=encodings).unicode_markup or ""


@dataclass
class Decoder:
    """Decodes many texts, and counts those that it may have read in the wrong encoding."""

    encoding: str | None = None
    doubts: int = 0
    example: str = ""

    def decode(self, data: bytes) -> str:
        text = decode_text(data, self.encoding)
        if self._is_doubtful(data, text):
            self.doubts += 1
            self.example = self.example or text.strip()[:80]
        return text

    def _is_doubtful(self, data: bytes, text: str) -> bool:
        if self.encoding:
            return _is_unicode(data) and decode_text(data) != text
        return not _is_unicode(data)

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
