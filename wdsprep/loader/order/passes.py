"""Which samples make which batch in one pass over a dataset: a pure function of the manifest's counts and a seed.

The shards are shuffled and cut into windows. Each bucket's samples form one stream, window after window,
shuffled within each, and every `batch_size` of them make a batch. A batch belongs to the window in which
it ends, and a window's batches are shuffled too. So an unbroken run of batches touches few windows.
Memory holds one window, and a few numbers per shard.
"""

import bisect
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

MAX_WINDOW_SHARDS = 256


@dataclass(slots=True)
class Picks:
    """The samples of one batch."""

    shards: list[int]  # of each sample
    nths: list[int]  # its number among that shard's samples of the batch's bucket
    strays: set[int]  # the shards whose samples are left over from an earlier window
    fillers: int = 0  # so many samples at the end only fill a short batch, and have their own turns elsewhere

    def __len__(self) -> int:
        return len(self.shards)


def permutation(count: int, seed: Sequence[int]) -> np.ndarray:
    # Sorting a bit generator's raw output, because numpy promises that to stay the same, and not `permutation`.
    return np.argsort(np.random.PCG64(list(seed)).random_raw(count), kind="stable")


def count_batches(buckets: Mapping[str, int], batch_size: int, every_sample: bool) -> int:
    """The length of an `Order`, from the number of samples in each bucket."""
    if every_sample:
        return sum(-(-count // batch_size) for count in buckets.values())
    return sum(count // batch_size for count in buckets.values())


class Order:
    def __init__(
        self,
        shards: Sequence[Mapping[str, int]],
        batch_size: int,
        window: int,
        seed: Sequence[int] | None,
        every_sample: bool = False,
    ) -> None:
        """`shards` holds each one's samples by bucket, and `window` counts shards. Only a seed shuffles.

        With `every_sample`, the samples that are left at the end of a bucket's stream make a batch too.
        """
        self.buckets = sorted({bucket for shard in shards for bucket in shard})
        self._shards, self._batch_size, self._seed = shards, batch_size, seed
        order = self._permutation(len(shards), 0)
        self._windows = [order[start : start + window] for start in range(0, len(shards), window)]
        counts = [[0] * len(self.buckets), *(self._counts(members).sum(0) for members in self._windows)]
        self._streams = np.cumsum(counts, 0)  # [window, bucket]: where the window starts in the bucket's stream
        self._ended = self._streams // batch_size  # [window, bucket]: how many batches end before the window
        if every_sample:
            self._ended += (self._streams == self._streams[-1]) & (self._streams % batch_size > 0)
        self._first_batches: list[int] = self._ended.sum(1).tolist()
        self._batches = functools.lru_cache(2)(self._list_batches)
        self._samples = functools.lru_cache(2 * len(self.buckets))(self._list_samples)

    def __len__(self) -> int:
        return self._first_batches[-1]

    def _permutation(self, count: int, *stream: int) -> np.ndarray:
        if self._seed is None:
            return np.arange(count)
        return permutation(count, [*self._seed, *stream])

    def _counts(self, members: np.ndarray) -> np.ndarray:
        return np.array([[self._shards[shard].get(name, 0) for name in self.buckets] for shard in members])

    def _list_batches(self, window: int) -> np.ndarray:
        """Rows of bucket, and number among the bucket's batches."""
        first, last = self._ended[window : window + 2]
        rows = np.array(
            [np.repeat(np.arange(len(first)), last - first), np.concatenate(list(map(np.arange, first, last)))]
        )
        return rows.T[self._permutation(rows.shape[1], 1, window)]

    def _starts(self, window: int, bucket: int) -> np.ndarray:
        """Where each of the window's shards begins among its samples of that bucket, before they are shuffled."""
        return np.cumsum([0, *(self._shards[shard].get(self.buckets[bucket], 0) for shard in self._windows[window])])

    def _list_samples(self, window: int, bucket: int) -> np.ndarray:
        """The window's part of a bucket's stream: a row of shards, and a row of numbers within them."""
        starts = self._starts(window, bucket)
        counts, order = np.diff(starts), self._permutation(starts[-1], 2, window, bucket)
        samples = np.empty((2, len(order)), np.int32)
        samples[0] = np.repeat(self._windows[window].astype(np.int32), counts)[order]
        samples[1] = order - np.repeat(starts[:-1].astype(np.int32), counts)[order]
        return samples

    def _add(self, picks: Picks, bucket: int, positions: np.ndarray, home: int) -> None:
        """Adds the samples at these places in a bucket's stream to a batch of the window `home`."""
        windows = np.searchsorted(self._streams[:, bucket], positions, "right") - 1
        for window in sorted(set(windows.tolist())):
            places = positions[windows == window] - self._streams[window, bucket]
            shards, nths = self._samples(window, bucket)[:, places].tolist()
            picks.shards += shards
            picks.nths += nths
            if window != home:
                picks.strays.update(shards)

    def window_of(self, number: int) -> int:
        return bisect.bisect_right(self._first_batches, number) - 1

    def batch(self, number: int) -> tuple[str, Picks]:
        home, picks = self.window_of(number), Picks([], [], set())
        bucket, nth = self._batches(home)[number - self._first_batches[home]].tolist()
        start, total = nth * self._batch_size, self._streams.item(-1, bucket)
        within = start - self._streams.item(home, bucket)
        if within >= 0:  # as nearly always, no sample is left over from an earlier window
            picks.shards, picks.nths = self._samples(home, bucket)[:, within : within + self._batch_size].tolist()
        else:
            self._add(picks, bucket, np.arange(start, min(start + self._batch_size, total)), home)
        picks.fillers = self._batch_size - len(picks)
        if picks.fillers:
            # Going backwards from the batch's start, it repeats its own samples only if the bucket has no others.
            self._add(picks, bucket, (start - 1 - np.arange(picks.fillers)) % total, home)
        return self.buckets[bucket], picks

    def shards_for(self, window: int, numbers: range) -> list[int]:
        """The window's shards that these batches draw on. If they are shuffled, any of them may be."""
        if window >= len(self._windows):
            return []
        first, stop = self._first_batches[window : window + 2]
        start, stop = max(first, numbers.start), min(stop, numbers.stop)
        if start >= stop:
            return []
        if self._seed is not None:
            return self._windows[window].tolist()
        rows, members = self._batches(window)[start - first : stop - first], list[int]()
        for bucket in np.unique(rows[:, 0]).tolist():
            nths = rows[rows[:, 0] == bucket, 1]
            low, high = np.array([nths[0], nths[-1] + 1]) * self._batch_size - self._streams[window, bucket]
            starts = self._starts(window, bucket)
            members += np.flatnonzero(np.maximum(starts[:-1], low) < np.minimum(starts[1:], high)).tolist()
        return self._windows[window][list(dict.fromkeys(members))].tolist()
