"""A dataset's shards as they were before its last drops."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from wdsprep.dataset import layout
from wdsprep.dataset.manifest import Gap, Manifest


class PastShard(NamedTuple):
    first_sha256: str
    samples: int
    number: int | None  # among today's shards. None if all its samples have been dropped.
    gaps: Mapping[int, Gap]  # the samples that have been dropped since, by the rows that they had

    @property
    def kept(self) -> np.ndarray:
        """The row that each of today's samples had."""
        return np.delete(np.arange(self.samples), list(self.gaps))

    def before(self, gaps: Sequence[Gap]) -> "PastShard":
        """As it was before one more drop."""
        earlier = self._replace(samples=self.samples + len(gaps), gaps={gap.row: gap for gap in gaps})
        rows = earlier.kept
        return earlier._replace(gaps={**earlier.gaps, **{int(rows[row]): gap for row, gap in self.gaps.items()}})


def _by_shard(gaps: Iterable[Gap]) -> dict[str, list[Gap]]:
    by_shard = defaultdict(list)
    for gap in gaps:
        by_shard[gap.shard].append(gap)
    return by_shard


def shards_after(manifest: Manifest, drops: int) -> list[PastShard]:
    """When only the first so many drops had happened."""
    shards = {x.name: PastShard(x.first_sha256 or x.sha256, x.samples, at, {}) for at, x in enumerate(manifest.shards)}
    for gaps in reversed(manifest.drops[drops:]):
        for name, own in _by_shard(gaps).items():
            shards[name] = shards.get(name, PastShard(own[0].first_sha256, 0, None, {})).before(own)
    if len(shards) == len(manifest.shards):
        return list(shards.values())
    return [
        shards[name] for name in sorted(shards, key=lambda name: (layout.unit_of_shard(name) or 0, len(name), name))
    ]


def fingerprint(shards: Iterable[PastShard]) -> str:
    """No change in place alters it, as long as it is taken for the same number of drops."""
    return hashlib.sha256("".join(shard.first_sha256 for shard in shards).encode()).hexdigest()[:16]
