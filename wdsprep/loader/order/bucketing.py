"""Which samples may share a batch: those that agree in the size of every view that is read, or all lack it."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from wdsprep.dataset.manifest import Gap, Manifest, Shard
from wdsprep.dataset.view_sizes import sides_of
from wdsprep.loader.order.lengths import cut_length
from wdsprep.records import MAIN, bucket_name, bucket_shape

_SIDE_BITS = 20


def _all_sizes(manifest: Manifest) -> Iterable[str]:
    if len(manifest.sized_views) == 1:
        return manifest.buckets
    return set().union(*(shard.view_buckets for shard in manifest.shards))


def group_rows(labels: np.ndarray) -> list[np.ndarray]:
    """The rows of each label, from 0 to the highest."""
    order = np.argsort(labels.astype(np.min_scalar_type(labels.max())), kind="stable")
    return np.split(order, np.bincount(labels).cumsum()[:-1])


@dataclass(frozen=True)
class Bucketing:
    """A bucket's name lists the sizes of `views`. `places` says where each stands among the sizes that are stored.

    With `lengths`, a clip counts as so long as `cut_length` says, so all that are cut to one length share a bucket.
    """

    views: tuple[str, ...] = (MAIN,)
    places: tuple[int, ...] = (0,)
    lengths: tuple[int, ...] = ()

    @classmethod
    def by(cls, manifest: Manifest, views: Sequence[str], lengths: Sequence[int]) -> "Bucketing":
        return cls(tuple(views), tuple(map(manifest.sized_views.index, views)), tuple(lengths))

    @classmethod
    def for_views(cls, manifest: Manifest, read: Collection[str], lengths: Sequence[int]) -> "Bucketing":
        """The main view's buckets serve if they group the samples in the same way, so that both give one order."""
        own = cls.by(manifest, [view for view in manifest.sized_views if view in read], lengths)
        main = cls.by(manifest, [MAIN], lengths)
        if own == main or (main.serves(own, manifest) and own.serves(main, manifest)):
            return main
        return own

    def serves(self, wanted: "Bucketing", manifest: Manifest) -> bool:
        """Whether the samples of each of its buckets may share a batch by the wanted rule too."""
        pairs = {(self._name(sizes), wanted._name(sizes)) for sizes in _all_sizes(manifest)}
        return len(pairs) == len(dict(pairs))

    def _as_cut(self, size: str) -> str:
        if not self.lengths:
            return size
        width, height, frames = sides_of(bucket_shape(size))
        return bucket_name((width, height, cut_length(frames, self.lengths)))

    def _name(self, sizes: str) -> str:
        each = sizes.split()
        return " ".join(self._as_cut(each[place]) for place in self.places)

    def bucket_of(self, gap: Gap) -> str:
        return " ".join(self._as_cut(gap.sizes[view]) for view in self.views)

    def counts(self, shard: Shard, repeats: bool) -> Mapping[str, int]:
        """The shard's samples in each bucket. With `repeats`, each counts as often as it repeats."""
        showings = shard.showings if repeats else {}
        if self.places == (0,) and not (showings or self.lengths):
            return shard.buckets
        counts = Counter[str]()
        for sizes, count in (showings or shard.view_buckets or shard.buckets).items():
            counts[self._name(sizes)] += count
        return counts

    def rows(self, sizes: np.ndarray) -> dict[str, np.ndarray]:
        """The rows of each of a shard's buckets, from the `[sample, view, side]` of its index."""
        sizes, labels = sizes[:, list(self.places)], np.zeros(len(sizes), np.int64)
        if self.lengths:  # `sizes` is a copy by now
            as_cut = np.array([cut_length(frames, self.lengths) for frames in range(sizes[..., 2].max(initial=0) + 1)])
            sizes[..., 2] = as_cut[sizes[..., 2]]
        for widths, heights, frames in sizes.transpose(1, 2, 0):
            codes = (labels << _SIDE_BITS | widths) << _SIDE_BITS | heights
            labels = np.searchsorted(np.unique(codes), codes)
            if frames.max() > 1:
                codes = labels << _SIDE_BITS | frames
                labels = np.searchsorted(np.unique(codes), codes)
        return {" ".join(map(bucket_name, sizes[rows[0]].tolist())): rows for rows in group_rows(labels)}
