"""Batches for training: one bucket each, as many on every rank, and resumable at any step."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from wdsprep.dataset.files import DEFAULT_CACHE_BYTES, MAX_OPEN
from wdsprep.dataset.opening import open_files
from wdsprep.dataset.reader import Reader
from wdsprep.errors import UsageError
from wdsprep.loader.arguments import whole_number
from wdsprep.loader.collate.batches import Collator
from wdsprep.loader.collate.choices import Choices, parse_caption_weights
from wdsprep.loader.collate.naming import name_columns
from wdsprep.loader.collate.selection import count_captions, views_in
from wdsprep.loader.dataset import Opened
from wdsprep.loader.epoch import BatchMaking, Epoch, Streams
from wdsprep.loader.mixing import check_mix, widened_dtypes
from wdsprep.loader.order.bucketing import Bucketing
from wdsprep.loader.order.mix import Locations, is_mix, parse_mix
from wdsprep.loader.order.passes import MAX_WINDOW_SHARDS
from wdsprep.loader.order.schedule import EpochSchedule, Settings
from wdsprep.loader.order.shares import Leg, Place
from wdsprep.loader.samples import Samples
from wdsprep.loader.states import from_state, to_state
from wdsprep.loader.trainers import (
    Seat,
    find_seat,
    refuse_repeating_wrappers,
    refuse_second_sharding,
    seat_in_process_group,
)
from wdsprep.processes import unchanged
from wdsprep.records import MAIN

_WINDOW_SAMPLES = 2_000_000
_RANKS_PER_CACHE = 8
_MOST_LEFT_OUT = 0.1  # the share of the samples that may never be drawn, unless the user has chosen that


def _cache_room(readers: Sequence[Reader], world_size: int) -> int:
    """The bytes of the cache that one rank may fill with one remote dataset."""
    sizes = [reader.files.cache.size for reader in readers if reader.files.is_remote and reader.files.cache]
    if not sizes:
        return 0
    return sizes[0] // (min(world_size, _RANKS_PER_CACHE) * len(sizes))


def _default_window(readers: Sequence[Reader], world_size: int) -> int:
    most_samples = max(sum(shard.showings_by_sizes.values()) for reader in readers for shard in reader.shards)
    window = min(MAX_WINDOW_SHARDS, _WINDOW_SAMPLES // most_samples) // len(readers)
    for reader in readers:
        if reader.files.is_remote:  # there must be room for a window, and for the next
            largest = max(shard.total_bytes for shard in reader.shards)
            window = min(window, _cache_room(readers, world_size) // (2 * largest))
    return max(1, window)


def _count_classes(reader: Reader, num_classes: int | None) -> int:
    named = len(reader.manifest.classes)
    if num_classes is None:
        return named
    if whole_number("num_classes", num_classes, 0) < max(1, named):
        raise UsageError(f"num_classes is {num_classes}, and must be at least {max(1, named)} for {reader.url}")
    return num_classes


def _check_caption_weights(readers: Sequence[Reader], weights: Sequence[float]) -> None:
    """In a mix, a dataset may have fewer captions than another. The rest count as missing."""
    fullest = max(readers, key=count_captions)
    if weights and len(weights) != count_captions(fullest):
        raise UsageError(
            f"caption_weights needs a weight for each caption; it has {len(weights)}, and {fullest.url} stores "
            f"{count_captions(fullest)} for each sample"
        )


def _refuse_taken_names(columns: Sequence[str], added: Mapping[str, bool]) -> None:
    """A plug-in's column may have the name of something that the Loader adds."""
    for name in columns:
        if added.get(name):
            raise UsageError(
                f"the Loader adds {name} to each batch, and a column has that name; leave it out of columns"
            )


def _make_collators(readers: Sequence[Reader], names: Sequence[Mapping[str, str]], choices: Choices) -> list[Collator]:
    check_mix(readers, names)
    _check_caption_weights(readers, choices.caption_weights)
    widened = widened_dtypes(readers, list(names[0].values()))
    return [Collator(reader, names[0], choices, widened) for reader in readers]


def _samples_for(collator: Collator, stored: Sequence[str], view: str | None, repeats: bool) -> Samples:
    """Samples may share a batch if they agree in the size of each view among the `stored` columns."""
    reader = collator.reader
    views = views_in([reader.columns[name] for name in stored])
    if view is None:
        views.append(MAIN)
    return Samples(reader, Bucketing.for_views(reader.manifest, views, repeats), collator.stored_names)


class _Sampler:
    """Lightning tells a loader the trainer's epoch through `loader.sampler.set_epoch`, before each loop."""

    def __init__(self, loader: "Loader") -> None:
        self.set_epoch = loader._follow_trainer


class Loader(Opened, torch.utils.data.IterableDataset[dict[str, Any]]):
    """Iterate over it once per epoch. `batch_size` is per rank.

    Every rank gets `len(loader)` full batches. An epoch shows a sample once, or as often as its `repeats` say, but
    `leftovers` samples sit it out. Rank and world size come from torch.distributed or torchrun unless they are given.

    `path` may be a list of datasets, which are mixed by size, or a dict of datasets and their weights. A mix adds
    `dataset`. An epoch of a mix by weight lasts until all datasets are read, so some are read more than once.

    view             that view's latents come as `latent`
    caption_weights  one caption is drawn for each sample, and comes under the plain names; adds `caption_index`
    every_sample     no leftovers: short batches are filled with other batches' samples; adds `repeated`
    repeats          if False, an epoch shows each sample once, whatever its stored `repeats` say
    keep_place       after `break`, the next loop goes on with the next batch; if False, it starts the epoch again
    draw             a fresh latent from the stored moments
    flip             the mirror image half the time, in all views and columns together; adds `flipped`
    caption_dropout  the chance that a sample gets the empty caption's encodings; adds `dropped`
    label_dropout    the chance that a sample gets the label `num_classes`, by default the number of class names
    pad              how far trimmed text is padded: "max_length" or "longest"; adds its mask
    window           how many shards are shuffled together
    """

    batch_sampler = None  # Lightning reads this from whatever has a `sampler`

    def __init__(
        self,
        path: Locations,
        batch_size: int,
        *,
        columns: Sequence[str] | None = None,
        view: str | None = None,
        caption_weights: Sequence[float] | None = None,
        shuffle: bool = True,
        seed: int = 0,
        every_sample: bool | None = None,
        repeats: bool = True,
        keep_place: bool = True,
        workers: int = 0,
        pin_memory: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        draw: bool = False,
        flip: bool = False,
        caption_dropout: float = 0.0,
        label_dropout: float = 0.0,
        num_classes: int | None = None,
        pad: str = "max_length",
        window: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        settings = Settings(
            whole_number("batch_size", batch_size, 1), bool(shuffle), whole_number("seed", seed, 0), bool(every_sample)
        )
        workers = whole_number("workers", workers, 0)
        if window is not None:
            window = whole_number("window", window, 1)
        locations, shares = parse_mix(path)
        max_open = max(2, MAX_OPEN // len(locations))
        super().__init__([open_files(each, cache_dir, cache_bytes, max_open) for each in locations], None)
        readers, seat = self._readers, find_seat(rank, world_size)

        classes, weights = _count_classes(self._reader, num_classes), parse_caption_weights(caption_weights)
        choices = Choices(draw, flip, caption_dropout, label_dropout, classes, pad, view, weights)
        names = [name_columns(reader, columns, choices) for reader in readers]
        self.columns = list(names[0])
        added = {"dataset": is_mix(path), "repeated": bool(every_sample), "caption_index": bool(weights)}
        _refuse_taken_names(self.columns, added)
        collators = _make_collators(readers, names, choices)
        samples = [_samples_for(collator, list(names[0].values()), view, bool(repeats)) for collator in collators]
        self._making = BatchMaking(collators, samples, Streams(workers, shuffle), workers, is_mix(path))
        self._schedule = EpochSchedule([x.manifest for x in readers], [x.bucketing for x in samples], shares, settings)
        self._keep_place, self._pin_memory = keep_place, pin_memory
        self._chosen_window = window  # by the user, or by a state
        self._seat_was_given, self._has_warned = rank is not None, False
        self._may_leave_out = every_sample is not None or not shuffle
        self._is_new = True  # it has given no batch, and has not been told where to start
        self._trainers_epoch: int | None = None
        self._go_to(Place(0))
        self._take_seat(seat)

    def _go_to(self, place: Place) -> None:
        self._place = place
        self._has_given = False  # whether this process got a batch since
        self._used_up = False  # whether that was the epoch's last

    def _take_seat(self, seat: Seat) -> None:
        self._check_enough_samples(seat.world_size)
        self._seat, self._steps = seat, self._schedule.steps(seat.world_size)
        self._default_window = _default_window(self._readers, seat.world_size)
        never_drawn = self._schedule.never_drawn(seat.world_size)
        if never_drawn > _MOST_LEFT_OUT * sum(x.manifest.samples for x in self._readers) and not self._may_leave_out:
            raise UsageError(
                f"{never_drawn:,} samples of {self._name} would never be drawn, because their buckets fill no batch. "
                "Give every_sample=True to train on them, or every_sample=False to leave them out"
            )
        if never_drawn and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{never_drawn:,} samples of {self._name} can never be drawn, because they fill no batch; "
                "every_sample=True includes them",
                stacklevel=3,
            )

    def _check_enough_samples(self, world_size: int) -> None:
        advice = f"a batch of {self._schedule.settings.batch_size}; lower batch_size, or give every_sample=True"
        if not self._schedule.steps(world_size):
            raise UsageError(f"{self._name} has too few samples of one size to give {world_size} ranks {advice}")
        for reader, batches in zip(self._readers, self._schedule.batches, strict=True):
            if self._schedule.weights and not batches:
                raise UsageError(f"{reader.url} has too few samples of one size for {advice}")

    def _current_seat(self) -> Seat:
        """Lightning starts its process group after the user's code has made the Loader."""
        seat = seat_in_process_group()
        if seat and seat != self._seat and not self._seat_was_given:
            if self._has_given and self._keep_place:
                raise UsageError(
                    f"the Loader gave batches as rank {self._seat.rank} of {self._seat.world_size}, and this process "
                    f"has since become rank {seat.rank} of {seat.world_size}; use a new Loader for training"
                )
            self._take_seat(seat)
        return self._seat

    @property
    def _name(self) -> str:
        return " + ".join(reader.url for reader in self._readers)

    @property
    def _window(self) -> int:
        return self._chosen_window or self._default_window

    @property
    def epoch(self) -> int:
        return self._place.epoch

    @property
    def leftovers(self) -> int:
        """How many samples sit the current epoch out, over all ranks."""
        return self._schedule.leftovers(self._place, self._current_seat().world_size)

    @property
    def sampler(self) -> _Sampler:
        return _Sampler(self)

    def __len__(self) -> int:
        """The steps of a whole epoch, wherever the Loader stands in it."""
        self._current_seat()
        return self._steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """The rest of the current epoch. When that is used up, `epoch` moves on."""
        refuse_second_sharding(self, self._current_seat().world_size)
        return self._loop()

    def _find_start(self) -> Place:
        if self._used_up:  # the caller took the last batch, and did not ask for another
            return Place(self.epoch + 1)
        if self._keep_place:
            return self._place
        if self._schedule.is_finished(self._place):
            return Place(self.epoch + 1)
        return Place(self.epoch)

    def _read(self, epoch: Epoch, steps: range) -> Iterable[dict[str, Any]]:
        if not (self._making.workers or self._pin_memory):
            return (epoch[step] for step in steps)
        return torch.utils.data.DataLoader(
            epoch,
            batch_size=None,
            sampler=steps,
            collate_fn=unchanged,
            num_workers=self._making.workers,
            pin_memory=self._pin_memory,
            generator=torch.Generator(),  # or each epoch would take a number from the trainer's own stream
        )

    def _loop(self) -> Iterator[dict[str, Any]]:
        """Nothing is decided before the first batch is asked for, since Lightning sets the epoch only then."""
        refuse_repeating_wrappers(self)
        rank, world_size = self._current_seat()
        start = self._find_start()
        self._go_to(start)
        earlier, first = start.split(world_size)
        shares = self._schedule.shares(start, world_size)
        for reader in self._readers:
            reader.in_use = self._window + 1
        room = _cache_room(self._readers, world_size)
        epoch = Epoch(self._schedule, self._making, start.epoch, shares, rank, self._window, room)
        batches = self._read(epoch, range(first, shares.steps))
        try:
            for steps, batch in enumerate(batches, first + 1):
                self._place = Place(start.epoch, (*earlier, Leg(world_size, steps)))
                self._is_new, self._has_given, self._used_up = False, True, steps == shares.steps
                yield batch
        finally:
            for stream in self._making.streams.in_use():
                stream.pause()
        self._go_to(Place(start.epoch + 1))

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. Naming the current one keeps the place in it."""
        epoch = whole_number("epoch", epoch, 0)
        self._is_new = False
        if epoch == self.epoch and self._keep_place:
            self._used_up = False
        else:
            self._go_to(Place(epoch))

    def _follow_trainer(self, epoch: int) -> None:
        """Unlike `set_epoch`, this never gives up the rest of an epoch.

        Lightning loads no state from a checkpoint that it saved between two epochs, so a new Loader starts at the
        trainer's epoch. And after a state from an epoch's last batch, it may begin the next epoch with no empty loop.
        A second loop in one of its epochs is a validation, from which the sanity check must take no batches.
        """
        is_finished = self._schedule.is_finished(self._place)
        if self._is_new:
            self._go_to(Place(epoch))
        elif is_finished and epoch > self.epoch:
            self._go_to(Place(self.epoch + 1))
        elif self._keep_place and self._has_given and not is_finished and epoch == self._trainers_epoch:
            self._go_to(Place(self.epoch))
        self._trainers_epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        """Plain values, and the same on every rank."""
        return to_state(self._schedule, self._place, self._current_seat().world_size, self._window)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to the state's place. If it comes from another number of ranks, these share the rest of its epoch."""
        place, self._chosen_window = from_state(self._schedule, state)
        self._go_to(place)
        self._is_new = False
