"""`--limit` on prepared datasets: the first samples that are kept, in the parents' order.

Only the first pass tells which samples are kept. So it is run on the parents' first samples, and on more of them if too
few were kept.
"""

import functools
import math
from collections.abc import Sequence

from wdsprep.dataset import layout
from wdsprep.deriving.computing import with_rows
from wdsprep.deriving.samples import open_parent
from wdsprep.deriving.whereabouts import Whereabouts
from wdsprep.records import Unit
from wdsprep.storage import Folder

_TRIED = f"{layout.STATE}/first-samples"  # how many an earlier run had come to


class LimitSearch:
    def __init__(self, limit: int, shards: Sequence[Unit], scratch: Folder) -> None:
        self._limit, self._shards, self._scratch = limit, shards, scratch
        self._count = max(limit, int(scratch.read(_TRIED) or 0))

    @property
    def has_more(self) -> bool:
        return self._count < sum(shard.estimate for shard in self._shards)

    def first_shards(self) -> list[Unit]:
        """The samples to try."""
        first, left = [], self._count
        for shard in self._shards:
            if left > 0:
                first.append(with_rows(shard, left))
            left -= shard.estimate
        return first

    def widen(self, kept: int) -> None:
        self._count = math.ceil(self._count * max(2, 1.5 * self._limit / kept if kept else 8))
        self._scratch.write(_TRIED, b"%d" % self._count)

    def cut(self, whereabouts: Whereabouts) -> tuple[list[Unit], int]:
        """All shards, each with only its samples up to the limit, and how many of those are kept."""
        parent, wanted, cut = functools.lru_cache(maxsize=1)(open_parent), self._limit, []
        tried = {shard.index: shard for shard in self.first_shards()}
        for shard in self._shards:
            fates = []
            if wanted and shard.index in tried:
                fates = whereabouts.of_shard(tried[shard.index], parent(shard.access.parent))
            kept = [row for row, fate in enumerate(fates) if fate.place][:wanted]
            wanted -= len(kept)
            cut.append(with_rows(shard, kept[-1] + 1 if kept and not wanted else len(fates)))
        return cut, self._limit - wanted
