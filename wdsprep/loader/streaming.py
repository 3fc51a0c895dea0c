"""Reads the batches of a remote dataset, and keeps the downloads ahead of them.

The shards of the current window and the next are fetched in the background. A shuffled batch draws on the whole
window, so while more than a few of its shards are missing, their samples are read early (see early.py). That is
never done on a server that has a quota of requests (see quota.py).
"""

import logging
import math
import time
from collections.abc import Iterable, Sequence

import torch

from wdsprep.dataset.reader import RawSample, Store
from wdsprep.dataset.remote.cache import CachedFiles
from wdsprep.dataset.remote.downloads import Downloads
from wdsprep.dataset.remote.early import EarlyReads
from wdsprep.loader.order.passes import Order, Pick

_DOWNLOADS = 8  # at once, for all the workers of a Loader together
_FEW_SHARDS = 8  # a batch waits for this many, and then has only checked bytes
_REPORT_SECONDS = 10.0

_log = logging.getLogger(__name__)


class Stream:
    """One process's reader of one dataset. `room` is its rank's part of the cache, in bytes."""

    def __init__(self, store: Store, room: int, workers: int, shuffle: bool) -> None:
        files = store.files
        assert isinstance(files, CachedFiles)
        self._store, self._files, self._room = store, files, room
        self._worker, self._workers = 0, max(1, workers)
        info = torch.utils.data.get_worker_info()
        if workers and info:
            self._worker = info.id
        self._threads = math.ceil(_DOWNLOADS / self._workers)
        self._downloads, self._early = Downloads(files, self._threads), EarlyReads(store, files)
        self._may_read_early = shuffle  # without shuffling, a batch needs few shards anyway
        self._window: tuple[Order, int, int] | None = None
        self._upcoming: list[int] = []  # the shards of this window and the next, as far as there is room for them
        self._missing: list[int] = []  # those of this window among them that have not arrived
        self._is_queued, self._awaited, self._next_report = True, 0, 0.0

    def _fitting(self, shards: Iterable[int]) -> list[int]:
        fitting, size = [], 0
        for shard in shards:
            size += self._store.shards[shard].bytes
            if size > self._room:
                break
            fitting.append(shard)
        return fitting

    def expect(self, order: Order, numbers: range) -> None:
        """Says which batches this rank reads next. The first of them is about to be read."""
        window = order.window_of(numbers.start)
        if self._window == (order, window, numbers.stop):
            return
        self._window = order, window, numbers.stop
        current = order.shards_for(window, numbers)
        self._upcoming = self._fitting(current + order.shards_for(window + 1, numbers))
        self._missing = self._lacking(self._upcoming[: len(current)])
        self._is_queued, self._awaited = False, len(self._missing)
        self._confirm(self._early.unconfirmed.keys() - set(current))

    def _lacking(self, shards: Iterable[int]) -> list[int]:
        return [shard for shard in shards if not self._files.is_cached(self._store.shards[shard])]

    def _queue_upcoming(self) -> None:
        if not self._is_queued:
            self._is_queued = True
            own = self._lacking(self._upcoming[self._worker :: self._workers])
            self._downloads.replace_queue([self._store.shards[shard] for shard in own])

    def _wait_for(self, shards: Sequence[int]) -> None:
        lacking = self._lacking(shards)
        if lacking:
            self._downloads.hand_over([self._store.shards[shard] for shard in lacking])
        self._store.prefetch(shards, self._threads)

    def _confirm(self, shards: Iterable[int]) -> None:
        shards = sorted(shards)
        if shards:
            self._wait_for(shards)
            self._early.confirm(shards)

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

    def _read_early(self, bucket: str, picks: Sequence[Pick], names: Sequence[Sequence[str]]) -> dict[int, RawSample]:
        """The samples that were read early, by their places in the batch."""
        if not self._may_read_early or len(self._missing) <= _FEW_SHARDS or self._files.quota.applies():
            return {}
        self._queue_upcoming()
        self._report()
        coming = {shard for shard in self._missing if self._store.shards[shard].name not in self._downloads.failed}
        early = {at: pick for at, pick in enumerate(picks) if pick.shard in coming}
        samples = None
        if self._early.fetch_tables(sorted({pick.shard for pick in early.values()})):
            rows = {at: self._store.row(pick.shard, bucket, pick.nth) for at, pick in early.items()}
            samples = self._early.read([(pick.shard, rows[at], names[at]) for at, pick in early.items()])
        if samples is None:
            self._may_read_early = False
            _log.warning("wdsprep: %s gives no single samples, so batches wait for whole shards", self._files.url)
            return {}
        return dict(zip(early, samples, strict=True))

    def read_batch(self, bucket: str, picks: Sequence[Pick], names: Sequence[Sequence[str]]) -> list[RawSample]:
        self._missing = self._lacking(self._missing)
        self._confirm(self._early.unconfirmed.keys() - set(self._missing))
        early = self._read_early(bucket, picks, names)
        rest = [at for at in range(len(picks)) if at not in early]
        strays_need_shards = self._files.quota.applies()
        self._wait_for(list(dict.fromkeys(picks[at].shard for at in rest if strays_need_shards or not picks[at].stray)))
        self._queue_upcoming()  # only now, so that a waiting batch has the network to itself
        samples = self._store.read_batch(bucket, [picks[at] for at in rest], [names[at] for at in rest])
        by_place = early | dict(zip(rest, samples, strict=True))
        return [by_place[at] for at in range(len(picks))]

    def finish(self) -> None:
        """Before the epoch's last batch is given out, every early read is confirmed."""
        self._confirm(self._early.unconfirmed)

    def pause(self) -> None:
        """Starts no more downloads until the next batch is asked for."""
        self._downloads.replace_queue([])
        self._window = None
