"""One rank's batches of one epoch, as a map-style dataset for torch's DataLoader."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from wdsprep.loader.collate.batches import BatchReader, Collator
from wdsprep.loader.dataset import as_tensor
from wdsprep.loader.order.passes import Order
from wdsprep.loader.order.schedule import EpochSchedule
from wdsprep.loader.order.shares import Shares
from wdsprep.loader.samples import Samples

if TYPE_CHECKING:
    from wdsprep.loader.streaming import Stream


class Streams:
    """The readers of a Loader's remote datasets. Each process makes its own, and keeps them from loop to loop."""

    def __init__(self, workers: int, shuffle: bool) -> None:
        self._workers, self._shuffle = workers, shuffle
        self._streams: dict[tuple[int, int], Stream] = {}  # by process and dataset

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_streams": {}}

    def get(self, dataset: int, samples: Samples, room: int) -> "Stream":
        key = os.getpid(), dataset
        if key not in self._streams:
            from wdsprep.loader.streaming import Stream  # a local dataset needs no network library

            self._streams[key] = Stream(samples, room, self._workers, self._shuffle)
        return self._streams[key]

    def in_use(self) -> list["Stream"]:
        return [stream for (process, _), stream in self._streams.items() if process == os.getpid()]


@dataclass(frozen=True)
class BatchMaking:
    """How the batches are read and collated. It is the same for every epoch."""

    collators: Sequence[Collator]  # one for each dataset
    samples: Sequence[Samples]  # likewise
    streams: Streams
    workers: int
    is_mix: bool


class Epoch(torch.utils.data.Dataset[dict[str, Any]]):
    """Any batch by its step, so the number of workers cannot matter. `room` is each dataset's part of the cache."""

    def __init__(
        self,
        schedule: EpochSchedule,
        making: BatchMaking,
        epoch: int,
        shares: Shares,
        rank: int,
        window: int,
        room: int,
    ) -> None:
        self._schedule, self._making, self._epoch, self._shares = schedule, making, epoch, shares
        self._rank, self._window, self._room = rank, window, room
        self._mix = schedule.mix(epoch)
        self._orders: dict[int, tuple[int, Order]] = {}  # each dataset's current lap, and its order

    def _order(self, dataset: int, lap: int) -> Order:
        if dataset not in self._orders or self._orders[dataset][0] != lap:
            self._orders[dataset] = lap, self._schedule.order(self._epoch, dataset, lap, self._window)
        return self._orders[dataset][1]

    def _reader(self, dataset: int, order: Order, run: range, first: int) -> BatchReader:
        """`run` numbers batches in the epoch, and `first` is the number in `order` of the first of them."""
        samples = self._making.samples[dataset]
        if not samples.reader.files.is_remote:
            return samples.read_batch
        count = self._mix.given_before(run.stop, dataset) - self._mix.given_before(run.start, dataset)
        stream = self._making.streams.get(dataset, samples, self._room)
        stream.expect(order, range(first, min(first + count, len(order))))
        return stream.read_batch

    def __getitem__(self, step: int) -> dict[str, Any]:
        run, is_filler = self._shares.turn(self._rank, step)
        dataset = self._mix.dataset_of(run.start)
        lap, number = divmod(self._mix.given_before(run.start, dataset), self._schedule.batches[dataset])
        order = self._order(dataset, lap)
        bucket, picks = order.batch(number)

        read = self._reader(dataset, order, run, number)
        seed = self._schedule.draws_seed(self._epoch, run.start)
        batch = self._making.collators[dataset](read, bucket, picks, seed)
        if self._making.is_mix:
            batch["dataset"] = np.full(len(picks), dataset, np.int64)
        if self._schedule.settings.every_sample:
            batch["repeated"] = (np.arange(len(picks)) >= len(picks) - picks.fillers) | is_filler
        return {name: as_tensor(value) for name, value in batch.items()}
