"""Which samples make which batch in one pass over a dataset: a pure function of its census and a seed.

The shards are shuffled and cut into windows. Each bucket's samples form one stream, window after window,
shuffled within each, and every `batch_size` of them make a batch. A batch belongs to the window in which
it ends, and a window's batches are shuffled too. So an unbroken run of batches touches few windows.
Memory holds one window, and a few numbers for each shard and bucket.
"""

import bisect
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wdsprep.loader.order.census import Census

MAX_WINDOW_SHARDS = 256
_PLAIN_SORT_UP_TO = 512


@dataclass(slots=True)
class Picks:
    """The samples of one batch."""

    shards: list[int]  # of each sample
    nths: list[int]  # its number among that shard's samples of the batch's bucket
    strays: set[int]  # the shards that lie in another window than the batch
    fillers: int = 0  # so many samples at the end only fill a short batch, and have their own turns elsewhere

    def __len__(self) -> int:
        return len(self.shards)


class Arcs(NamedTuple):
    """The part of each bucket's ring that a pass takes. It may be more than one round."""

    starts: np.ndarray
    batches: np.ndarray


def random_bits(count: int, seed: Sequence[int]) -> np.ndarray:
    """A bit generator's raw output, because numpy promises that to stay the same, and no other random numbers."""
    return np.random.PCG64(list(seed)).random_raw(count)


def permutation(count: int, seed: Sequence[int]) -> np.ndarray:
    """The order that sorts `random_bits`.

    A sort is many times as fast as an argsort, so each number carries its index in its lowest bits. Where that makes
    neighbours tie, their whole numbers decide.
    """
    bits = random_bits(count, seed)
    if count <= _PLAIN_SORT_UP_TO:
        return np.argsort(bits, kind="stable")
    low = np.uint64(2 ** count.bit_length() - 1)
    tagged = np.sort(bits & ~low | np.arange(count, dtype=np.uint64))
    order = (tagged & low).view(np.int64)
    ties = np.flatnonzero(tagged[1:] ^ tagged[:-1] <= low)
    if len(ties):
        tied = np.unique(np.concatenate([ties, ties + 1]))
        order[tied] = order[tied][np.argsort(bits[order[tied]], kind="stable")]
    return order


def count_batches(census: Census, batch_size: int, fill: bool) -> np.ndarray:
    """For each bucket. With `fill`, the samples that are left at its end make a batch too."""
    return -(-census.totals // batch_size) if fill else census.totals // batch_size


class Order:
    def __init__(
        self,
        census: Census,
        batch_size: int,
        window: int,
        seed: Sequence[int] | None,
        fill: bool = False,
        arcs: Arcs | None = None,
    ) -> None:
        """`window` counts shards. Only a seed shuffles.

        With `arcs`, a bucket's stream has the whole batches of its arc's first round. Any further batch is the next
        stretch of the ring, so it holds no sample twice unless the bucket is smaller than a batch.
        """
        self.buckets = census.buckets
        self._census, self._batch_size, self._seed, self._arcs = census, batch_size, seed, arcs
        batches, counts, firsts = count_batches(census, batch_size, fill), census.count, np.zeros_like(census.count)
        if arcs:
            counts, firsts = census.cut(arcs.starts, np.minimum(arcs.batches, batches) * batch_size)
            batches = arcs.batches

        shards = census.shards[self._permutation(len(census.shards), 0)]
        self._windows = [shards[start : start + window] for start in range(0, len(shards), window)]
        self._turns = np.zeros(shards.max(initial=0) + 1, np.int64)  # of each shard: its place among the shuffled ones
        self._turns[shards] = np.arange(len(shards))
        self._window = window
        self._lay_out(counts, firsts, batches)
        self._batches = functools.lru_cache(2)(self._list_batches)
        self._samples = functools.lru_cache(2 * len(self.buckets))(self._list_samples)

    def _lay_out(self, counts: np.ndarray, firsts: np.ndarray, batches: np.ndarray) -> None:
        """Sorts the census's entries into their streams. The tables are `[window, bucket]`, with a row for the end."""
        census, windows = self._census, len(self._windows)
        turns = self._turns[census.shard]
        order = np.lexsort((turns, census.bucket))
        self._entries = np.array([census.shard, census.count, counts, firsts])[:, order]
        cells = (census.bucket * windows + turns // self._window)[order]
        corners = np.add.outer(np.arange(windows + 1), np.arange(len(self.buckets)) * windows)
        self._first_entries = np.searchsorted(cells, corners)
        before = np.concatenate([[0], counts[order].cumsum()])[self._first_entries]
        self._streams = before - before[0]  # where the window starts in the bucket's stream
        is_past_the_bucket = self._first_entries == self._first_entries[-1]
        self._ended = np.where(is_past_the_bucket, batches, self._streams // self._batch_size)  # before the window
        self._first_batches: list[int] = self._ended.sum(1).tolist()

    def __len__(self) -> int:
        return self._first_batches[-1]

    def _permutation(self, count: int, *stream: int) -> np.ndarray:
        if self._seed is None:
            return np.arange(count)
        return permutation(count, [*self._seed, *stream])

    def _list_batches(self, window: int) -> np.ndarray:
        """Rows of bucket, and number among the bucket's batches."""
        first, last = self._ended[window : window + 2]
        rows = np.array(
            [np.repeat(np.arange(len(first)), last - first), np.concatenate(list(map(np.arange, first, last)))]
        )
        return rows.T[self._permutation(rows.shape[1], 1, window)]

    def _entries_in(self, window: int, bucket: int) -> np.ndarray:
        """Rows of the shards, their samples in the bucket, how many of those the pass takes, and the first of them."""
        first, stop = self._first_entries[window : window + 2, bucket]
        return self._entries[:, first:stop]

    def _list_samples(self, window: int, bucket: int) -> np.ndarray:
        """The window's part of a bucket's stream: a row of shards, and a row of numbers within them."""
        shards, sizes, counts, firsts = self._entries_in(window, bucket).astype(np.int32)
        order = self._permutation(int(counts.sum()), 2, window, bucket)
        entries = np.repeat(np.arange(len(shards), dtype=np.min_scalar_type(len(shards))), counts)[order]
        samples = np.empty((2, len(order)), np.int32)
        samples[0] = shards[entries]
        samples[1] = order - (counts.cumsum() - counts - firsts)[entries]
        for entry in np.flatnonzero(firsts + counts > sizes):  # the arc begins and ends in this one
            samples[1, entries == entry] %= sizes[entry]
        return samples

    def _at(self, bucket: int, positions: np.ndarray) -> np.ndarray:
        """The samples at these positions of a bucket's stream. Those past its end are on the ring."""
        samples = np.empty((2, len(positions)), np.int64)
        windows = np.searchsorted(self._streams[:, bucket], positions, "right") - 1
        for window in np.flatnonzero(np.bincount(windows)).tolist():
            own = windows == window
            if window < len(self._windows):
                samples[:, own] = self._samples(window, bucket)[:, positions[own] - self._streams[window, bucket]]
            else:
                assert self._arcs
                samples[:, own] = self._census.on_ring(bucket, self._arcs.starts[bucket] + positions[own])
        return samples

    def _positions(self, bucket: int, nths: np.ndarray) -> np.ndarray:
        """In a bucket's stream, of the samples of some of its batches, without fillers."""
        positions = np.add.outer(nths * self._batch_size, np.arange(self._batch_size)).ravel()
        return positions if self._arcs else positions[positions < self._streams[-1, bucket]]

    def _unusual_batch(self, home: int, bucket: int, nth: int) -> Picks:
        """One that does not lie within its window's part of the stream."""
        positions = self._positions(bucket, np.array([nth]))
        fillers = self._batch_size - len(positions)
        if fillers:
            # Going backwards from the batch's start, it repeats its own samples only if the bucket has no others.
            filling = (positions[0] - 1 - np.arange(fillers)) % self._streams[-1, bucket]
            filling = filling[np.argsort(np.searchsorted(self._streams[:, bucket], filling, "right"), kind="stable")]
            positions = np.concatenate([positions, filling])
        shards, nths = self._at(bucket, positions)
        strays = shards[self._turns[shards] // self._window != home]
        return Picks(shards.tolist(), nths.tolist(), set(strays.tolist()), fillers)

    def window_of(self, number: int) -> int:
        return bisect.bisect_right(self._first_batches, number) - 1

    def batch(self, number: int) -> tuple[str, Picks]:
        home = self.window_of(number)
        bucket, nth = self._batches(home)[number - self._first_batches[home]].tolist()
        within = nth * self._batch_size - self._streams.item(home, bucket)
        if within >= 0:
            shards, nths = self._samples(home, bucket)[:, within : within + self._batch_size].tolist()
            if len(shards) == self._batch_size:
                return self.buckets[bucket], Picks(shards, nths, set())
        return self.buckets[bucket], self._unusual_batch(home, bucket, nth)

    def _by_bucket(self, window: int, numbers: range) -> Iterator[tuple[int, np.ndarray]]:
        """Those of these batches that belong to the window: each bucket, with their numbers among its batches."""
        first = self._first_batches[window]
        rows = self._batches(window)[max(0, numbers.start - first) : max(0, numbers.stop - first)]
        for bucket in np.flatnonzero(np.bincount(rows[:, 0])).tolist():
            yield bucket, rows[rows[:, 0] == bucket, 1]

    def places_in(self, numbers: range) -> Iterator[np.ndarray]:
        """The census's places of these batches' samples, without fillers, some at a time."""
        if not numbers:
            return
        for window in range(self.window_of(numbers.start), self.window_of(numbers[-1]) + 1):
            for bucket, nths in self._by_bucket(window, numbers):
                yield self._census.places_of(bucket, self._at(bucket, self._positions(bucket, nths)))

    def shards_for(self, window: int, numbers: range) -> list[int]:
        """The window's shards that these batches draw on. If they are shuffled, any of them may be."""
        if window >= len(self._windows):
            return []
        first, stop = self._first_batches[window : window + 2]
        if max(first, numbers.start) >= min(stop, numbers.stop):
            return []
        if self._seed is not None:
            return self._windows[window].tolist()
        needed = list[int]()
        for bucket, nths in self._by_bucket(window, numbers):
            low, high = np.array([nths[0], nths[-1] + 1]) * self._batch_size - self._streams[window, bucket]
            shards, _, counts, _ = self._entries_in(window, bucket)
            ends = counts.cumsum()
            needed += shards[np.maximum(ends - counts, low) < np.minimum(ends, high)].tolist()
        return list(dict.fromkeys(needed))
