"""Reads the samples that a batch picks. This is all that a local dataset needs; streaming.py adds to it."""

import logging
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from wdsprep.dataset.remote.parallel import in_parallel
from wdsprep.dataset.shard_reader import RawBatch, ShardReader, read_batch
from wdsprep.dataset.tar_reader import TarReader
from wdsprep.loader.order.passes import Picks
from wdsprep.loader.rosters.roster import Roster

_INDEXING_THREADS = 4
_EVERY_ROW = range(2**62)

_log = logging.getLogger(__name__)


def unindexed(shards: Iterable[ShardReader], names: Collection[str]) -> list[TarReader]:
    """The tars with these columns, of those shards that have not been read from yet."""
    return [tar for shard in shards if not shard.tars[0].loaded_index for tar in shard.tars_for(names)]


class Samples:
    """Those of a roster that has today's shards."""

    def __init__(self, roster: Roster) -> None:
        self.reader, self._roster = roster.reader, roster
        self._plain = {number for number in range(len(roster.shards)) if roster.is_plain(number)}
        self._has_announced = False
        # The rows of each bucket, for as long as the reader keeps the shard's index.
        self._rows = weakref.WeakKeyDictionary[ShardReader, dict[str, memoryview]]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Samples, (self._roster,)

    def _rows_of(self, number: int, shard: ShardReader, bucket: str) -> Sequence[int]:
        """Where the shard's samples of that bucket stand among all its samples."""
        if number in self._plain:
            return _EVERY_ROW
        rows = self._rows.get(shard)
        if rows is None:  # a view of an array gives plain ints, and several times as fast
            rows = self._rows[shard] = {name: own.data for name, own in self._roster.rows(number).items()}
        return rows[bucket]

    def locate(self, bucket: str, picks: Picks, at: int) -> tuple[ShardReader, int]:
        """The shard of one of the picks, and its row there."""
        shard = self.reader.shard(number := picks.shards[at])
        return shard, self._rows_of(number, shard, bucket)[picks.nths[at]]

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
        if lacking := [tar for tar in unindexed(by_number.values(), names[0]) if not tar.find_index()]:
            self._rebuild_indexes(lacking)
        rows = picks.nths
        if not self._plain.issuperset(by_number):
            rows_of = {number: self._rows_of(number, shard, bucket) for number, shard in by_number.items()}
            rows = [rows_of[number][nth] for number, nth in zip(picks.shards, picks.nths, strict=True)]
        return read_batch(self.reader.files, by_number, picks.shards, rows, names)
