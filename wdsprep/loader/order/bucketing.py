"""Which samples may share a batch: those that agree in the size of every view that is read, or all lack it."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from wdsprep.dataset.columns import sized_columns
from wdsprep.dataset.manifest import Manifest, Shard
from wdsprep.records import MAIN


@dataclass(frozen=True)
class Bucketing:
    """A bucket's name lists the sizes of `views`. `places` says where each stands among the sizes that are stored."""

    views: tuple[str, ...] = (MAIN,)
    places: tuple[int, ...] = (0,)
    repeats: bool = True  # a sample is in its bucket as often as it repeats

    @classmethod
    def for_views(cls, manifest: Manifest, read: Collection[str], repeats: bool = True) -> "Bucketing":
        """The main view's buckets serve if they group the samples in the same way, so that a state fits both."""
        stored = [MAIN, *(str(column.view) for column in sized_columns(manifest.columns.values()))]
        places = tuple(place for place, view in enumerate(stored) if view in read)
        own = cls(tuple(stored[place] for place in places), places, repeats)
        found: Iterable[str] = manifest.buckets
        if len(stored) > 1:
            found = set().union(*(shard.view_buckets for shard in manifest.shards))
        pairs = {(cls()._name(sizes), own._name(sizes)) for sizes in found}
        is_one_to_one = len(pairs) == len(manifest.buckets) == len({name for _, name in pairs})
        if is_one_to_one:
            return cls(repeats=repeats)
        return own

    def _name(self, sizes: str) -> str:
        each = sizes.split()
        return " ".join(each[place] for place in self.places)

    def counts(self, shard: Shard) -> Mapping[str, int]:
        """The shard's samples in each bucket."""
        showings = shard.showings if self.repeats else {}
        if self.places == (0,) and not showings:
            return shard.buckets
        counts = Counter[str]()
        for sizes, count in (showings or shard.view_buckets or shard.buckets).items():
            counts[self._name(sizes)] += count
        return counts

    def rows(self, shard: Shard, sizes: np.ndarray, repeats: np.ndarray | None) -> dict[str, np.ndarray]:
        """The rows of each of the shard's buckets, from the sizes and the repeats in its index."""
        sizes = sizes[:, list(self.places)].reshape(len(sizes), -1)
        sides = {name: [int(side) for side in name.replace("x", " ").split()] for name in self.counts(shard)}
        rows = {name: np.flatnonzero((sizes == sides[name]).all(1)) for name in sides}
        if repeats is None or not self.repeats:
            return rows
        return {name: np.repeat(own, repeats[own]) for name, own in rows.items()}
