"""An SQLite file of the samples whose pictures are wanted, so that a worker can look them up by name."""

import functools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wdsprep.deriving.samples import Described
from wdsprep.storage import Folder, open_folder
from wdsprep.storage.output.database import build_database, query

_SCHEMA = "CREATE TABLE rows (name TEXT, sha256 TEXT, source TEXT, first_key TEXT, described TEXT)"
_INDEX = "CREATE INDEX by_picture ON rows (name, sha256, source, first_key)"


def _rows(samples: Iterable[Described]) -> Iterator[tuple[Any, ...]]:
    for sample in samples:
        own, record = sample["own"], sample["record"]
        first_key = record.get("first_key", own["key"])
        yield own["source_key"], own["sha256"] or "", own["source"], first_key, json.dumps(sample)


@dataclass(frozen=True)
class Wanted:
    folder: str  # it may hold credentials
    name: str

    @functools.cached_property
    def _path(self) -> Path:
        return open_folder(self.folder).local_copy(self.name)

    @classmethod
    def build(cls, folder: Folder, name: str, samples: Iterable[Described]) -> "Wanted":
        """The samples are not read if the file is there already."""
        build_database(folder, name, _SCHEMA, _rows(samples), [_INDEX])
        return cls(folder.location(""), name)

    def _select(self, **values: str) -> list[Described]:
        conditions = " AND ".join(f"{column} = ?" for column in values)
        found = query(self._path, f"SELECT described FROM rows WHERE {conditions} ORDER BY rowid", *values.values())
        return [json.loads(text) for (text,) in found]

    def has(self, name: str) -> bool:
        return bool(query(self._path, "SELECT 1 FROM rows WHERE name = ? LIMIT 1", name))

    def with_digest(self, name: str, sha256: str) -> list[Described]:
        return self._select(name=name, sha256=sha256)

    def without_digest(self, name: str, source: str, **first_key: str) -> list[Described]:
        return self._select(name=name, sha256="", source=source, **first_key)

    def sources(self) -> dict[str, bool]:
        """Those that the samples came from, each with whether all its samples have their files' digests."""
        rows = query(self._path, "SELECT source, MIN(sha256 != '') FROM rows GROUP BY source")
        return {source: bool(is_proved) for source, is_proved in rows}
