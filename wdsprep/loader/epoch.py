"""One rank's batches of one epoch, as a map-style dataset for torch's DataLoader."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from wdsprep.loader.collate.batches import BatchReader, Collator
from wdsprep.loader.dataset import as_tensor
from wdsprep.loader.order.lengths import LengthMix
from wdsprep.loader.order.passes import Order
from wdsprep.loader.order.shares import Place, Turn
from wdsprep.loader.order.views import ViewMix
from wdsprep.loader.samples import Samples
from wdsprep.loader.stage import Stage
from wdsprep.loader.trainers import Seat

if TYPE_CHECKING:
    from wdsprep.loader.streaming import Stream

Batch = dict[str, Any]


class Streams:
    """The readers of a Loader's remote datasets. Each process makes its own, and keeps them from loop to loop."""

    def __init__(self, workers: int, shuffle: bool) -> None:
        self._workers, self._shuffle = workers, shuffle
        self._streams: dict[tuple[int, int], Stream] = {}  # by process and dataset

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_streams": {}}

    def get(self, dataset: int, samples: Samples, names: set[str], room: int) -> "Stream":
        key = os.getpid(), dataset
        if key not in self._streams:
            from wdsprep.loader.streaming import Stream  # a local dataset needs no network library

            self._streams[key] = Stream(samples, names, room, self._workers, self._shuffle)
        return self._streams[key]

    def in_use(self) -> list["Stream"]:
        return [stream for (process, _), stream in self._streams.items() if process == os.getpid()]


@dataclass(frozen=True)
class BatchMaking:
    """How the batches are read and collated. It is the same for every epoch."""

    collators: Sequence[Sequence[Collator]]  # by dataset and view
    views: ViewMix
    lengths: LengthMix
    partners: Sequence[Stage]  # one for each dataset after the first, if they are paired with it
    streams: Streams
    workers: int
    is_mix: bool
    marks_fillers: bool


def stored_names(collators: Sequence[Collator]) -> set[str]:
    """All the columns that a batch of their dataset may read."""
    return {name for collator in collators for name in collator.stored_names}


class _Lap(NamedTuple):
    """The pass over a dataset that a rank is in."""

    order: Order
    numbers: range  # of its batches, among the dataset's


class Epoch(torch.utils.data.Dataset[Any]):
    """Any batch by its step, so the number of workers cannot matter. `room` is each dataset's part of the cache."""

    def __init__(self, making: BatchMaking, stage: Stage, place: Place, seat: Seat, window: int, room: int) -> None:
        self._making, self._stage, self._rank, self._window, self._room = making, stage, seat.rank, window, room
        self._plan = stage.schedule.plan(place, seat.world_size)
        self._shares = stage.schedule.shares(place, seat.world_size)
        self.steps = self._shares.steps
        self._samples = [*stage.samples, *(partner.samples[0] for partner in making.partners)]
        self._earlier_epochs = 0 if stage.settings.same_draws else place.epoch
        self._laps: dict[int, _Lap] = {}  # by dataset

    def _own_lap(self, dataset: int, number: int) -> _Lap:
        if dataset not in self._laps or number not in self._laps[dataset].numbers:
            laps = self._plan.laps[dataset]
            lap = laps.lap_of(number)
            order, start = self._plan.order(dataset, lap, self._window), laps.start_of(lap)
            self._laps[dataset] = _Lap(order, range(start, start + len(order)))
        return self._laps[dataset]

    def _partners_lap(self, dataset: int, number: int) -> _Lap:
        """A partner goes through epochs of its own, at whatever pace the first dataset asks for batches."""
        if dataset not in self._laps or number not in self._laps[dataset].numbers:
            schedule = self._making.partners[dataset - 1].schedule
            epoch, within = divmod(number, schedule.steps(1))
            plan = schedule.plan(Place(epoch), 1)
            lap = plan.laps[0].lap_of(within)
            order, start = plan.order(0, lap, self._window), number - within + plan.laps[0].start_of(lap)
            self._laps[dataset] = _Lap(order, range(start, start + len(order)))
        return self._laps[dataset]

    def _reader(self, dataset: int, lap: _Lap, numbers: range) -> BatchReader:
        samples = self._samples[dataset]
        if not samples.reader.files.is_remote:
            return samples.read_batch
        stream = self._making.streams.get(dataset, samples, stored_names(self._making.collators[dataset]), self._room)
        start = lap.numbers.start
        stream.expect(samples, lap.order, range(numbers.start - start, min(numbers.stop, lap.numbers.stop) - start))
        return stream.read_batch

    def _batch(self, dataset: int, lap: _Lap, numbers: range, step: int, turn: Turn) -> Batch:
        """The first of `numbers`, which are the dataset's batches that this rank takes next."""
        making, count = self._making, self._steps_so_far(step, turn)
        view = making.views.at(count) if making.views.is_mix else 0
        lengths = making.lengths.at(count) if making.lengths.lengths else ()
        bucket, picks = lap.order.batch(numbers.start - lap.numbers.start)
        seed = self._stage.settings.draws_seed(self._plan.epoch, turn.run.start, dataset if making.partners else 0)
        batch = making.collators[dataset][view](self._reader(dataset, lap, numbers), bucket, picks, seed, lengths)
        if making.is_mix:
            batch["dataset"] = np.full(len(picks), dataset, np.int64)
        if making.views.is_mix:
            batch["view"] = np.full(len(picks), view, np.int64)
        if making.marks_fillers:
            batch["repeated"] = (np.arange(len(picks)) >= len(picks) - picks.fillers) | turn.is_filler
        return {name: as_tensor(value) for name, value in batch.items()}

    def _steps_so_far(self, step: int, turn: Turn) -> int:
        """It decides the view and the length. In training, all ranks have the same, so none waits.

        A validation counts the batches, so that its views and lengths do not depend on the ranks.
        """
        if self._stage.settings.shuffle:
            return self._earlier_epochs * self.steps + step
        return self._earlier_epochs * self._plan.batches + turn.run.start

    def _partners_batches(self, step: int, turn: Turn) -> list[Batch]:
        before = self._earlier_epochs * self._plan.batches + self._stage.settings.before
        numbers = range(before + turn.run.start, before + turn.run.stop)
        datasets = range(1, len(self._samples))
        return [self._batch(x, self._partners_lap(x, numbers.start), numbers, step, turn) for x in datasets]

    def __getitem__(self, step: int) -> Batch | list[Batch]:
        turn = self._shares.turn(self._rank, step)
        dataset = self._plan.mix.dataset_of(turn.run.start)
        numbers = self._plan.numbers_in(dataset, turn.run)
        batch = self._batch(dataset, self._own_lap(dataset, numbers.start), numbers, step, turn)
        if self._making.partners:
            return [batch, *self._partners_batches(step, turn)]
        return batch
