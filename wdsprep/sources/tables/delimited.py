"""CSV and TSV as people and spreadsheets save them. What is ambiguous is an error, never a guess.

`csv.Sniffer` and its kin guess from the shape of the rows, and take the commas in URLs and captions for delimiters.
"""

import csv
import itertools
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from wdsprep.dataset.fields import plain_name
from wdsprep.dataset.spreadsheets import without_marks
from wdsprep.errors import UsageError
from wdsprep.sources.names import is_image
from wdsprep.storage.addresses import is_http

ENTRY = "one entry a line"  # the only column of a plain list
_DELIMITERS = "\t,;|"
_LINES_TO_LOOK_AT = 50
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')


@dataclass(frozen=True, slots=True)
class _Layout:
    delimiter: str | None  # None for one value per line
    columns: list[str]
    start: int  # the first line of data
    header: str = ""


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _width(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _as_list(lines: Sequence[str], keys: Collection[str], plain_text: bool) -> _Layout | None:
    """One entry in each line, unless a header of several columns, or a CSV's name and commas, show a table."""
    rows = {n: re.split(f"[{_DELIMITERS}]", line.strip(" \r\n")) for n, line in enumerate(lines) if line.strip(" \r\n")}
    naming_a_key = [n for n, row in rows.items() if any(plain_name(cell.strip(' "')) in keys for cell in row)]
    has_a_header = any(len(rows[number]) > 1 for number in naming_a_key)
    if has_a_header or (not plain_text and rows and all(len(row) > 1 for row in rows.values())):
        return None
    first = next((number for number in rows if not lines[number].lstrip().startswith(("#", "sep="))), 0)
    return _Layout(None, [ENTRY], first + 1 if first in naming_a_key else 0)


def _by_header(lines: Sequence[str], keys: Collection[str]) -> _Layout | None:
    """The first line that names a key column among others; failing that, alone."""
    alone = None
    for number, line in enumerate(itertools.takewhile(lambda line: "://" not in line, lines)):
        splits = [(delimiter, _cells(line, delimiter)) for delimiter in _DELIMITERS]
        splits = [split for split in splits if any(plain_name(cell) in keys for cell in split[1])]
        if splits:
            delimiter, cells = max(splits, key=lambda split: (_width(split[1]), len(split[1])))
            layout = _Layout(delimiter if len(cells) > 1 else None, cells, number + 1, line)
            if _width(cells) > 1:
                return layout
            alone = alone or layout
    return alone


def _by_urls(lines: Sequence[str], plain_text: bool) -> _Layout | None:
    """With no known name to go by, the first line that holds a URL is the first row."""
    number = next((n for n, line in enumerate(lines) if re.search("(?i)https?://", line)), None)
    if number is None:
        return None
    line, above = lines[number], [other for other in lines[:number] if other.strip(_DELIMITERS + " \r\n")]
    rows = [other for other in lines[number:] if other.strip()]
    for delimiter in _DELIMITERS:
        if delimiter == "\t":  # a TSV's quotes may be bare
            cells = line.rstrip("\r\n").split("\t")
        else:
            cells = _cells(line, delimiter)
        urls = [is_http(cell.strip('" ')) for cell in cells]
        if len(cells) < 2 or not any(urls):
            continue
        if above and len(header := _cells(above[-1], delimiter)) == len(cells):
            return _Layout(delimiter, header, number, above[-1])
        # URLs hold commas too. Only a space, or an image's suffix before the comma, shows that a caption follows.
        captioned = any(" " in row.strip() for row in rows) or all(is_image(row.split(delimiter)[0]) for row in rows)
        if delimiter == "\t" or not urls[0] or (not plain_text and captioned):
            names = [f"column{place}" for place in range(1, len(cells) + 1)]
            if _width(cells) == 2:
                names = ["caption" if cell else name for cell, name in zip(cells, names, strict=True)]
            names[urls.index(True)] = "url"
            return _Layout(delimiter, names, number)
    if is_http(line.strip().strip('"')):
        return _Layout(None, ["url"], number)
    return None


def _fallback(lines: Sequence[str]) -> _Layout:
    """Only good for telling the user which columns there are."""
    options = [_Layout(d, _cells(line, d), n + 1, line) for n, line in enumerate(lines[:5]) for d in _DELIMITERS]
    return max(options, key=lambda layout: _width(layout.columns), default=_Layout(None, [], 0))


def _tab_rows(lines: Iterator[str], width: int, all_quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Many TSVs never quote and hold bare quotation marks; spreadsheets quote as in a CSV."""

    def unquoted(cell: str) -> str:
        match = _QUOTED.fullmatch(cell)
        if match and (all_quoted or re.search('[",;]', match[1])):
            return match[1].replace('""', '"')
        return cell

    def is_row(line: str) -> bool:
        return line.count("\t") == width - 1 and any(map(is_http, line.split("\t")))

    waiting, number = deque[str](), 0
    while (line := waiting.popleft() if waiting else next(lines, None)) is not None:
        number, cells = number + 1, line.rstrip("\r\n").split("\t")
        if any(cell.startswith('"') and cell.count('"') % 2 for cell in cells):
            waiting.extend(itertools.islice(lines, max(0, _LINES_TO_LOOK_AT - len(waiting))))
            if len(cells) != width or (waiting and waiting[0].count("\t") != width - 1):
                reader = csv.reader([line, *waiting], delimiter="\t", strict=True)
                try:
                    joined, swallowed = next(reader), itertools.islice(waiting, reader.line_num - 1)
                    if len(joined) == width and not ("://" in line and any(map(is_row, swallowed))):
                        yield number, joined
                        number += len([waiting.popleft() for _ in range(reader.line_num - 1)])
                        continue
                except csv.Error:
                    pass
        yield number, [unquoted(cell) for cell in cells]


def _rows(lines: Iterator[str], layout: _Layout, name: str) -> Iterator[tuple[int, list[str]]]:
    if layout.delimiter is None:
        for number, line in enumerate(lines, 1):
            line = line.strip()
            if match := _QUOTED.fullmatch(line):
                line = match[1].replace('""', '"')
            elif line.startswith("#"):
                line = ""
            yield number, [line]
    elif layout.delimiter == "\t":
        yield from _tab_rows(lines, len(layout.columns), '"' in layout.header)
    else:
        spaced = f"{layout.delimiter} " in layout.header
        reader = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=spaced, strict=True)
        try:
            yield from ((reader.line_num, cells) for cells in reader)
        except csv.Error as error:
            raise UsageError(
                f"{name}, line {layout.start + reader.line_num}: {error}. "
                'Put a value that holds a quotation mark in quotes, and double the mark ("")'
            ) from None


def read_delimited(
    lines: Iterator[str], name: str, keys: Collection[str], max_cell: int, may_be_a_list: bool
) -> tuple[list[str], Iterator[dict[str, str | None]]]:
    """The columns and the rows. `keys` are names of which the header is expected to have one."""
    csv.field_size_limit(max(csv.field_size_limit(), max_cell))
    head = list(itertools.islice(lines, _LINES_TO_LOOK_AT))
    plain_text = not re.search(r"\.[ct]sv(\.\w+)?$", name.lower())
    keys = set(map(plain_name, keys))
    layout = _as_list(head, keys, plain_text) if may_be_a_list else None
    layout = layout or _by_header(head, keys) or _by_urls(head, plain_text) or _fallback(head)
    columns = layout.columns
    named = [column for column in columns if column]
    if twice := next((column for column in named if named.count(column) > 1), None):
        raise UsageError(f"{name} has two columns named {twice}; rename one")

    def rows() -> Iterator[dict[str, str | None]]:
        for number, cells in _rows(itertools.chain(head[layout.start :], lines), layout, name):
            if not "".join(cells).strip() or (layout.header and [cell.strip() for cell in cells] == columns):
                continue
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise UsageError(
                    f"{name}, line {layout.start + number}: {len(cells)} values for the columns "
                    f"{', '.join(named)}; put a value that holds {layout.delimiter!r} in quotes"
                )
            yield without_marks({column: cell for column, cell in itertools.zip_longest(columns, cells) if column})

    return named, rows()
