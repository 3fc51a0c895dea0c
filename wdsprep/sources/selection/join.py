"""An exact join against a table of any size and order, through an SQLite index that all workers share."""

import contextlib
import dataclasses
import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, field_serializer, model_validator

from wdsprep.errors import Rejected, SourceError, UsageError
from wdsprep.format import layout
from wdsprep.limits import Limits
from wdsprep.records import Sample, Spec
from wdsprep.sources import fields
from wdsprep.sources.base import Tree
from wdsprep.sources.finding.expand import Expander
from wdsprep.sources.tables.table import read_table
from wdsprep.storage import Folder
from wdsprep.storage.addresses import fingerprint, is_url, public_name
from wdsprep.storage.files import File
from wdsprep.text import storable

INDEXES = f"{layout.STATE}/join"
_TABLE_SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl")


def _columns(value: Any) -> Any:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",")]
    return value or ()


def _absolute(table: str) -> str:
    if is_url(table):
        return table
    return os.path.abspath(os.path.expanduser(table))


class JoinSpec(Spec):
    table: Annotated[str, AfterValidator(_absolute)]
    on: str = "url"
    column: str | None = None
    caption: Annotated[tuple[str, ...], BeforeValidator(_columns)] = ()

    @model_validator(mode="before")
    @classmethod
    def _yaml_on(cls, data: Any) -> Any:
        """YAML reads a bare `on` as true."""
        if isinstance(data, dict):
            return {"on" if key is True else key: value for key, value in data.items()}
        return data

    @field_serializer("table")
    def _without_credentials(self, table: str) -> str:
        return public_name(table)


def _tables_in(tree: Tree) -> list[File]:
    """All of the first format that the folder has."""
    for suffix in _TABLE_SUFFIXES:
        names = sorted(name for name in tree.files if name.lower().removesuffix(".gz").endswith(suffix))
        if names:
            return list(map(tree.file, names))
    raise UsageError(f"{tree.name} holds no table to join: no {', '.join(_TABLE_SUFFIXES)}")


def find_tables(spec: JoinSpec, limits: Limits) -> list[File]:
    files = []
    for place in Expander(limits).expand([spec.table]):
        if isinstance(place, Tree):
            files += _tables_in(place)
        else:
            files.append(place)
    return files


def identify(files: Sequence[File]) -> str:
    """Text that changes when any of the tables does."""
    if len(files) == 1:
        return files[0].version.text
    return f"{len(files)} files, digest {fingerprint(str([file.version.text for file in files]))}"


def _text(value: Any) -> str | None:
    """A key as text. pandas turns a column of ids into floats once one is missing."""
    if value is None or value != value:
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return storable(str(value))


def _entries(spec: JoinSpec, files: Sequence[File], limits: Limits) -> Iterator[tuple[str, str | None]]:
    """Each row's key, and its first caption that is not blank."""
    usual = [spec.on, spec.on.rpartition(".")[2]]
    if spec.on == "url":
        usual += fields.URL_NAMES
    for file in files:
        try:
            with file.open() as handle:
                table = read_table(handle, file.name, [spec.column] if spec.column else usual, limits)
                key = table.column(spec.column, usual, "--set join.column=NAME") or ""
                captions = [table.column(name, (), "--join-caption") or "" for name in spec.caption]
                for row in table.rows(list({key, *captions})):
                    if value := _text(row.get(key)):
                        texts = (fields.first_text(row, name, ()) for name in captions)
                        yield value.strip(), next((storable(x) for x in texts if x and x.strip()), None)
            file.check_unchanged()
        except SourceError as error:
            raise SourceError(f"{file.name}: {error}") from None


def index_name(spec: JoinSpec, identity: str) -> str:
    return f"{INDEXES}/{fingerprint(spec.model_dump_json() + identity)}.sqlite"


def build_index(spec: JoinSpec, files: Sequence[File], limits: Limits, folder: Folder) -> None:
    """Unless it is there already. SQLite sorts on disk, so memory does not grow with the table."""
    if folder.exists(name := index_name(spec, identify(files))):
        return
    temporary = folder.temporary()
    try:
        with contextlib.closing(sqlite3.connect(f"{temporary.path.as_uri()}?nolock=1", uri=True)) as database:
            database.executescript(
                "PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA cache_size=-131072;"
                "CREATE TABLE rows (key TEXT, caption TEXT)"
            )
            database.executemany("INSERT INTO rows VALUES (?, ?)", _entries(spec, files, limits))
            database.execute("CREATE INDEX by_key ON rows (key)")
            database.commit()
        temporary.sync()
        folder.publish(temporary, name)
    except sqlite3.Error as error:
        raise OSError(f"cannot build the join's index ({error}); it needs room in {folder.spool} and TMPDIR") from None
    finally:
        temporary.discard()


@dataclasses.dataclass(frozen=True)
class Join:
    spec: JoinSpec
    index: Path

    def _database(self) -> sqlite3.Connection:
        """One connection per process and thread."""
        if getattr(_open, "key", None) != (key := (os.getpid(), id(self), self.index)):
            _open.key, _open.database = key, sqlite3.connect(f"{self.index.as_uri()}?immutable=1", uri=True)
        return _open.database

    def _values(self, sample: Sample) -> list[str]:
        """What the sample may be called in the table."""
        own = None
        if self.spec.on == "url":
            own = sample.url
        elif self.spec.on == "key" and not sample.numbered:
            own = sample.key
        value = _text(own or fields.lookup(sample.fields, self.spec.on))
        if not value:
            names = list(sample.fields)
            if not sample.numbered:
                names.insert(0, "key")
            raise Rejected("not_in_join", f"it has no {self.spec.on}, only {', '.join(names[:20])}")
        if self.spec.on == "key":
            return [value, *sample.earlier_keys]
        return [value]

    def _row(self, values: Sequence[str]) -> tuple[str | None]:
        """Of rows with the same key, the first counts."""
        query = "SELECT caption FROM rows WHERE key = ? ORDER BY rowid LIMIT 1"
        for value in values:
            if row := self._database().execute(query, (value.strip(),)).fetchone():
                return row
        raise Rejected("not_in_join", values[0])

    def apply(self, sample: Sample) -> Sample:
        """The sample with the table's caption. Raises Rejected if the table has no row for it."""
        (caption,) = self._row(self._values(sample))
        if not self.spec.caption:
            return sample
        if caption is None:
            raise Rejected("no_caption", f"its row has nothing in {', '.join(self.spec.caption)}")
        return dataclasses.replace(sample, captions=[caption])


_open = threading.local()
