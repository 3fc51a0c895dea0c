"""Reads the batches of a remote dataset, and keeps the downloads ahead of them.

The shards of the current window and the next are fetched in the background. A shuffled batch draws on the whole
window, so while more than a few of its shards are missing, their samples are read by range. So are the few samples
that are left over from an earlier window. That is never done on a server that has a quota of requests.
"""

import logging
import math
import time
from collections.abc import Collection, Iterable, Sequence

import torch

from wdsprep.dataset.manifest import TarRecord, columns_by_tar
from wdsprep.dataset.remote.cache import CachedFiles
from wdsprep.dataset.remote.downloads import Downloads
from wdsprep.dataset.remote.parallel import in_parallel
from wdsprep.dataset.shard_reader import RawBatch, RawSample
from wdsprep.dataset.tar_reader import TarReader
from wdsprep.loader.order.passes import Order, Picks
from wdsprep.loader.samples import Samples

_DOWNLOADS = 8  # at once, for all the workers of a Loader together
_SMALL_REQUESTS = 16  # at once
_FEW_SHARDS = 8  # a batch waits for this many
_REPORT_SECONDS = 10.0

_log = logging.getLogger(__name__)


class Stream:
    """One process's reader of one dataset. `names` are the columns, and `room` is its rank's bytes of the cache."""

    def __init__(self, samples: Samples, names: Collection[str], room: int, workers: int, shuffle: bool) -> None:
        reader, files = samples.reader, samples.reader.files
        assert isinstance(files, CachedFiles)
        self._samples, self._entries, self._files, self._room = samples, reader.shards, files, room
        by_tar = columns_by_tar(reader.columns, reader.manifest.groups)
        self._groups = [group for group, own in by_tar.items() if any(x.name in names for x in own)]
        self._names = names
        self._worker, self._workers = 0, max(1, workers)
        info = torch.utils.data.get_worker_info()
        if workers and info:
            self._worker = info.id
        self._threads = math.ceil(_DOWNLOADS / self._workers)
        self._downloads = Downloads(files, self._threads)
        self._is_shuffled, self._gives_ranges = shuffle, True
        self._window: tuple[Order, int, int] | None = None
        self._upcoming: list[int] = []  # the shards of this window and the next, as far as there is room for them
        self._missing: list[int] = []  # those of this window among them that have not arrived
        self._is_queued, self._awaited, self._next_report = True, 0, 0.0

    def _tars(self, shards: Iterable[int]) -> list[TarRecord]:
        """Only those with columns that are read."""
        return [self._entries[shard].tar(group) for shard in shards for group in self._groups]

    def _fitting(self, shards: Iterable[int]) -> list[int]:
        fitting, size = [], 0
        for shard in shards:
            size += sum(tar.bytes for tar in self._tars([shard]))
            if size > self._room:
                break
            fitting.append(shard)
        return fitting

    def expect(self, samples: Samples, order: Order, numbers: range) -> None:
        """Says which batches this rank reads next. The first of them is about to be read."""
        self._samples, window = samples, order.window_of(numbers.start)
        if self._window == (order, window, numbers.stop):
            return
        self._window = order, window, numbers.stop
        current = order.shards_for(window, numbers)
        self._upcoming = self._fitting(current + order.shards_for(window + 1, numbers))
        self._missing = self._lacking(self._upcoming[: len(current)])
        self._is_queued, self._awaited = False, len(self._missing)

    def _lacking(self, shards: Iterable[int]) -> list[int]:
        return [shard for shard in shards if not all(map(self._files.is_cached, self._tars([shard])))]

    def _queue_upcoming(self) -> None:
        if not self._is_queued:
            self._is_queued = True
            self._downloads.replace_queue(self._tars(self._lacking(self._upcoming[self._worker :: self._workers])))

    def _fetch_indexes(self, shards: Iterable[int]) -> bool:
        """False if one of them must be rebuilt from its tar."""
        activity = f"fetching indexes from {self._files.url}"
        tars = [
            tar for x in shards for tar in self._samples.reader.shard(x).tars_for(self._names) if not tar.loaded_index
        ]
        return all(in_parallel(TarReader.find_index, tars, _SMALL_REQUESTS, activity))

    def _wait_for(self, shards: Sequence[int]) -> None:
        if lacking := self._tars(self._lacking(shards)):
            self._downloads.hand_over(lacking)
            self._files.prefetch(lacking, self._threads)
        self._fetch_indexes(shards)

    def _report(self) -> None:
        if self._worker == 0 and time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _REPORT_SECONDS
            _log.warning(
                "wdsprep: fetching shards of %s into %s: %d of %d done; until then, samples are read one by one",
                self._files.url,
                self._files.cache,
                self._awaited - len(self._missing),
                self._awaited,
            )

    def _not_worth_a_wait(self, picks: Picks) -> set[int]:
        """The shards whose samples are better read by range."""
        if not self._gives_ranges or self._files.quota.applies():
            return set()
        shards = set(self._lacking(picks.strays))
        if self._is_shuffled and len(self._missing) > _FEW_SHARDS:  # without shuffling, a batch needs few shards
            self._queue_upcoming()
            self._report()
            failed = self._downloads.failed
            shards |= {x for x in self._missing if not any(tar.name in failed for tar in self._tars([x]))}
        return shards

    def _read_by_range(self, bucket: str, picks: Picks, names: Sequence[Sequence[str]]) -> dict[int, RawSample]:
        """The samples that were read so, by their places in the batch."""
        shards = self._not_worth_a_wait(picks)
        places = [at for at, shard in enumerate(picks.shards) if shard in shards]
        samples = {}
        if self._fetch_indexes(sorted({picks.shards[at] for at in places})):
            wanted = [(*self._samples.locate(bucket, picks, at), names[at]) for at in places]
            activity = f"reading samples from {self._files.url}"
            found = in_parallel(lambda x: x[0].read_by_range(x[1], x[2]), wanted, _SMALL_REQUESTS, activity)
            samples = {at: sample for at, sample in zip(places, found, strict=True) if sample}
        if len(samples) < len(places):
            self._gives_ranges = False
            _log.warning("wdsprep: %s gives no single samples, so batches wait for whole shards", self._files.url)
        return samples

    def read_batch(self, bucket: str, picks: Picks, names: Sequence[Sequence[str]]) -> RawBatch:
        self._missing = self._lacking(self._missing)
        samples = self._read_by_range(bucket, picks, names)
        rest = [at for at in range(len(picks)) if at not in samples]
        self._wait_for(list(dict.fromkeys(picks.shards[at] for at in rest)))
        self._queue_upcoming()  # only now, so that a waiting batch has the network to itself
        for at in rest:
            shard, row = self._samples.locate(bucket, picks, at)
            samples[at] = shard.read(row, names[at])
        keys, members = zip(*(samples[at] for at in range(len(picks))), strict=True)
        return RawBatch(list(keys), list(map(list, zip(*members, strict=True))))

    def pause(self) -> None:
        """Starts no more downloads until the next batch is asked for."""
        self._downloads.replace_queue([])
        self._window = None
