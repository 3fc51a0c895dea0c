"""Which samples a change adds, changes and removes. A sample is known by its KEY."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from wdsprep.dataset.manifest import Manifest

if TYPE_CHECKING:
    from wdsprep.dataset.reader import Reader

KINDS = "added", "changed", "removed"


class Entry(NamedTuple):
    key: str
    content: Hashable  # equal if the sample is the same
    name: str = ""


class Difference:
    """Takes the two versions a unit at a time. It holds only the samples that have not met their other version."""

    def __init__(self) -> None:
        self._old: dict[str, Entry] = {}
        self._new: dict[str, Entry] = {}
        self._changed: list[str] = []

    def compare(self, old: Iterable[Entry], new: Iterable[Entry]) -> None:
        for entries, own, other in ((old, self._old, self._new), (new, self._new, self._old)):
            for entry in entries:
                if not (twin := other.pop(entry.key, None)):
                    own[entry.key] = entry
                elif twin.content != entry.content:
                    self._changed.append(entry.name)

    @property
    def names(self) -> dict[str, list[str]]:
        """By the kind of change."""
        added, removed = ([entry.name for entry in own.values()] for own in (self._new, self._old))
        return dict(zip(KINDS, (added, self._changed, removed), strict=True))


def describe_changes(counts: Mapping[str, int]) -> str:
    return f"Samples: {', '.join(f'{counts[kind]:,} {kind}' for kind in KINDS)}."


def _entries(reader: "Reader", number: int | None) -> Iterator[Entry]:
    """Of a shard, from its indexes alone. A checksum covers a member's name and its bytes, wherever it lies."""
    if number is not None:
        shard = reader.shard(number)
        sums = zip(*(tar.index.checksums.sum(1).tolist() for tar in shard.tars), strict=True)
        yield from (Entry(key, sum(own) % 2**64) for key, own in zip(shard.keys, sums, strict=True))


def _not_in(other: Manifest, manifest: Manifest) -> dict[str, list[int]]:
    """The shards that the other version lacks, by source."""
    known, shards = {tuple(shard.digests) for shard in other.shards}, defaultdict(list)
    for number, shard in enumerate(manifest.shards):
        if tuple(shard.digests) not in known:
            shards[shard.source].append(number)
    return shards


def count_changes(location: str, old: Manifest, new: Manifest) -> dict[str, int]:
    """By the kind of change. Call it while the files of both versions are there."""
    gone, come = _not_in(new, old), _not_in(old, new)
    counts = dict.fromkeys(KINDS, 0)
    if not (gone or come):
        return counts
    from wdsprep.dataset.opening import open_uncached
    from wdsprep.dataset.reader import Reader  # it imports NumPy, which an update that finds nothing never needs

    before, after = (Reader(open_uncached(location, 1), manifest, is_finished=False) for manifest in (old, new))
    for source in gone | come:
        if source not in gone or source not in come:
            counts["added"] += sum(new.shards[number].samples for number in come.get(source, ()))
            counts["removed"] += sum(old.shards[number].samples for number in gone.get(source, ()))
            continue
        difference = Difference()
        for first, second in itertools.zip_longest(gone[source], come[source]):
            difference.compare(_entries(before, first), _entries(after, second))
        for kind, names in difference.names.items():
            counts[kind] += len(names)
    return counts
