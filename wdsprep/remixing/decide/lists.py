"""Reads the lists of `--keep` and `--drop`."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from wdsprep.errors import SourceError, UsageError
from wdsprep.limits import Limits
from wdsprep.sources.conventions import URL_NAMES
from wdsprep.sources.names import spelling, without_image_suffix
from wdsprep.sources.selection.join import JoinSpec, find_tables
from wdsprep.sources.tables.delimited import ENTRY
from wdsprep.sources.tables.table import Table, read_table
from wdsprep.storage.addresses import is_url, without_credentials
from wdsprep.storage.files import File
from wdsprep.text import storable

_LIMITS = Limits()

# A row's entry is in the first of these groups in which it has a value. A key may name several samples, so it is last.
_ENTRY_COLUMNS = (
    ("sha256", "md5", "hash", *URL_NAMES),
    ("key", "__key__"),
    ("source_key", "file_name", "filename", "file_path", "image_path", "path"),
)
_HEADERS = [name for group in _ENTRY_COLUMNS for name in group]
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
    return list(dict.fromkeys([name, spelling(name), without_image_suffix(spelling(name), videos=True)]))


def is_hash(name: str) -> bool:
    return bool(_HASH.fullmatch(name))


def files_of(location: str) -> list[File]:
    return find_tables(JoinSpec(table=location), _LIMITS)


def _entries_of_lines(table: Table) -> Iterator[Entry]:
    for row in table.rows():
        text = as_text(row[ENTRY])
        with_file_name = _CHECKSUM_LINE.fullmatch(text)
        yield (with_file_name[1] if with_file_name else text,)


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


def _entries_of_table(table: Table) -> Iterator[Entry]:
    groups = _entry_columns(table)
    for number, row in enumerate(table.rows([column for group in groups for column in group]), 1):
        candidates = (tuple(filter(None, (as_text(row.get(column)) for column in group))) for group in groups)
        yield next(filter(None, candidates), (f"(row {number} is blank)",))


def read_entries(files: Sequence[File]) -> Iterator[Entry]:
    for file in files:
        try:
            with file.open() as handle:
                table = read_table(handle, file.name, _HEADERS, _LIMITS, may_be_a_list=True)
                yield from _entries_of_lines(table) if table.columns == [ENTRY] else _entries_of_table(table)
            file.check_unchanged()
        except SourceError as error:
            raise UsageError(f"{file.name}: {error}") from None
