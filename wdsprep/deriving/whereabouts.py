"""What has become of each of the parents' samples in the first pass, in an SQLite file that every rank can ask."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from wdsprep.dataset import keys, layout
from wdsprep.dataset.reader import Reader
from wdsprep.deriving.samples import open_parent, tag_of
from wdsprep.records import Unit
from wdsprep.storage import Folder
from wdsprep.storage.output.database import build_database, query

_SCHEMA = "CREATE TABLE rows (tag TEXT, shard INT, row INT, reason TEXT, detail TEXT, new_key TEXT)"
_KEYS_SCHEMA = "CREATE TABLE rows (key TEXT, tag TEXT, shard_digest TEXT)"
_REPEATS = "SELECT * FROM rows WHERE rowid > (SELECT MIN(rowid) FROM rows AS first WHERE first.key = rows.key)"


class Fate(NamedTuple):
    places: list[tuple[int, int]]  # the shards and rows of the scratch dataset. Several if its picture was met again.
    skip: tuple[str, str] | None  # a reason and a detail
    new_key: str | None  # if another sample has its KEY


def _listed_keys(shards: Sequence[Unit]) -> Iterator[tuple[str, str, str]]:
    readers = {parent: open_parent(parent) for parent in {unit.access.parent for unit in shards}}
    for unit in shards:
        reader, number = readers[unit.access.parent], unit.access.shard
        for key in reader.shard(number).keys:
            yield key, tag_of(key, unit.access.parent.number), reader.shards[number].sha256


def new_keys(folder: Folder, name: str, stored: Iterable[str], shards: Sequence[Unit]) -> Iterator[tuple[str, str]]:
    """The tag and the new KEY of each of the shards' samples whose KEY is `stored`, or is an earlier sample's."""

    def rows() -> Iterator[tuple[str, str, str]]:
        yield from ((key, "", "") for key in stored)
        yield from _listed_keys(shards)

    build_database(folder, name, _KEYS_SCHEMA, rows(), ["CREATE INDEX by_key ON rows (key)"])
    path, given = folder.local_copy(name), set[str]()

    def is_taken(key: str) -> bool:
        return key in given or bool(query(path, "SELECT 1 FROM rows WHERE key = ?", key))

    for key, tag, shard_digest in query(path, _REPEATS):
        given.add(new_key := keys.unused(key, shard_digest, is_taken))
        yield tag, new_key


def _rows(scratch: Folder, renamed: Iterable[tuple[str, str]]) -> Iterator[tuple[Any, ...]]:
    reader = Reader.open(scratch.location(""))
    for shard in range(len(reader.shards)):
        yield from ((tag, shard, row, None, None, None) for row, tag in enumerate(reader.shard(shard).keys))
    for name in sorted(scratch.names(layout.SKIPPED)):
        for skip in map(json.loads, (scratch.read(f"{layout.SKIPPED}/{name}") or b"").splitlines()):
            yield skip["key"], None, None, skip["reason"], skip["detail"], None
    yield from ((tag, None, None, None, None, key) for tag, key in renamed)


def build_whereabouts(scratch: Folder, name: str, renamed: Iterable[tuple[str, str]]) -> None:
    build_database(scratch, name, _SCHEMA, _rows(scratch, renamed), ["CREATE INDEX by_tag ON rows (tag)"])


class Whereabouts:
    def __init__(self, scratch: Folder, name: str) -> None:
        self._path = scratch.local_copy(name)

    def of(self, tag: str) -> Fate:
        rows = query(
            self._path, "SELECT shard, row, reason, detail, new_key FROM rows WHERE tag = ? ORDER BY rowid", tag
        )
        return Fate(
            places=[(shard, row) for shard, row, *_ in rows if shard is not None],
            skip=next(((reason, detail) for _, _, reason, detail, _ in rows if reason), None),
            new_key=next((key for *_, key in rows if key), None),
        )
