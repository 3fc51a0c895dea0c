"""Reads the lists of `--keep` and `--drop`."""

import contextlib
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from wdsprep.errors import SourceError, UsageError
from wdsprep.limits import Limits
from wdsprep.sources.fields import URL_NAMES, plain_name
from wdsprep.sources.names import spelling, without_image_suffix
from wdsprep.sources.selection.join import JoinSpec, find_tables
from wdsprep.sources.tables.delimited import read_delimited
from wdsprep.sources.tables.table import Table, read_table
from wdsprep.storage.addresses import is_url, without_credentials
from wdsprep.storage.files import File
from wdsprep.storage.streams.compression import Decompressed
from wdsprep.text import Decoder, storable

_LIMITS = Limits()
_LINES_TO_LOOK_AT = 50
_LONGEST_LINE = 2**24

# A row's entry is in the first of these groups in which it has a value. A key may name several samples, so it is last.
_ENTRY_COLUMNS = (
    ("sha256", "md5", "hash", *URL_NAMES),
    ("key", "__key__"),
    ("source_key", "file_name", "filename", "file_path", "image_path", "path"),
)
_HEADERS = [name for group in _ENTRY_COLUMNS for name in group]
_PLAIN_HEADERS = set(map(plain_name, _HEADERS))
_HASH = re.compile(r"[0-9a-fA-F]{64}|[0-9a-fA-F]{32}")
_CHECKSUM_LINE = re.compile(rf"({_HASH.pattern}) [ *].+")  # as sha256sum and md5sum print it

Entry = tuple[str, ...]  # the names of one sample


def as_text(value: Any) -> str:
    """A cell or a field as a name, or "" if it is missing. pandas turns ids into floats once one is missing."""
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bytes):
        value = value.hex()
    return without_credentials(storable(str(value)).strip())


def spellings(name: str) -> list[str]:
    """What a sample that this names may be called. A source key is a file's name without its suffix."""
    if _HASH.fullmatch(name):
        return [name, name.lower()]
    if is_url(name):
        return [name]
    return list(dict.fromkeys([name, spelling(name), without_image_suffix(spelling(name))]))


def is_hash(name: str) -> bool:
    return bool(_HASH.fullmatch(name))


def files_of(location: str) -> list[File]:
    return find_tables(JoinSpec(table=location), _LIMITS)


@contextlib.contextmanager
def _opened(file: File) -> Iterator[BinaryIO]:
    try:
        with file.open() as handle:
            yield handle
        file.check_unchanged()
    except SourceError as error:
        raise UsageError(f"{file.name}: {error}") from None


def _lines(handle: BinaryIO, name: str) -> Iterator[str]:
    plain = io.BufferedReader(Decompressed(handle, _LIMITS))
    try:
        for line in Decoder().lines(plain, plain.peek(1024)[:1024], _LONGEST_LINE):
            yield line.lstrip("\ufeff")
    except UnicodeError as error:
        raise UsageError(f"{name} is damaged text ({error}); save it again as UTF-8") from None


def _is_a_table(file: File) -> bool:
    """Otherwise it has one entry in each line. The table reader would take its first ones for a title or a header."""
    if file.head().startswith((b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return True
    with _opened(file) as handle:
        head = [line.strip(" \r\n") for line in itertools.islice(_lines(handle, file.name), _LINES_TO_LOOK_AT)]
    if re.match(r"(\[\s*)?\{", "".join(head)) or re.search(r"\.jsonl?(\.\w+)?$", file.name):
        return True
    rows = [re.split(r"[\t,;|]", line) for line in head if line]
    has_a_header = any(len(row) > 1 and plain_name(cell.strip(' "')) in _PLAIN_HEADERS for row in rows for cell in row)
    is_named_as_one = bool(re.search(r"\.[ct]sv(\.\w+)?$", file.name.lower()))
    return has_a_header or (is_named_as_one and bool(rows) and all(len(row) > 1 for row in rows))


def _entries_of_lines(handle: BinaryIO, name: str) -> Iterator[Entry]:
    header = "one entry a line"
    _, rows = read_delimited(itertools.chain([header], _lines(handle, name)), name, [header], _LONGEST_LINE)
    for number, row in enumerate(rows):
        text = as_text(row[header])
        with_file_name = _CHECKSUM_LINE.fullmatch(text)
        if with_file_name:
            yield (with_file_name[1],)
        elif number or plain_name(text) not in _PLAIN_HEADERS:
            yield (text,)


def _entry_columns(table: Table) -> list[list[str]]:
    groups = [list(filter(None, map(table.column, group))) for group in _ENTRY_COLUMNS]
    if any(groups):
        return groups
    if table.columns and (len(table.columns) > 1 or not table.parquet):
        raise UsageError(
            f"{table.name} has no column key, source_key, url or sha256; it has {', '.join(table.columns)[:500]}. "
            "Give the column that names the samples one of those headers"
        )
    return [table.columns]


def _entries_of_table(handle: BinaryIO, name: str) -> Iterator[Entry]:
    table = read_table(handle, name, _HEADERS, _LIMITS)
    groups = _entry_columns(table)
    for number, row in enumerate(table.rows([column for group in groups for column in group]), 1):
        candidates = (tuple(filter(None, (as_text(row.get(column)) for column in group))) for group in groups)
        yield next(filter(None, candidates), (f"(row {number} is blank)",))


def read_entries(files: Sequence[File]) -> Iterator[Entry]:
    for file in files:
        read = _entries_of_table if _is_a_table(file) else _entries_of_lines
        with _opened(file) as handle:
            yield from read(handle, file.name)
