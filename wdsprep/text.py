"""Text and JSON as people's editors save them, and names that are safe to store."""

import codecs
import json
import re
from typing import Any

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_STRINGS_AND_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    bad = error.object[error.start : error.end]
    return "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in bad), error.end


codecs.register_error("wdsprep.cp1252", _as_windows)


def sniff_encoding(head: bytes) -> tuple[str, str]:
    """The codec and the error handler for text that starts with `head`."""
    name = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8")
    if name == "utf-8" and head.count(0) * 3 > len(head):  # UTF-16 with no mark
        name = "utf-16-le" if head[1::2].count(0) >= head[::2].count(0) else "utf-16-be"
    return name, "wdsprep.cp1252" if name.startswith("utf-8") else "replace"


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32. Bytes that are not UTF-8 are read as Windows-1252."""
    return data.decode(*sniff_encoding(data[:1024]))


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
