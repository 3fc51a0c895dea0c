"""Tables of any format as rows of dicts. URL lists, joins, metadata and lists of keys are all read through this."""

import contextlib
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from wdsprep.dataset.fields import field_in, plain_name
from wdsprep.errors import SourceError, UsageError, describe
from wdsprep.limits import Limits, exceeds
from wdsprep.sources.names import is_media
from wdsprep.sources.references import is_a_field, template_fields
from wdsprep.sources.tables.delimited import read_delimited
from wdsprep.storage.streams.compression import Decompressed
from wdsprep.text import Decoder, glimpse, parse_json

Row = dict[str, Any]
_FENCE = re.compile(r"```\w*\s*")
_MAX_LINE_SHARE = 16  # of limits.member_bytes


@dataclass(slots=True)
class Table:
    name: str
    columns: list[str]
    _rows: Iterator[Row] | None = None
    parquet: Any = None

    def column(self, chosen: str | None, usual: Iterable[str] = (), flag: str | None = None) -> str | None:
        """The chosen column, or the first usual one, in any spelling. With `flag`, a missing one is an error."""
        spellings = {plain_name(column): column for column in reversed(self.columns)}
        for name in [chosen] if chosen else usual:
            if name in self.columns:
                return name
            if plain_name(name) in spellings:
                return spellings[plain_name(name)]
        if flag:
            raise UsageError(
                f"{self.name} has no column {chosen or next(iter(usual))}; "
                f"it has {', '.join(self.columns)[:500] or 'none'}. Name one with {flag}"
            )
        return None

    def holding(self, name: str) -> str | None:
        """The column of that name, or the one that this dotted path leads into."""
        return self.column(name) or self.column(name.partition(".")[0])

    def field(self, chosen: str | None, flag: str | None) -> str | None:
        """A reference, with a column's own spelling. With `flag`, one that needs a missing column is an error."""
        if not chosen:
            return None
        if not is_a_field(chosen):
            for name in set(template_fields(chosen)) - {"name", "folder"}:
                self.field(name, flag)
            return chosen
        name = field_in(chosen)
        return self.column(name) or (name if self.holding(name) else self.column(name, (), flag))

    def rows(self, only: Sequence[str] | None = None) -> Iterator[Row]:
        """`only` spares reading the other columns, where the format allows."""
        return self._rows or parquet_rows(self.parquet, 0, self.parquet.metadata.num_rows, only, 10_000)


def column_origins(caption: str | None, label: str | None) -> dict[str, str]:
    return {what: f"the column {name}" for what, name in (("captions", caption), ("labels", label)) if name}


@contextlib.contextmanager
def arrow_errors(kind: str = "parquet") -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, UnicodeError, OverflowError, OSError) as error:
        raise SourceError(f"the {kind} file cannot be read ({describe(error)})") from None


def open_parquet(handle: BinaryIO) -> Any:
    import pyarrow.parquet

    with arrow_errors():
        # With a buffer, a row group is read page by page and not whole.
        return pyarrow.parquet.ParquetFile(handle, buffer_size=4 * 2**20, pre_buffer=False)


def parquet_rows(parquet: Any, start: int, stop: int, only: Sequence[str] | None, step: int) -> Iterator[Row]:
    position = 0
    for group in range(parquet.num_row_groups):
        end = position + parquet.metadata.row_group(group).num_rows
        if end > start and position < stop:
            with arrow_errors():
                for batch in parquet.iter_batches(step, [group], only, use_threads=False):
                    first, last = max(start - position, 0), min(stop - position, len(batch))
                    if first < last:
                        yield from batch.slice(first, last - first).to_pylist()
                    position += len(batch)
                    if position >= stop:
                        return
        position = end


def _lines(plain: BinaryIO, head: bytes, name: str, limits: Limits, decoder: Decoder) -> Iterator[str]:
    longest = limits.member_bytes // _MAX_LINE_SHARE
    for line in decoder.lines(plain, head, name, longest + 1):
        if len(line) > longest:
            raise UsageError(exceeds(f"{name}: {_MAX_LINE_SHARE} times a line's length", limits, "member_bytes"))
        yield line.lstrip("\ufeff")  # files that were joined keep their marks


def _objects(text: str, where: str, limits: Limits, is_array: bool) -> list[Row]:
    try:
        parsed = parse_json(text, limits.json_depth)
    except ValueError as error:
        raise UsageError(f"{where} is not valid JSON: {error}") from None
    rows = parsed if is_array else [parsed]
    if not all(isinstance(row, dict) for row in rows):
        raise UsageError(f"{where}: each row must be a JSON object")
    return rows


def _json_lines(lines: Iterator[str], name: str, limits: Limits) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield from _objects(line, f"{name}, line {number}", limits, is_array=False)


def _whole(lines: Iterable[str], name: str, limits: Limits) -> str:
    text = io.StringIO()
    for line in lines:
        text.write(line)
        if text.tell() > limits.member_bytes:
            raise UsageError(exceeds(name, limits, "member_bytes"))
    return text.getvalue()


def _entry_as_row(key_column: str, key: str, value: Any) -> Row:
    if isinstance(value, dict):
        return value | {key_column: key}
    return {key_column: key, "caption": value}


def _json_document(lines: Iterator[str], name: str, keys: Collection[str], limits: Limits) -> Iterator[Row]:
    """A .json file that begins with an object: JSON lines after all, rows, or a mapping from names to captions."""
    first = list(itertools.islice(filter(str.strip, lines), 2))
    if len(first) == 2 and first[0].rstrip().endswith("}") and first[1].lstrip().startswith("{"):
        yield from _json_lines(itertools.chain(first, lines), name, limits)
        return
    (document,) = _objects(_whole(itertools.chain(first, lines), name, limits), name, limits, is_array=False)
    is_a_row = not set(map(plain_name, keys)).isdisjoint(map(plain_name, document))
    lists = [x for x in document.values() if isinstance(x, list) and x and isinstance(x[0], dict)]
    if (
        len(lists) == 1 and not is_a_row and not any(is_media(name, videos=True) for name in document)
    ):  # as in {"version": 1, "data": [...]}
        yield from (row for row in lists[0] if isinstance(row, dict))
    elif is_a_row or not keys:
        yield document
    else:
        yield from (_entry_as_row(next(iter(keys)), key, value) for key, value in document.items())


def _json_rows(lines: Iterator[str], start: str, name: str, keys: Collection[str], limits: Limits) -> Iterator[Row]:
    if start.startswith("["):
        return iter(_objects(_whole(lines, name, limits), name, limits, is_array=True))
    if start.startswith("{") and name.lower().endswith(".json"):
        return _json_document(lines, name, keys, limits)
    return _json_lines(lines, name, limits)


def read_table(
    handle: BinaryIO,
    name: str,
    keys: Collection[str],
    limits: Limits,
    decoder: Decoder | None = None,
    may_be_a_list: bool = False,
) -> Table:
    """`keys` are column names by which a header can be told from a title.

    With `may_be_a_list`, text that does not show itself to be a table has one value in each line, in the column ENTRY.
    """
    if handle.peek(4)[:4] == b"PAR1":  # type: ignore[attr-defined]
        parquet = open_parquet(handle)
        return Table(name, parquet.schema_arrow.names, parquet=parquet)
    plain = io.BufferedReader(Decompressed(handle, limits))
    head = plain.peek(1024)[:1024]
    if not (head or may_be_a_list):
        raise UsageError(f"{name} is empty")
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{name} is a workbook or an archive; save it as CSV")
    lines, start = _lines(plain, head, name, limits, decoder or Decoder()), glimpse(head).lstrip()
    if fence := _FENCE.match(start):  # it was copied from a chat or a README
        lines, start = ("\n" if _FENCE.fullmatch(line) else line for line in lines), start[fence.end() :]
    if re.search(r"\.jsonl?(\.\w+)?$", name.lower()) or re.match(r"(\[\s*)?\{", start):
        rows = _json_rows(lines, start, name, keys, limits)
        first = list(itertools.islice(rows, 1000))
        return Table(name, list({key: None for row in first for key in row}), itertools.chain(first, rows))
    return Table(name, *read_delimited(lines, name, keys, limits.member_bytes // _MAX_LINE_SHARE, may_be_a_list))
