"""Finds the prepared datasets among a call's sources."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass

from wdsprep.dataset.changing import holds_a_dataset
from wdsprep.dataset.manifest import Manifest, ShardEntry
from wdsprep.dataset.meaning import Combination, check_agreement
from wdsprep.dataset.opening import open_uncached, read_manifest
from wdsprep.dataset.splits import sides_of
from wdsprep.errors import UsageError
from wdsprep.sources.finding.own_shards import read_if_there
from wdsprep.sources.kinds import kind_by_name
from wdsprep.storage import open_folder
from wdsprep.storage.addresses import is_http, is_url, scrub


@dataclass(frozen=True)
class Parent:
    location: str  # it may hold credentials
    name: str  # without them
    manifest: Manifest

    def shard_name(self, shard: ShardEntry) -> str:
        return f"{self.name}/{shard.name}"


def _may_be_a_dataset(source: str) -> bool:
    if source.startswith(("pipe:", "hf://")) or is_http(source):
        return False
    if is_url(source.removeprefix("file://")):
        return not (kind_by_name(source) or any(mark in source for mark in "*?{"))
    return os.path.isdir(os.path.expanduser(source.removeprefix("file://")))


def manifest_of(source: str) -> Manifest | None:
    """None unless it is a dataset of wdsprep's. One that is not complete is refused."""
    if not _may_be_a_dataset(source):
        return None
    files = open_uncached(source, 1)
    return read_manifest(files) if holds_a_dataset(functools.partial(read_if_there, files.root)) else None


def parent_at(location: str, manifest: Manifest) -> Parent:
    folder = open_folder(location)
    return Parent(folder.location("").rstrip("/"), folder.url, manifest)


def _worth_asking(sources: Sequence[str], out: str, kind: str | None) -> list[str]:
    """A job may write into the folder of its photos, which is then no parent."""
    if kind:
        return []
    return [x for x in dict.fromkeys(sources) if _may_be_a_dataset(x) and open_folder(x).url != open_folder(out).url]


def find_parents(sources: Sequence[str], out: str, kind: str | None) -> list[Parent]:
    """Empty unless the sources are prepared datasets. `kind` is what the user has said that they are."""
    found = {source: manifest for source in _worth_asking(sources, out, kind) if (manifest := manifest_of(source))}
    if not found:
        return []
    if len(found) < len(set(sources)):
        raise UsageError("a prepared dataset cannot be mixed with other sources; encode those first, then name both")
    parents = {parent.name: parent for parent in (parent_at(*pair) for pair in found.items())}
    check_agreement({name: parent.manifest for name, parent in parents.items()}, Combination.MERGE)
    return list(parents.values())


def sources_by_side(sources: Sequence[str], out: str, kind: str | None) -> dict[str, list[str]]:
    """Each side of a split becomes that side of the result. Other sources come back under the name ""."""
    asked = _worth_asking(sources, out, kind)
    sides = [side for source in asked for side in sides_of(source) if side.name]
    if not sides:
        return {"": list(sources)}
    if len({side.location.rpartition("/")[0] for side in sides}) < len(set(sources)):
        raise UsageError(
            f"{scrub(sides[0].location.rpartition('/')[0])} is a split, and not all other sources are. "
            f"Name one of its sides, such as {scrub(sides[0].location)}"
        )
    return {name: [x.location for x in sides if x.name == name] for name in dict.fromkeys(x.name for x in sides)}
