"""Tables of any format as rows of dicts: URL lists, joins and a folder's metadata all read through this."""

import contextlib
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from wdsprep.errors import SourceError, UsageError, describe
from wdsprep.limits import Limits, exceeds
from wdsprep.sources.delimited import plain_name, read_delimited
from wdsprep.storage.compression import Decompressed
from wdsprep.text import parse_json, sniff_encoding

Row = dict[str, Any]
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
            if found := (name if name in self.columns else spellings.get(plain_name(name))):
                return found
        if flag:
            raise UsageError(
                f"{self.name} has no column {chosen or next(iter(usual))}; "
                f"it has {', '.join(self.columns)[:500] or 'none'}. Name one with {flag}"
            )
        return None

    def field(self, chosen: str | None, flag: str) -> str | None:
        """The chosen column, or a dotted path into one."""
        if chosen and not self.column(chosen) and chosen.partition(".")[0] in self.columns:
            return chosen
        return self.column(chosen, (), flag) if chosen else None

    def rows(self, only: Sequence[str] | None = None) -> Iterator[Row]:
        """`only` spares reading the other columns, where the format allows."""
        return self._rows or parquet_rows(self.parquet, 0, self.parquet.metadata.num_rows, only, 10_000)


@contextlib.contextmanager
def arrow_errors() -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, UnicodeError, OverflowError, OSError) as error:
        raise SourceError(f"the parquet file cannot be read ({describe(error)})") from None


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
                    yield from batch.slice(first, last - first).to_pylist() if first < last else ()
                    if (position := position + len(batch)) >= stop:
                        return
        position = end


def _lines(text: io.TextIOBase, name: str, limits: Limits) -> Iterator[str]:
    longest = limits.member_bytes // _MAX_LINE_SHARE
    while line := text.readline(longest + 1):
        if len(line) > longest:
            raise UsageError(exceeds(f"{name}: {_MAX_LINE_SHARE} times a line's length", limits, "member_bytes"))
        yield line.lstrip("\ufeff")  # files that were joined keep their marks


def _json_rows(lines: Iterator[str], name: str, limits: Limits, whole: bool) -> Iterator[Row]:
    if whole:
        text = io.StringIO()
        for line in lines:
            if text.write(line) and text.tell() > limits.member_bytes:
                raise UsageError(exceeds(name, limits, "member_bytes"))
        lines = iter([text.getvalue()])
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                parsed = parse_json(line, limits.json_depth)
            except ValueError as error:
                raise UsageError(f"{name}{'' if whole else f', line {number}'} is not valid JSON: {error}") from None
            for row in parsed if whole else [parsed]:
                if not isinstance(row, dict):
                    raise UsageError(f"{name}, line {number}: each row must be a JSON object")
                yield row


def read_table(handle: BinaryIO, name: str, keys: Collection[str], limits: Limits) -> Table:
    """`keys` are column names by which a header can be told from a title."""
    if handle.peek(4)[:4] == b"PAR1":  # type: ignore[attr-defined]
        parquet = open_parquet(handle)
        return Table(name, parquet.schema_arrow.names, parquet=parquet)
    plain = io.BufferedReader(Decompressed(handle, limits))
    head = plain.peek(1024)[:1024]
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{name} is a workbook or an archive; save it as CSV")
    encoding, errors = sniff_encoding(head)
    lines = _lines(io.TextIOWrapper(plain, encoding, errors, newline=""), name, limits)
    start = head.decode(encoding, "ignore").lstrip()
    if (
        re.search(r"\.jsonl?(\.\w+)?$", name)
        or start.startswith("{")
        or (start.startswith("[") and start[1:].lstrip().startswith("{"))
    ):
        rows = _json_rows(lines, name, limits, start.startswith("["))
        first = list(itertools.islice(rows, 1000))
        return Table(name, list({key: None for row in first for key in row}), itertools.chain(first, rows))
    return Table(name, *read_delimited(lines, name, keys, limits.member_bytes // _MAX_LINE_SHARE))
