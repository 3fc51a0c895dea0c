"""Which samples make which batch of an epoch: a pure function of the manifest's counts and a seed.

The shards are shuffled and cut into windows. Each bucket's samples form one stream, window after window,
shuffled within each, and every `batch_size` of them make a batch. A batch belongs to the window in which
it ends, and a window's batches are shuffled too. Each rank takes an equal, unbroken run of the result,
so it touches few windows. Memory holds one window, and a few numbers per shard.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

MAX_WINDOW_SHARDS = 256


class Pick(NamedTuple):
    shard: int
    nth: int  # among the shard's samples of this bucket
    stray: bool  # left over from an earlier window


class Order:
    def __init__(
        self, shards: Sequence[Mapping[str, int]], batch_size: int, window: int, seed: Sequence[int] | None
    ) -> None:
        """`shards` holds each one's samples by bucket, and `window` counts shards. Only a seed shuffles."""
        self.buckets = sorted({bucket for shard in shards for bucket in shard})
        self._shards, self._batch_size, self._seed = shards, batch_size, seed
        order = self._permutation(len(shards), 0)
        self._windows = [order[start : start + window] for start in range(0, len(shards), window)]
        counts = [[0] * len(self.buckets), *(self._counts(members).sum(0) for members in self._windows)]
        self._streams = np.cumsum(counts, 0)  # [window, bucket]: where the window starts in the bucket's stream
        self._first_batches = (self._streams // batch_size).sum(1)
        self._batches = functools.lru_cache(2)(self._list_batches)
        self._samples = functools.lru_cache(2 * len(self.buckets))(self._list_samples)

    def __len__(self) -> int:
        return int(self._first_batches[-1])

    def _permutation(self, count: int, *stream: int) -> np.ndarray:
        if self._seed is None:
            return np.arange(count)
        # Sorting a bit generator's raw output, because numpy promises that to stay the same, and not `permutation`.
        return np.argsort(np.random.PCG64([*self._seed, *stream]).random_raw(count), kind="stable")

    def _counts(self, members: np.ndarray) -> np.ndarray:
        return np.array([[self._shards[shard].get(name, 0) for name in self.buckets] for shard in members])

    def _list_batches(self, window: int) -> np.ndarray:
        """Rows of bucket, and number among the bucket's batches."""
        first, last = self._streams[window : window + 2] // self._batch_size
        rows = np.array(
            [np.repeat(np.arange(len(first)), last - first), np.concatenate(list(map(np.arange, first, last)))]
        )
        return rows.T[self._permutation(rows.shape[1], 1, window)]

    def _list_samples(self, window: int, bucket: int) -> tuple[np.ndarray, np.ndarray]:
        counts = [self._shards[shard].get(self.buckets[bucket], 0) for shard in self._windows[window]]
        return self._permutation(sum(counts), 2, window, bucket), np.cumsum([0, *counts])

    def batch(self, number: int) -> tuple[str, list[Pick]]:
        home = int(np.searchsorted(self._first_batches, number, "right")) - 1
        bucket, nth = self._batches(home)[number - self._first_batches[home]].tolist()
        positions = np.arange(nth * self._batch_size, (nth + 1) * self._batch_size)
        windows = np.searchsorted(self._streams[:, bucket], positions, "right") - 1
        picks = []
        for window in np.unique(windows).tolist():
            order, starts = self._samples(window, bucket)
            samples = order[positions[windows == window] - self._streams[window, bucket]]
            members = np.searchsorted(starts, samples, "right") - 1
            shards, ranks = self._windows[window][members].tolist(), (samples - starts[members]).tolist()
            picks += [Pick(shard, rank, window != home) for shard, rank in zip(shards, ranks, strict=True)]
        return self.buckets[bucket], picks
