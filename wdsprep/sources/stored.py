"""Finds the samples of a prepared dataset by the images that they were made from."""

import json
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from wdsprep.dataset.columns import MEASURES, RECORD
from wdsprep.errors import NotDamage, SourceError
from wdsprep.sources.prepared import ShardAccess
from wdsprep.storage import tar
from wdsprep.storage.liveness import beat
from wdsprep.storage.streams.readers import HashingReader

SCHEMA = (
    "CREATE TABLE rows (source TEXT, source_key TEXT, key TEXT, width INT, height INT, sha256 TEXT, "
    "shard TEXT, start INT, length INT, crc INT, dataset TEXT)"
)
INDEX = "CREATE INDEX by_image ON rows (source_key, source)"
QUERY = "SELECT * FROM rows WHERE source_key = ? AND source = ? AND dataset = ? ORDER BY rowid"


class Row(NamedTuple):
    """One stored sample: which image it is of, and where its members lie."""

    source: str
    source_key: str
    key: str
    width: int
    height: int
    sha256: str | None  # of the image's file, if that was measured
    shard: str
    start: int
    length: int
    crc: int
    dataset: str


def _crc(members: dict[str, bytes]) -> int:
    crc = 0
    for member in members.values():
        crc = zlib.crc32(member, crc)
    return crc


def scan(handle: BinaryIO, shard: ShardAccess, dataset: str) -> Iterator[Row]:
    """Raises at the end if the shard does not have its checksum."""
    stream, members, start = HashingReader(handle), dict[str, bytes](), 0
    name = shard.file.name.rpartition("/")[2]
    try:
        for entry in tar.entries(stream.read_at):
            key, _, member = entry.name.partition(".")
            if not members:
                start = entry.start
            members[member] = stream.read_at(entry.offset, entry.size)
            if len(members) < len(shard.members):
                continue
            record, measures = json.loads(members[RECORD.member]), json.loads(members.get(MEASURES.member, "{}"))
            image = (
                record["source"],
                record["source_key"],
                key,
                record["width"],
                record["height"],
                record.get("sha256") or measures.get("sha256"),
            )
            yield Row(*image, name, start, entry.offset + entry.size - start, _crc(members), dataset)
            members = {}
            beat()
    except (ValueError, KeyError, TypeError):  # the checksum will say so
        pass
    if stream.finish() != shard.sha256:
        raise NotDamage(f"{shard.file.name} does not have its checksum; run `wdsprep verify --repair` on its dataset")


def scan_all(shards: Sequence[ShardAccess], dataset: str) -> Iterator[Row]:
    for shard in shards:
        with shard.file.open(ahead=True) as handle:
            yield from scan(handle, shard, dataset)


def read_members(handle: BinaryIO, row: Row, count: int) -> dict[str, bytes]:
    """`count` is the number of a sample's members."""
    handle.seek(row.start)
    data, members = handle.read(row.length), {}
    try:
        for entry in tar.entries(lambda offset, size: data[offset : offset + size], 0, len(data)):
            members[entry.name.partition(".")[2]] = data[entry.offset : entry.offset + entry.size]
    except SourceError:
        members = {}
    if len(members) != count or _crc(members) != row.crc:
        raise NotDamage(f"the sample {row.key} of {row.dataset} changed while the job was running")
    return members
