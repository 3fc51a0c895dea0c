"""One dataset's samples as an order sees them: by shard and bucket, each as often as it comes."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from wdsprep.dataset.columns import sized_columns
from wdsprep.dataset.reader import Reader
from wdsprep.loader.order.bucketing import Bucketing, group_rows
from wdsprep.loader.order.census import Census
from wdsprep.loader.order.passes import MAX_WINDOW_SHARDS
from wdsprep.loader.rosters.indexes import with_indexes
from wdsprep.loader.rosters.packing import Packed, pack
from wdsprep.loader.rosters.versions import fingerprint, shards_after

ByShard = Mapping[int, np.ndarray]  # a number for each row, of some shards

_MOST_LABELS = 1_000_000


def _in_rounds(rows: np.ndarray, showings: np.ndarray) -> np.ndarray:
    """Each row as often as it comes: all of them once, and then those that come again. So neighbours differ."""
    counts = showings[rows].astype(np.int64)
    rows = np.repeat(rows, counts)
    if counts.max(initial=0) <= 1:
        return rows
    rounds = np.arange(len(rows)) - np.repeat(counts.cumsum() - counts, counts)
    return rows[np.argsort(rounds, kind="stable")]


class Roster:
    """Shards and rows are numbered as they were after the first `drops` drops, which by default is as they are.

    `subset` says how often each row comes, in the shards where that is not as stored.
    `labels` gives each row's bucket, in place of sizes that the dataset no longer has.
    """

    def __init__(
        self,
        reader: Reader,
        bucketing: Bucketing,
        repeats: bool,
        subset: ByShard,
        drops: int | None = None,
        labels: ByShard | None = None,
    ) -> None:
        self.reader, self.bucketing, self.repeats, self.subset, self._labels = (
            reader,
            bucketing,
            repeats,
            subset,
            labels,
        )
        self.drops = len(reader.manifest.drops) if drops is None else drops
        self.shards = shards_after(reader.manifest, self.drops)
        self._stored = [self._stored_counts(number) for number in range(len(self.shards))]

    @property
    def is_by_labels(self) -> bool:
        return self._labels is not None

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.shards)

    def _stored_counts(self, number: int) -> Mapping[str, int]:
        past, counts = self.shards[number], dict[str, int]()
        if past.number is not None:
            counts = dict(self.bucketing.counts(self.reader.shards[past.number], self.repeats))
        for gap in past.gaps.values():
            bucket = self.bucketing.bucket_of(gap)
            counts[bucket] = counts.get(bucket, 0) + (gap.repeats if self.repeats else 1)
        return counts

    def _has_repeats(self, number: int) -> bool:
        return sum(self._stored[number].values()) > self.shards[number].samples

    def is_plain(self, number: int) -> bool:
        """Whether a sample's number in its bucket is its row."""
        return len(self._stored[number]) == 1 and number not in self.subset and not self._has_repeats(number)

    def each(self, numbers: Sequence[int]) -> Iterator[int]:
        """Those shards in turn, with the indexes that `rows` needs of them fetched ahead."""
        sized = [column.name for column in sized_columns(self.reader.columns.values())]
        needed = [self.shards[x].number if len(self._stored[x]) > 1 else None for x in numbers]
        return (numbers[at] for at in with_indexes(self.reader, needed, sized))

    def showings(self, number: int) -> np.ndarray:
        """How often each of a shard's rows comes."""
        if number in self.subset:
            return self.subset[number]
        past = self.shards[number]
        if not self._has_repeats(number):
            return np.ones(past.samples, np.uint8)
        showings = np.ones(past.samples, np.int64)
        if past.number is not None and (stored := self.reader.shard(past.number).repeats) is not None:
            showings[past.kept] = stored
        showings[list(past.gaps)] = [gap.repeats for gap in past.gaps.values()]
        return showings

    def _rows_once(self, number: int) -> dict[str, np.ndarray]:
        past, rows = self.shards[number], dict[str, np.ndarray]()
        if self._labels is not None:
            return {f"{label:09d}": own for label, own in enumerate(group_rows(self._labels[number])) if len(own)}
        if len(self._stored[number]) == 1:
            return dict.fromkeys(self._stored[number], np.arange(past.samples))
        if past.number is not None:
            rows = self.bucketing.rows(self.reader.shard(past.number).sizes)
        if not past.gaps:
            return rows
        kept = past.kept
        lists = {bucket: kept[own].tolist() for bucket, own in rows.items()}
        for row, gap in past.gaps.items():
            lists.setdefault(self.bucketing.bucket_of(gap), []).append(row)
        return {bucket: np.sort(own) for bucket, own in lists.items()}

    def rows(self, number: int) -> dict[str, np.ndarray]:
        """For each of a shard's buckets, the row of its first sample, of its second, and so on."""
        rows = self._rows_once(number)
        if number not in self.subset and not self._has_repeats(number):
            return rows
        showings = self.showings(number)
        return {bucket: _in_rounds(own, showings) for bucket, own in rows.items()}

    @functools.cached_property
    def census(self) -> Census:
        """It takes only the manifest, but for the shards that have several buckets and come in part."""
        counts = [Counter[str]() if number in self.subset else own for number, own in enumerate(self._stored)]
        to_count = sorted(self._labels or [number for number, own in self.subset.items() if own.any()])
        for number in self.each(to_count):
            showings = self.showings(number)
            counts[number] = {bucket: int(showings[own].sum()) for bucket, own in self._rows_once(number).items()}
        return Census(counts)

    @functools.cached_property
    def packed_subset(self) -> Packed:
        return pack(self.subset)

    def _label_rows(self, number: int, labels: Mapping[str, int]) -> np.ndarray:
        found = np.zeros(self.shards[number].samples, np.int64)
        for bucket, rows in self._rows_once(number).items():
            found[rows] = labels.get(bucket, 0)  # a bucket is in the census unless none of its samples comes
        return found

    @functools.cached_property
    def packed_labels(self) -> Packed:
        """Each row's bucket, for a state to outlive the views that decide it. The main view's sizes always stay.

        That takes every index, so it is only done for a dataset that training reads as one window anyway.
        """
        shards = self.reader.shards
        is_small = len(shards) <= MAX_WINDOW_SHARDS and self.reader.manifest.samples <= _MOST_LABELS
        if any(self.bucketing.places) and is_small and all(shard.index_digest for shard in shards):
            labels = {bucket: label for label, bucket in enumerate(self.census.buckets)}
            with contextlib.suppress(OSError):  # a state must still be had when the dataset has just changed
                return pack({number: self._label_rows(number, labels) for number in self.each(range(len(shards)))})
        return []
