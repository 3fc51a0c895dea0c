"""A dataset of wdsprep's own as a source. Its samples bring their stored members, and no image."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from wdsprep.dataset import layout
from wdsprep.dataset.columns import CAPTION, LABEL, RECORD
from wdsprep.dataset.manifest import Manifest
from wdsprep.errors import NotDamage, SourceError, UsageError
from wdsprep.records import Basis, Sample, Skip, Stored, Unit, Version
from wdsprep.sources.base import Context, Listing, Source, Tree
from wdsprep.sources.kinds import PREPARED
from wdsprep.storage import tar
from wdsprep.storage.addresses import is_http, scrub
from wdsprep.storage.files import File
from wdsprep.storage.streams.readers import HashingReader
from wdsprep.text import parse_json


def read_file(folder: str, name: str) -> bytes | None:
    try:
        with File.at(f"{folder}/{name}").open() as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None


def manifest_of(folder: str) -> Manifest | None:
    """None unless `folder` is a complete dataset of wdsprep's."""
    folder = folder.removeprefix("file://").rstrip("/")
    if folder.startswith(("pipe:", "hf://")) or is_http(folder):
        return None
    try:
        document = json.loads(read_file(os.path.expanduser(folder), layout.MANIFEST) or b"")
    except (ValueError, RecursionError, OSError):
        return None
    is_ours = isinstance(document, dict) and {"format_version", "shards", "columns", "recipe"} <= document.keys()
    if not is_ours:
        return None
    return Manifest.from_json(document, scrub(folder))


@dataclass(frozen=True, slots=True)
class ShardAccess:
    file: File
    members: list[str]  # of each sample, in order
    sha256: str
    classes: list[str]


def _label(member: bytes | None, classes: list[str]) -> int | str | None:
    """The class's name if it has one, since the new dataset may number its classes otherwise."""
    number = int(member or -1)
    if number < 0:
        return None
    return classes[number] if number < len(classes) else number


def _captions(members: Mapping[str, bytes]) -> list[str]:
    names = (CAPTION.of_caption(number).member for number in itertools.count())
    return [members[name].decode() for name in itertools.takewhile(members.__contains__, names)]


def stored_sample(key: str, members: dict[str, bytes], classes: list[str], progress: float, context: Context) -> Sample:
    record = json.loads(members[RECORD.member])
    fields = dict(record)
    with contextlib.suppress(ValueError):
        meta = parse_json(record["meta"], context.limits.json_depth)
        if isinstance(meta, dict):
            fields |= meta | {"source_key": record["source_key"]}
    return Sample(
        key=key,
        captions=_captions(members),
        label=_label(members.get(LABEL.member), classes),
        url=record["url"],
        meta=record["meta"],
        fields=fields,
        stored=Stored(
            members, (record["width"], record["height"]), tuple(record["size"]), record, record.get("first_key", key)
        ),
        progress=progress,
        has_namesake="/" in record["source_key"],  # it may have one
        earlier_keys=[record["source_key"]],
    )


class PreparedDatasets(Source[ShardAccess]):
    access_type = ShardAccess
    keeps_order = True
    is_checked_at_its_end = True  # a copy must not give damaged bytes a fresh checksum

    def list_units(self, found: Tree, context: Context, listing: Listing) -> None:
        with found.file(layout.MANIFEST).open() as file:
            manifest = Manifest.from_json(json.load(file), found.name)
        members = [column.member for column in manifest.columns.values()]
        listing.classes, listing.numbered = list(manifest.classes), True
        listing.captions, listing.labels = CAPTION.member in members, LABEL.member in members
        listing.origins = dict.fromkeys(("captions", "labels"), "the prepared dataset")
        for shard in manifest.shards:
            if shard.name not in found.files:
                raise UsageError(f"{found.name} lacks {shard.name}; run `wdsprep verify` on it")
            access = ShardAccess(found.file(shard.name), members, shard.sha256, manifest.classes)
            version = Version(f"sha256 {shard.sha256}", Basis.DIGEST)
            listing.units.append(Unit(PREPARED, access.file.name, version, None, shard.samples, access=access))

    def read(self, unit: Unit, access: ShardAccess, context: Context) -> Iterator[Sample | Skip]:
        with access.file.open(ahead=True) as handle:
            stream, members, count = HashingReader(handle), dict[str, bytes](), 0
            for entry in tar.entries(stream.read_at):
                key, _, member = entry.name.partition(".")
                if entry.size > context.limits.member_bytes or member != access.members[len(members)]:
                    raise SourceError(f"{entry.name} is out of place; run `wdsprep verify` on its dataset")
                members[member] = stream.read_at(entry.offset, entry.size)
                if len(members) == len(access.members):
                    count += 1
                    yield stored_sample(key, members, access.classes, count / unit.estimate, context)
                    members = {}
            checksum = stream.finish()
        if checksum != access.sha256:
            raise NotDamage("it does not have its checksum; run `wdsprep verify --repair` on its dataset")
