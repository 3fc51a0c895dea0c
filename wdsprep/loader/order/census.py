"""How many samples each shard has in each bucket. That is all that an order must know of a dataset."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence

import numpy as np


class Census:
    """An *entry* is one shard's samples of one bucket. The entries are sorted by bucket, and then by shard.

    That gives every sample a *place*. A bucket's places, read round and round, are its *ring*.
    A sample that repeats counts once for each time.
    """

    def __init__(self, shards: Sequence[Mapping[str, int]]) -> None:
        self.buckets = sorted({name for shard in shards for name, count in shard.items() if count})
        numbers = {name: number for number, name in enumerate(self.buckets)}
        found = [(numbers[name], at, n) for at, shard in enumerate(shards) for name, n in shard.items() if n]
        entries = np.array(found, np.int64).reshape(-1, 3)
        self.bucket, self.shard, self.count = entries[np.argsort(entries[:, 0], kind="stable")].T.copy()
        self.shards = np.flatnonzero(np.bincount(self.shard))  # those that have any sample
        self.places = np.concatenate([[0], self.count.cumsum()])  # where each entry begins, and where the last ends
        self._first_entries = np.searchsorted(self.bucket, np.arange(len(self.buckets) + 1))
        self._first_places = self.places[self._first_entries]
        self.totals = np.diff(self._first_places)  # of each bucket

    def __len__(self) -> int:
        return self.places.item(-1)

    @functools.cached_property
    def digest(self) -> str:
        text = json.dumps([self.buckets, self.bucket.tolist(), self.shard.tolist(), self.count.tolist()])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def on_ring(self, bucket: int, positions: np.ndarray) -> np.ndarray:
        """The samples at these positions of a bucket's ring: a row of shards, and a row of numbers within entries."""
        places = self._first_places[bucket] + positions % self.totals[bucket]
        entries = np.searchsorted(self.places, places, "right") - 1
        return np.array([self.shard[entries], places - self.places[entries]])

    def places_of(self, bucket: int, samples: np.ndarray) -> np.ndarray:
        """`samples` has the two rows that `on_ring` gives."""
        first, stop = self._first_entries[bucket : bucket + 2]
        return self.places[first + np.searchsorted(self.shard[first:stop], samples[0])] + samples[1]

    def cut(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Takes an arc from each ring, of at most one round.

        Gives for each entry how many of its samples lie on the arc, and the number of the first. The others follow
        that one, and go on from the entry's beginning if they reach its end.
        """
        low = self.places[:-1] - self._first_places[self.bucket]
        start, high = starts[self.bucket], low + self.count
        stop = start + lengths[self.bucket]
        before_the_turn = (np.minimum(high, stop) - np.maximum(low, start)).clip(0)
        after_the_turn = (np.minimum(high, stop - self.totals[self.bucket]) - low).clip(0)
        return before_the_turn + after_the_turn, np.where(before_the_turn > 0, (start - low).clip(0), 0)
