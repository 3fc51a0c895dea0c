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
from wdsprep.sources.spec import Tree
from wdsprep.storage import Folder
from wdsprep.storage.addresses import fingerprint, is_url, public_name
from wdsprep.storage.files import File
from wdsprep.text import storable

INDEXES = f"{layout.STATE}/join"
_TABLE_SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl")


def _columns(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value or ()


class JoinSpec(Spec):
    table: Annotated[str, AfterValidator(lambda x: x if is_url(x) else os.path.abspath(os.path.expanduser(x)))]
    on: str = "url"
    column: str | None = None
    caption: Annotated[tuple[str, ...], BeforeValidator(_columns)] = ()

    @model_validator(mode="before")
    @classmethod
    def _yaml_on(cls, data: Any) -> Any:
        """YAML reads a bare `on` as true."""
        return {"on" if key is True else key: x for key, x in data.items()} if isinstance(data, dict) else data

    @field_serializer("table")
    def _without_credentials(self, table: str) -> str:
        return public_name(table)


def find_tables(spec: JoinSpec, limits: Limits) -> list[File]:
    from wdsprep.sources.finder import Finder

    files = []
    for found in Finder(limits).find_all([spec.table]):
        if not isinstance(found, Tree):
            files.append(found)
            continue
        for suffix in _TABLE_SUFFIXES:
            if names := sorted(name for name in found.files if name.lower().removesuffix(".gz").endswith(suffix)):
                files += map(found.file, names)
                break
        else:
            raise UsageError(f"{found.root.name} holds no table to join: no {', '.join(_TABLE_SUFFIXES)}")
    return files


def identify(files: Sequence[File]) -> str:
    return (
        files[0].identity
        if len(files) == 1
        else f"{len(files)} files, digest {fingerprint(str([f.identity for f in files]))}"
    )


def _text(value: Any) -> str | None:
    if isinstance(value, float):  # pandas turns a column of ids into floats once one is missing
        value = int(value) if value.is_integer() else None if value != value else value
    return None if value is None else storable(str(value))


def _entries(spec: JoinSpec, files: Sequence[File], limits: Limits) -> Iterator[tuple[str, str | None]]:
    from wdsprep.sources.tables import read_table

    usual = [spec.on, spec.on.rpartition(".")[2], *(fields.URL_NAMES if spec.on == "url" else ())]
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

    def apply(self, sample: Sample) -> Sample:
        """The sample with the table's caption. Of rows with the same key, the first counts."""
        own = {"url": sample.url, "key": "" if sample.numbered else sample.key}.get(self.spec.on)
        value = _text(own or fields.lookup(sample.fields, self.spec.on))
        if not value:
            names = [*sample.fields] if sample.numbered else ["key", *sample.fields]
            raise Rejected("not_in_join", f"it has no {self.spec.on}, only {', '.join(names[:20])}")
        query = "SELECT caption FROM rows WHERE key = ? ORDER BY rowid LIMIT 1"
        row = self._database().execute(query, (value.strip(),)).fetchone()
        if not row and self.spec.on == "key" and sample.copied is not None:  # it has had two keys
            row = self._database().execute(query, (sample.fields["source_key"],)).fetchone()
        if not row:
            raise Rejected("not_in_join", value)
        if self.spec.caption and row[0] is None:
            raise Rejected("no_caption", f"its row has nothing in {', '.join(self.spec.caption)}")
        return dataclasses.replace(sample, caption=row[0]) if self.spec.caption else sample


_open = threading.local()
