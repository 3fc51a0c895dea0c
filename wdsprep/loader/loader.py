"""Batches for training: one bucket each, as many on every rank, and resumable at any step."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from wdsprep.dataset.files import DEFAULT_CACHE_BYTES, MAX_OPEN
from wdsprep.dataset.opening import open_files
from wdsprep.dataset.reader import Reader
from wdsprep.errors import UsageError
from wdsprep.loader.arguments import conditions_in, spelled_alike, whole_number
from wdsprep.loader.collate.choices import Choices, parse_caption_weights
from wdsprep.loader.collate.clips import check_lengths
from wdsprep.loader.collate.variants import weights_of_variants
from wdsprep.loader.collators import count_classes, deciding_views, make_collators, refuse_taken_names
from wdsprep.loader.dataset import Opened
from wdsprep.loader.epoch import BatchMaking, Epoch, Streams, stored_names
from wdsprep.loader.order.bucketing import Bucketing
from wdsprep.loader.order.lengths import Frames, LengthMix
from wdsprep.loader.order.mix import Locations, is_mix, parse_mix
from wdsprep.loader.order.passes import MAX_WINDOW_SHARDS
from wdsprep.loader.order.schedule import Rule, Settings
from wdsprep.loader.order.shares import Leg, Place
from wdsprep.loader.order.views import ViewMix, Views
from wdsprep.loader.rosters.choosing import choose
from wdsprep.loader.stage import Stage
from wdsprep.loader.states import Terms, from_state, to_state
from wdsprep.loader.trainers import (
    Seat,
    find_seat,
    refuse_repeating_wrappers,
    refuse_second_sharding,
    seat_in_process_group,
)
from wdsprep.processes import unchanged

_WINDOW_SAMPLES = 2_000_000
_RANKS_PER_CACHE = 8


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


def _rule_for(every_sample: bool | None, shuffle: bool) -> Rule:
    if every_sample is None:
        return Rule.FAIR if shuffle else Rule.FILL
    return Rule.FILL if every_sample else Rule.TRIM


def _check_pairing(path: Locations) -> None:
    if not is_mix(path) or isinstance(path, Mapping) or len(path) < 2:  # type: ignore[arg-type]
        raise UsageError('paired=True takes a list of datasets with no weights, such as ["subject", "regularisation"]')


class _Sampler:
    """Lightning tells a loader the trainer's epoch through `loader.sampler.set_epoch`, before each loop."""

    def __init__(self, loader: "Loader") -> None:
        self.set_epoch = loader._follow_trainer


class Loader(Opened, torch.utils.data.IterableDataset[Any]):
    """Iterate over it once per epoch. `batch_size` is per rank.

    Every rank gets `len(loader)` full batches. An epoch shows a sample about once, or as often as its `repeats` say.
    Those that fill no batch take turns, so over the epochs all come equally often. Rank and world size come from
    torch.distributed or torchrun unless they are given.

    `path` may be a list of datasets, which are mixed by size, or a dict of datasets and their weights. A mix adds
    `dataset`. An epoch of a mix by weight lasts until all datasets are read, so some are read more than once.
    A video dataset adds each sample's `frames` and `fps`.

    where            only the samples that meet these conditions, such as "aesthetic >= 5"
    view             that view's latents come as `latent`; a list or a dict of weights mixes several, and adds `view`
    frames           longer clips are cut to this length; a list or a dict of weights mixes several
    caption_weights  one caption is drawn for each sample, and comes under the plain names; adds `caption_index`
    paired           each step gives a batch of every dataset in the list; an epoch is one pass over the first
    shuffle          if False, it is a validation loop: each loop has every sample once, with the same draws
    every_sample     each epoch has every sample, and fillers make short batches whole; adds `repeated`.
                     If False, no sample comes twice, and those that fill no batch are left out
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
        where: str | Sequence[str] | None = None,
        view: Views = None,
        frames: Frames = None,
        caption_weights: Sequence[float] | None = None,
        paired: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        every_sample: bool | None = None,
        repeats: bool | None = None,
        keep_place: bool | None = None,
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
        batch_size, seed = whole_number("batch_size", batch_size, 1), whole_number("seed", seed, 0)
        workers, shuffle = whole_number("workers", workers, 0), bool(shuffle)
        if window is not None:
            window = whole_number("window", window, 1)
        self._keep_place = shuffle if keep_place is None else bool(keep_place)
        rule, validates = _rule_for(every_sample, shuffle), not (shuffle or self._keep_place)
        repeats = not validates if repeats is None else bool(repeats)
        settings = Settings(batch_size, shuffle, seed, rule, same_draws=validates)
        (locations, shares), conditions = parse_mix(path), conditions_in(where)
        views, lengths = ViewMix(view), LengthMix(frames)
        if paired:
            _check_pairing(path)
        max_open = max(2, MAX_OPEN // len(locations))
        super().__init__([open_files(each, cache_dir, cache_bytes, max_open) for each in locations], None)
        readers, seat = self._readers, find_seat(rank, world_size)

        classes, weights = count_classes(self._reader, num_classes), parse_caption_weights(caption_weights)
        weights = weights or weights_of_variants(readers, columns)
        is_video = any(reader.manifest.video for reader in readers)
        choices = Choices(draw, flip, caption_dropout, label_dropout, classes, pad, None, weights, is_video)
        self.columns, collators = make_collators(readers, columns, choices, views)
        fills = rule is Rule.FILL
        added = {"dataset": is_mix(path), "view": views.is_mix, "repeated": fills, "caption_index": bool(weights)}
        refuse_taken_names(self.columns, added | {"frames": is_video, "fps": is_video})
        check_lengths(readers, list(map(stored_names, collators)), lengths.lengths)

        self._rosters = []
        for reader, own in zip(readers, collators, strict=True):
            names = stored_names(own)
            bucketing = Bucketing.for_views(reader.manifest, deciding_views(reader, names), lengths.lengths)
            self._rosters.append(choose(reader, bucketing, repeats, names, conditions))
        leading = 1 if paired else len(readers)
        self._usual = Stage(self._rosters[:leading], shares, settings)
        partners = [Stage([roster], None, settings) for roster in self._rosters[leading:]]
        streams = Streams(workers, shuffle)
        self._making = BatchMaking(collators, views, lengths, partners, streams, workers, is_mix(path), fills)
        self._terms = Terms(
            weights=[float(share) for share in shares] if shares else None,
            paired=bool(paired),
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            every_sample=None if every_sample is None and not shuffle else fills,
            repeats=repeats,
            where=spelled_alike(conditions),
        )

        self._pad, self._pin_memory, self._seat_was_given = pad, pin_memory, rank is not None
        self._chosen_window = window  # by the user, or by a state
        self._resumes = keep_place is None or self._keep_place  # whether a loop goes on from a state's place
        self._is_new = True  # it has given no batch, and has not been told where to start
        self._trainers_epoch: int | None = None
        self._begin(0)
        self._take_seat(seat)

    def _go_to(self, stage: Stage, place: Place) -> None:
        self._stage, self._place = stage, place
        self._is_loaded = False  # whether the place is a state's, from which no loop has begun
        self._has_given = False  # whether this process got a batch since
        self._used_up = False  # whether that was the epoch's last

    def _begin(self, epoch: int) -> None:
        self._go_to(self._usual, Place(epoch))

    def _take_seat(self, seat: Seat) -> None:
        self._check_enough_samples(seat.world_size)
        self._seat, self._steps = seat, self._usual.schedule.steps(seat.world_size)
        self._default_window = _default_window(self._readers, seat.world_size)

    def _check_enough_samples(self, world_size: int) -> None:
        """Only `every_sample=False` can leave too few."""
        schedule = self._usual.schedule
        if schedule.settings.rule is not Rule.TRIM:
            return
        advice = f"a batch of {schedule.settings.batch_size}; lower batch_size, or leave every_sample=False out"
        if not schedule.steps(world_size):
            raise UsageError(f"{self._name} has too few samples of one size to give {world_size} ranks {advice}")
        lengths = [*schedule.pass_lengths, *(partner.schedule.steps(1) for partner in self._making.partners)]
        for reader, batches in zip(self._readers, lengths, strict=True):
            if not batches and (schedule.weights or self._making.partners):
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
        return self._stage.schedule.leftovers(self._place, self._current_seat().world_size)

    @property
    def sampler(self) -> _Sampler:
        return _Sampler(self)

    def __len__(self) -> int:
        """The steps of a whole epoch, wherever the Loader stands in it."""
        self._current_seat()
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        """The rest of the current epoch. When that is used up, `epoch` moves on."""
        refuse_second_sharding(self, self._current_seat().world_size)
        return self._loop()

    @property
    def _keeps_place(self) -> bool:
        return self._keep_place or (self._is_loaded and self._resumes)

    def _go_to_start(self) -> None:
        """Of the loop that begins now."""
        if self._used_up:  # the caller took the last batch, and did not ask for another
            self._begin(self.epoch + 1)
        elif self._keeps_place:
            self._go_to(self._stage, self._place)
        else:
            self._begin(self.epoch + self._stage.schedule.is_finished(self._place))

    def _read(self, epoch: Epoch, steps: range) -> Iterable[Any]:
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

    def _loop(self) -> Iterator[Any]:
        """Nothing is decided before the first batch is asked for, since Lightning sets the epoch only then."""
        refuse_repeating_wrappers(self)
        seat = self._current_seat()
        self._go_to_start()
        stage, start = self._stage, self._place
        earlier, first = start.split(seat.world_size)
        for reader in self._readers:
            reader.in_use = self._window + 1
        epoch = Epoch(self._making, stage, start, seat, self._window, _cache_room(self._readers, seat.world_size))
        try:
            for steps, batch in enumerate(self._read(epoch, range(first, epoch.steps)), first + 1):
                self._stage, self._place = stage, Place(start.epoch, (*earlier, Leg(seat.world_size, steps)))
                self._is_new, self._has_given, self._used_up = False, True, steps == epoch.steps
                yield batch
        finally:
            for stream in self._making.streams.in_use():
                stream.pause()
        self._begin(start.epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. Naming the current one keeps the place in it."""
        epoch = whole_number("epoch", epoch, 0)
        self._is_new = False
        if epoch == self.epoch and self._keeps_place:
            self._used_up = False
        else:
            self._begin(epoch)

    def _follow_trainer(self, epoch: int) -> None:
        """Unlike `set_epoch`, this never gives up the rest of an epoch.

        Lightning loads no state from a checkpoint that it saved between two epochs, so a new Loader starts at the
        trainer's epoch. And after a state from an epoch's last batch, it may begin the next epoch with no empty loop.
        A second loop in one of its epochs is a validation, from which the sanity check must take no batches.
        """
        is_finished = self._stage.schedule.is_finished(self._place)
        if self._is_new:
            self._begin(epoch)
        elif is_finished and epoch > self.epoch:
            self._begin(self.epoch + 1)
        elif self._keep_place and self._has_given and not is_finished and epoch == self._trainers_epoch:
            self._begin(self.epoch)
        self._trainers_epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        """Plain values, and the same on every rank."""
        world_size = self._current_seat().world_size
        return to_state(self._terms, self._rosters, self._stage, self._place, world_size, self._window)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to the state's place. If the ranks or the dataset have changed, go on with the samples not yet seen."""
        stage, place, window = from_state(self._terms, self._rosters, self._usual, state)
        self._go_to(*stage.going_on(place, window, self._usual))
        self._chosen_window, self._is_new, self._is_loaded = window, False, True
