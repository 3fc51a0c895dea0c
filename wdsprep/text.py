"""Text and JSON as people's editors save them, and names that are safe to store."""

import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from wdsprep.errors import UsageError

GAPS = ("", "na", "n/a", "#n/a", "nan", "null")  # as spreadsheets write a missing value

_STRINGS_AND_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_WIDE_DIGITS = str.maketrans("\uff0b\uff0c\uff0d\uff0e\u2212", "+,-.-") | {0xFF10 + n: str(n) for n in range(10)}
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([\s'\u2019,.])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_MAY_BE_DECIMAL = re.compile(r"[-+]?\d+[.,]\d+")  # as 1,234 may, but not 1,234.5 or 1 234
_BLOCK = 2**16  # characters of a table that the detector sees together
_FEWEST_BYTES = 3  # beyond ASCII. One accent says nothing about a language: the detector reads "crêpe" as "crępe"
_FIX = "Save all the text as UTF-8, or tell `encode` its encoding with --set source.encoding=NAME"


def _read(data: bytes, encoding: str) -> str | None:
    try:
        return data.decode(encoding)
    except UnicodeError:
        return None


def _show(data: bytes, *encodings: str) -> str:
    """As in "'crêpe' in cp1252 or 'crępe' in cp1250"."""
    start = max(0, next((at for at, byte in enumerate(data) if byte > 127), 0) - 15)
    return " or ".join(f"{data[start:].decode(name, 'replace')[:40].strip()!r} in {name}" for name in encodings)


@dataclass
class Decoder:
    """Decodes the texts of one source. They may be in Unicode, and in one legacy encoding besides.

    Unicode never goes to the detector, which takes some plain captions for binary files.
    """

    encoding: str | None = None  # the legacy one, if the user has named it
    found: str | None = None  # otherwise the detected one
    found_in: str = ""  # the text that showed it

    def decode(self, data: bytes, name: str) -> str:
        """Raises UsageError, with `name`, if the text does not decode or its encoding is ambiguous."""
        text = _read(data, json.detect_encoding(data))
        if text is None and not self.encoding:
            self._detect(data, name)
        return self._choose(data, text, name)

    def _detect(self, data: bytes, name: str) -> None:
        import chardet

        era = chardet.EncodingEra.MODERN_WEB
        guess = chardet.detect(data, encoding_era=era, prefer_superset=True, compat_names=False)["encoding"]
        if not guess or (text := _read(data, guess)) is None:
            raise UsageError(f"{name} is not UTF-8, and its encoding cannot be told. {_FIX}")
        if self.found:
            if _read(data, self.found) != text:
                raise UsageError(
                    f"the text seems to be in several encodings: {self.found_in} in {self.found}, "
                    f"but {name} reads {_show(data, guess)}. {_FIX}"
                )
        elif sum(byte > 127 for byte in data) < _FEWEST_BYTES and _read(data, "cp1252") != text:
            raise UsageError(f"{name} is not UTF-8, and could be {_show(data, 'cp1252', guess)}. {_FIX}")
        else:
            self.found, self.found_in = guess, name

    def _choose(self, data: bytes, as_unicode: str | None, name: str) -> str:
        """If both readings are valid, the shorter is right: misread Unicode has several letters for each real one."""
        legacy = self.encoding or self.found
        as_legacy = _read(data, legacy) if legacy else None
        if as_unicode is not None and (as_legacy is None or len(as_unicode) < len(as_legacy)):
            return as_unicode
        if as_legacy is None:
            raise UsageError(f"{name} is neither UTF-8 nor {legacy}. Correct the file, or source.encoding")
        if self.found and as_unicode not in (None, as_legacy):
            raise UsageError(f"{name} could be {_show(data, 'utf-8', self.found)}. {_FIX}")
        return as_legacy

    def lines(self, stream: BinaryIO, head: bytes, name: str, longest: int) -> Iterator[str]:
        """Of a stream that starts with `head`, block by block, since a table may be larger than memory."""
        form = json.detect_encoding(head)
        text, done = io.TextIOWrapper(stream, form, "surrogateescape", newline=""), 0
        try:
            while block := text.read(_BLOCK) + text.readline(longest):
                lines = io.StringIO(block, newline="").readlines()
                if form.startswith("utf-8") and not block.isascii():
                    lines = self._decode_lines(lines, name, done + 1)
                yield from lines
                done += len(lines)
        except UnicodeError as error:
            raise UsageError(f"{name} is damaged text ({error}); save it again as UTF-8") from None

    def _decode_lines(self, lines: list[str], name: str, start: int) -> list[str]:
        """Any line may be UTF-8, since tables get joined from several files. The others are detected together."""
        raw = {number: line.encode("utf-8", "surrogateescape") for number, line in enumerate(lines, start)}
        legacy = {number: data for number, data in raw.items() if _read(data, "utf-8") is None}
        if legacy and not self.encoding:
            self._detect(b"".join(legacy.values()), f"{name}, line {min(legacy)}")
        if not (self.encoding or self.found):
            return lines
        return [self._choose(data, _read(data, "utf-8"), f"{name}, line {number}") for number, data in raw.items()]


def glimpse(head: bytes) -> str:
    """A file's first bytes, decoded just well enough to tell its format."""
    return head.decode(json.detect_encoding(head), "replace")


def unfenced(text: str) -> str:
    """Without the marks around a document that was copied from a chat or a README."""
    return re.sub(r"(?m)^```\w*[ \r]*$", "", text)


def plain_digits(text: str) -> str:
    """A number as East Asian keyboards and typesetters write it, in ASCII and with no mark of thousands."""
    text = text.strip().translate(_WIDE_DIGITS)
    grouped = _THOUSANDS.fullmatch(text)
    if grouped and not _MAY_BE_DECIMAL.fullmatch(text):
        return text.replace(grouped[1], "")
    return text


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


def parse_json(text: str, max_depth: int, loads: Callable[[str], Any] = json.loads) -> Any:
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
    return loads(text)


def human_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 1000 or unit == "TB":
            break
        count /= 1000
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def human_time(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{second:02d}"


def human_rate(samples_per_second: float) -> str:
    """A clip can take minutes."""
    if 0 < samples_per_second < 0.1:
        return f"{1 / samples_per_second:,.0f} s/sample"
    return f"{samples_per_second:,.1f} samples/s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def first_few(names: Sequence[str], most: int = 5) -> str:
    """As in "a, b, c, d, e and 7 more"."""
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return ", ".join(names) or "nothing"
