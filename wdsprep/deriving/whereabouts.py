"""What has become of each of the parents' samples in the first pass, in an SQLite file that every rank can ask."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from wdsprep.dataset import keys, layout
from wdsprep.dataset.columns import RECORD
from wdsprep.dataset.reader import Reader
from wdsprep.deriving.samples import open_parent, tag_of
from wdsprep.records import Unit
from wdsprep.storage import Folder
from wdsprep.storage.output.database import build_database, query

_SCHEMA = "CREATE TABLE rows (tag TEXT, shard INT, row INT, reason TEXT, detail TEXT, new_key TEXT)"
_KEYS_SCHEMA = "CREATE TABLE rows (key TEXT, unit INT, row INT)"
_REPEATS = "SELECT * FROM rows WHERE rowid > (SELECT MIN(rowid) FROM rows AS first WHERE first.key = rows.key)"


class Fate(NamedTuple):
    places: list[tuple[int, int]]  # the shards and rows of the scratch dataset. Several if its picture was met again.
    skip: tuple[str, str] | None  # a reason and a detail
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
        candidates = (keys.distinct(key, number) for number in itertools.count(keys.first_number(record)))
        given.add(new_key := next(filter(is_free, candidates)))
        yield tag_of(key, access.parent.number), new_key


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
