"""Reads the samples that a batch picks. This is all that a local dataset needs; streaming.py adds to it."""

import logging
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from wdsprep.dataset.codecs.members import Fetched
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.remote.parallel import in_parallel
from wdsprep.dataset.shard_reader import ShardReader
from wdsprep.dataset.tar_reader import TarReader
from wdsprep.loader.order.bucketing import Bucketing
from wdsprep.loader.order.passes import Pick

_INDEXING_THREADS = 4

_log = logging.getLogger(__name__)


class Samples:
    """Of one dataset. `names` are all the columns that any batch may read."""

    def __init__(self, reader: Reader, bucketing: Bucketing, names: Collection[str]) -> None:
        self.reader, self.bucketing, self.names = reader, bucketing, names
        self._has_one_bucket = [len(entry.view_buckets or entry.buckets) == 1 for entry in reader.shards]
        self._has_announced = False
        # The rows of each bucket, for as long as the reader keeps the shard's index.
        self._rows = weakref.WeakKeyDictionary[ShardReader, dict[str, np.ndarray]]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Samples, (self.reader, self.bucketing, self.names)

    def locate(self, bucket: str, pick: Pick) -> tuple[ShardReader, int]:
        """The pick's shard, and its row among all the samples there."""
        shard = self.reader.shard(pick.shard)
        if self._has_one_bucket[pick.shard]:
            return shard, pick.nth
        if shard not in self._rows:
            self._rows[shard] = self.bucketing.rows(shard.record, shard.sizes)
        return shard, self._rows[shard][bucket][pick.nth]

    def unindexed(self, numbers: Iterable[int]) -> list[TarReader]:
        """The tars of these shards whose indexes are needed, and not loaded."""
        shards = map(self.reader.shard, numbers)
        return [tar for shard in shards if not shard.index_bytes for tar in shard.tars_for(self.names)]

    def _rebuild_indexes(self, tars: Sequence[TarReader]) -> None:
        """Each takes a pass over its tar, so several are made at once and the user is told."""
        activity = f"indexing shards of {self.reader.url}"
        if not self._has_announced:
            self._has_announced = True
            _log.warning("wdsprep: %s, which have no index; the cache %s keeps it", activity, self.reader.files.cache)
        in_parallel(TarReader.load_index_in_a_thread, tars, _INDEXING_THREADS, activity)

    def read_batch(
        self, bucket: str, picks: Sequence[Pick], names: Sequence[tuple[str, ...]]
    ) -> list[tuple[str, Sequence[Fetched]]]:
        """`names` has the columns to read for each pick."""
        lacking = [tar for tar in self.unindexed(dict.fromkeys(pick[0] for pick in picks)) if not tar.find_index()]
        if lacking:
            self._rebuild_indexes(lacking)
        samples = []
        for pick, wanted in zip(picks, names, strict=True):
            shard, row = self.locate(bucket, pick)
            samples.append(shard.read_for_batch(row, wanted))
        return samples
