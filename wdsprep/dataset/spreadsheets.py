"""Keeps text from being taken for a formula, a number or a date when a CSV is opened in a spreadsheet.

Such a cell gets an apostrophe before it, which is the spreadsheets' own mark of text. Some keep it when they save the
file and some do not, so it is taken off only where it was needed.
"""

import re

from wdsprep.dataset.fields import spelled_as_in

MARK = "'"
_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?)"
)
_KEPT_NUMBER = re.compile(r"0|-?(0(?=\.)|[1-9][0-9]{0,5})(\.[0-9]{0,8}[1-9])?|[1-9][0-9]{0,10}")  # saved as it was read
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")
_VALUE = re.compile(
    rf"\s*(true|false|#\S+|(?=\D*\d)([\d\s.,:/%$€£¥()+-]|(?<=\d)[et](?=[-+\d])|[ap]m\b|{_MONTH})+)\s*", re.IGNORECASE
)
_LONGEST_VALUE = 64
_KEY = re.compile(r"'?([0-9a-f]{24}|[0-9]{6,}_[0-9]{8,})")


def is_a_formula(text: str) -> bool:
    """To a spreadsheet, which would run it."""
    return bool(_FORMULA.match(text))


def _would_be_misread(text: str) -> bool:
    is_value = len(text) <= _LONGEST_VALUE and _VALUE.fullmatch(text)
    return bool(is_value or is_a_formula(text) or text.startswith(MARK)) and not _KEPT_NUMBER.fullmatch(text)


def marked(text: str) -> str:
    return MARK + text if _would_be_misread(text) else text


def _unmarked(cell: str | None) -> str | None:
    return cell[1:] if cell and cell.startswith(MARK) and _would_be_misread(cell[1:]) else cell


def without_marks(row: dict[str, str | None]) -> dict[str, str | None]:
    """Only a row of wdsprep's own table loses them. It is known by its KEY, or by its `source_key`."""
    if not any(text.startswith(MARK) for text in row.values() if text):
        return row
    key = row.get(spelled_as_in(row, "key")) or ""
    is_ours = spelled_as_in(row, "source_key") in row or _KEY.fullmatch(key.strip())
    return {column: _unmarked(cell) for column, cell in row.items()} if is_ours else row
