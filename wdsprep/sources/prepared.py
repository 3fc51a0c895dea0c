"""A prepared dataset as a source: its members are copied, and no image is needed."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from wdsprep.errors import NotDamage, SourceError, UsageError
from wdsprep.format import layout, tar
from wdsprep.records import Sample, Skip, Unit
from wdsprep.sources.spec import Context, Listing, Tree
from wdsprep.storage.addresses import is_http, scrub
from wdsprep.storage.files import File
from wdsprep.storage.streams import HashingReader
from wdsprep.text import parse_json


def read_file(folder: str, name: str) -> bytes | None:
    try:
        with File.at(f"{folder}/{name}").open() as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None


def manifest_of(folder: str) -> dict[str, Any] | None:
    """None unless `folder` is a complete dataset of wdsprep's."""
    folder = folder.removeprefix("file://").rstrip("/")
    if folder.startswith(("pipe:", "hf://")) or is_http(folder):
        return None
    with contextlib.suppress(ValueError, RecursionError, OSError):
        manifest = json.loads(read_file(os.path.expanduser(folder), layout.MANIFEST) or b"")
        if isinstance(manifest, dict) and {"format_version", "shards", "columns", "recipe"} <= manifest.keys():
            if manifest["format_version"] > layout.FORMAT_VERSION:
                raise UsageError(f"a newer wdsprep wrote {scrub(folder)}; upgrade to read it")
            return manifest
    return None


def add_units(tree: Tree, context: Context, listing: Listing) -> None:
    with tree.file(layout.MANIFEST).open() as file:
        manifest = json.load(file)
    members = [column["member"] for column in manifest["columns"].values()]
    listing.classes, listing.numbered = manifest["classes"], True
    listing.captions, listing.labels = "txt" in members, "cls" in members
    for shard in manifest["shards"]:
        if shard["name"] not in tree.files:
            raise UsageError(f"{tree.root.name} lacks {shard['name']}; run `wdsprep verify` on it")
        found = tree.file(shard["name"])
        access = {
            "file": found.as_json(),
            "members": members,
            "sha256": shard["sha256"],
            "classes": manifest["classes"],
        }
        listing.units.append(
            Unit("prepared", found.name, f"sha256 {shard['sha256']}", None, shard["samples"], access=access)
        )


def _sample(key: str, members: dict[str, bytes], classes: list[str], progress: float, context: Context) -> Sample:
    record = json.loads(members["json"])
    meta = None
    with contextlib.suppress(ValueError):
        meta = parse_json(record["meta"], context.limits.json_depth)
    caption, label = members.pop("txt", None), int(members.pop("cls", -1))
    return Sample(
        key,
        bytes,
        None if caption is None else caption.decode(),
        None if label < 0 else classes[label] if label < len(classes) else label,
        record["url"],
        record["meta"],
        record | (meta if isinstance(meta, dict) else {}) | {"source_key": record["source_key"]},
        progress,
        copied=members,
        sizes=((record["width"], record["height"]), tuple(record["size"])),
    )


def read(unit: Unit, context: Context) -> Iterator[Sample | Skip]:
    """The checksum is tested on the way: a copy must not give damaged bytes a fresh one."""
    access = unit.access or {}
    with File(**access["file"]).open(ahead=True) as handle:
        stream, members, count = HashingReader(handle), dict[str, bytes](), 0
        for entry in tar.entries(stream.read_at):
            key, _, member = entry.name.partition(".")
            if entry.size > context.limits.member_bytes or member != access["members"][len(members)]:
                raise SourceError(f"{entry.name} is out of place; run `wdsprep verify` on its dataset")
            members[member] = stream.read_at(entry.offset, entry.size)
            if len(members) == len(access["members"]):
                count += 1
                yield _sample(key, members, access["classes"], count / unit.estimate, context)
                members = {}
        checksum = stream.finish()
    if checksum != access["sha256"]:
        raise NotDamage("it does not have its checksum; run `wdsprep verify --repair` on its dataset")
