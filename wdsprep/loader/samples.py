"""Reads the samples that a batch picks. This is all that a local dataset needs; streaming.py adds to it."""

import logging
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from wdsprep.dataset.reader import Reader
from wdsprep.dataset.remote.parallel import in_parallel
from wdsprep.dataset.shard_reader import RawBatch, ShardReader, read_batch
from wdsprep.dataset.tar_reader import TarReader
from wdsprep.loader.order.bucketing import Bucketing
from wdsprep.loader.order.passes import Picks

_INDEXING_THREADS = 4
_EVERY_ROW = range(2**62)

_log = logging.getLogger(__name__)


class Samples:
    """Of one dataset. `names` are all the columns that any batch may read."""

    def __init__(self, reader: Reader, bucketing: Bucketing, names: Collection[str]) -> None:
        self.reader, self.bucketing, self.names = reader, bucketing, names
        self._is_plain = [len(x.view_buckets or x.buckets) == 1 and not x.showings for x in reader.shards]
        self._has_announced = False
        # The rows of each bucket, for as long as the reader keeps the shard's index.
        self._rows = weakref.WeakKeyDictionary[ShardReader, dict[str, np.ndarray]]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Samples, (self.reader, self.bucketing, self.names)

    def _rows_of(self, number: int, shard: ShardReader, bucket: str) -> Sequence[int] | np.ndarray:
        """Where the shard's samples of that bucket stand among all its samples."""
        if self._is_plain[number]:  # it has one bucket, and no repeats
            return _EVERY_ROW
        if shard not in self._rows:
            self._rows[shard] = self.bucketing.rows(shard.record, shard.sizes, shard.repeats)
        return self._rows[shard][bucket]

    def locate(self, bucket: str, picks: Picks, at: int) -> tuple[ShardReader, int]:
        """The shard of one of the picks, and its row there."""
        shard = self.reader.shard(number := picks.shards[at])
        return shard, self._rows_of(number, shard, bucket)[picks.nths[at]]

    def unindexed(self, shards: Iterable[ShardReader]) -> list[TarReader]:
        """The tars of those shards that have not been read from yet."""
        return [tar for shard in shards if not shard.tars[0].loaded_index for tar in shard.tars_for(self.names)]

    def _rebuild_indexes(self, tars: Sequence[TarReader]) -> None:
        """Each takes a pass over its tar, so several are made at once and the user is told."""
        activity = f"indexing shards of {self.reader.url}"
        if not self._has_announced:
            self._has_announced = True
            _log.warning("wdsprep: %s, which have no index; the cache %s keeps it", activity, self.reader.files.cache)
        in_parallel(TarReader.load_index_in_a_thread, tars, _INDEXING_THREADS, activity)

    def read_batch(self, bucket: str, picks: Picks, names: Sequence[tuple[str, ...]]) -> RawBatch:
        """`names` has the columns to read for each pick."""
        by_number = {number: self.reader.shard(number) for number in set(picks.shards)}
        if lacking := [tar for tar in self.unindexed(by_number.values()) if not tar.find_index()]:
            self._rebuild_indexes(lacking)
        rows = picks.nths
        if not all(self._is_plain[number] for number in by_number):
            rows_of = {number: self._rows_of(number, shard, bucket) for number, shard in by_number.items()}
            rows = [rows_of[number][nth] for number, nth in zip(picks.shards, picks.nths, strict=True)]
        return read_batch(self.reader.files, [by_number[number] for number in picks.shards], rows, names)
