"""What has become of each of the parents' samples in the first pass, in an SQLite file that every rank can ask."""

import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from wdsprep.dataset import keys, layout
from wdsprep.dataset.columns import RECORD
from wdsprep.dataset.reader import Place, Reader
from wdsprep.deriving.revisit import Finding, best_of
from wdsprep.deriving.samples import open_parent, tag_of
from wdsprep.records import Unit
from wdsprep.storage import Folder
from wdsprep.storage.output.database import build_database, query

_SCHEMA = "CREATE TABLE rows (tag TEXT, shard INT, row INT, skip TEXT, new_key TEXT)"
_SHARDS_AT_ONCE = 8
_KEYS_SCHEMA = "CREATE TABLE rows (key TEXT, unit INT, row INT)"
_REPEATS = "SELECT * FROM rows WHERE rowid > (SELECT MIN(rowid) FROM rows AS first WHERE first.key = rows.key)"


class Fate(NamedTuple):
    """A sample with neither a place nor a skip was not looked for, or its picture was not found."""

    place: Place | None  # in the scratch dataset
    skip: dict[str, Any] | None  # its line in that dataset's lists
    new_key: str | None  # if another sample has its KEY


def new_keys(folder: Folder, name: str, stored: Iterable[str], shards: Sequence[Unit]) -> Iterator[tuple[str, str]]:
    """The tag and the new KEY of each of the shards' samples whose KEY is `stored`, or is an earlier sample's."""
    parent = functools.lru_cache(maxsize=1)(open_parent)

    def rows() -> Iterator[tuple[str, int | None, int | None]]:
        yield from ((key, None, None) for key in stored)
        for number, unit in enumerate(shards):
            own = parent(unit.access.parent).shard(unit.access.shard).keys
            yield from ((key, number, row) for row, key in enumerate(own))

    build_database(folder, name, _KEYS_SCHEMA, rows(), ["CREATE INDEX by_key ON rows (key)"])
    path, given = folder.local_copy(name), set[str]()

    def is_free(key: str) -> bool:
        return not (key in given or query(path, "SELECT 1 FROM rows WHERE key = ?", key))

    for key, number, row in query(path, f"{_REPEATS} AND unit IS NOT NULL"):
        access = shards[number].access
        _, (record,) = parent(access.parent).read(access.shard, row, [RECORD.name])
        tried, new_key = 0, key
        while not is_free(new_key):
            new_key = keys.distinct(key, tried := keys.next_number(tried, keys.first_number(record)))
        given.add(new_key)
        yield tag_of(key, access.parent.number), new_key


def _rows(scratch: Folder, renamed: Iterable[tuple[str, str]]) -> Iterator[tuple[Any, ...]]:
    for number, shard in enumerate(Reader.open(scratch.location("")).each_shard()):
        yield from ((tag, number, row, None, None) for row, tag in enumerate(shard.keys))
    for name in sorted(scratch.names(layout.SKIPPED)):
        for line in (scratch.read(f"{layout.SKIPPED}/{name}") or b"").decode().splitlines():
            yield json.loads(line)["tag"], None, None, line, None
    yield from ((tag, None, None, None, key) for tag, key in renamed)


def build_whereabouts(scratch: Folder, name: str, renamed: Iterable[tuple[str, str]]) -> None:
    build_database(scratch, name, _SCHEMA, _rows(scratch, renamed), ["CREATE INDEX by_tag ON rows (tag)"])


class Whereabouts:
    def __init__(self, scratch: Folder, name: str) -> None:
        self._path, self._reader = scratch.local_copy(name), Reader.open(scratch.location(""), _SHARDS_AT_ONCE)

    def _best(self, fates: Sequence[Fate]) -> Fate:
        """Its picture was met more than once."""
        about = [x.skip or json.loads(self._reader.read(*x.place or (0, 0), [RECORD.name])[1][0]) for x in fates]
        name = about[0].get("source_key") or about[0]["key"]
        return fates[best_of([Finding(*x["finding"]) for x in about], name)]

    def of(self, tag: str) -> Fate:
        """Raises NotDamage if it cannot be told which of two pictures is the sample's."""
        rows = query(self._path, "SELECT shard, row, skip, new_key FROM rows WHERE tag = ? ORDER BY rowid", tag)
        new_key = next((key for *_, key in rows if key), None)
        fates = [
            Fate(None if skip else (shard, row), skip and json.loads(skip), new_key)
            for shard, row, skip, is_only_a_key in rows
            if not is_only_a_key
        ]
        if len(fates) > 1:
            return self._best(fates)
        return fates[0] if fates else Fate(None, None, None)

    def of_shard(self, unit: Unit, parent: Reader) -> list[Fate]:
        """Of those of its samples that the unit's access covers."""
        own = parent.shard(unit.access.shard).keys[: unit.access.rows]
        return [self.of(tag_of(key, unit.access.parent.number)) for key in own]
