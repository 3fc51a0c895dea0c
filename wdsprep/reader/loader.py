"""Batches for training: one bucket each, as many on every rank, and resumable at any step."""

import hashlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from wdsprep.errors import UsageError
from wdsprep.processes import unchanged
from wdsprep.reader.batches import Choices, Collator
from wdsprep.reader.dataset import Opened, as_tensor
from wdsprep.reader.files import DEFAULT_CACHE_BYTES, open_files
from wdsprep.reader.order import MAX_WINDOW_SHARDS, Order
from wdsprep.reader.store import Store

_WINDOW_SAMPLES = 2_000_000
_RANKS_PER_CACHE = 8
_DOWNLOADS = 8  # at once, for all the workers of a Loader together


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if (rank is None) != (world_size is None):
        raise UsageError("give both rank and world_size, or neither")
    if rank is not None and world_size is not None:
        return rank, world_size
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def _default_window(store: Store, world_size: int) -> int:
    window = min(MAX_WINDOW_SHARDS, _WINDOW_SAMPLES // max(shard.samples for shard in store.shards))
    if store.files.cache_bytes is not None:  # each rank of a node needs room for its window, and for the next
        largest = max(shard.bytes for shard in store.shards)
        window = min(window, store.files.cache_bytes // (2 * min(world_size, _RANKS_PER_CACHE) * largest))
    return max(1, window)


class _Epoch(torch.utils.data.Dataset[dict[str, Any]]):
    """Any batch by its number, so the number of workers cannot matter."""

    def __init__(self, collator: Collator, settings: Mapping[str, Any], epoch: int, workers: int) -> None:
        self._collator, self._settings, self._seed = collator, settings, (settings["seed"], epoch)
        self._downloads = math.ceil(_DOWNLOADS / max(1, workers))
        self._order: Order | None = None

    def __getitem__(self, number: int) -> dict[str, Any]:
        if self._order is None:
            settings = self._settings
            seed = self._seed if settings["shuffle"] else None
            counts = [shard.buckets for shard in self._collator.store.shards]
            self._order = Order(counts, settings["batch_size"], settings["window"], seed)
        bucket, picks = self._order.batch(number)
        self._collator.store.prefetch((pick.shard for pick in picks if not pick.stray), self._downloads)
        batch = self._collator(bucket, picks, (*self._seed, 3, number))
        return {name: as_tensor(value) for name, value in batch.items()}


class Loader(Opened):
    """Iterate over it once per epoch. `batch_size` is per rank.

    Every rank gets `len(loader)` full batches, and no sample comes twice in an epoch; `leftovers` samples
    sit each epoch out. Rank and world size come from torch.distributed or torchrun unless they are given.

    draw             a fresh latent from the stored moments
    flip             the mirror image half the time, in all columns together; adds `flipped`
    caption_dropout  the chance that a sample gets the empty caption's encodings; adds `dropped`
    pad              how far trimmed text is padded: "max_length" or "longest"; adds its mask
    window           how many shards are shuffled together
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        batch_size: int,
        *,
        columns: Sequence[str] | None = None,
        shuffle: bool = True,
        seed: int = 0,
        workers: int = 0,
        pin_memory: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        draw: bool = False,
        flip: bool = False,
        caption_dropout: float = 0.0,
        pad: str = "max_length",
        window: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        super().__init__(open_files(path, cache_dir, cache_bytes), columns)
        store = self._store
        self._rank, world_size = _place(rank, world_size)
        if batch_size < 1 or seed < 0 or not 0 <= self._rank < world_size or (window is not None and window < 1):
            raise UsageError("batch_size and window must be positive, seed not negative, and rank below world_size")
        self._collator = Collator(store, self.columns, Choices(draw, flip, caption_dropout, pad))
        self._workers, self._pin_memory = workers, pin_memory
        self._settings: dict[str, Any] = {
            "dataset": hashlib.sha256("".join(shard.sha256 for shard in store.shards).encode()).hexdigest()[:16],
            "batch_size": batch_size,
            "world_size": world_size,
            "shuffle": shuffle,
            "seed": seed,
            "window": window or _default_window(store, world_size),
        }
        self._steps = sum(count // batch_size for count in store.manifest.buckets.values()) // world_size
        if not self._steps:
            raise UsageError(
                f"{store.files.url} has too few samples of one size to give {world_size} ranks a batch of "
                f"{batch_size}; lower batch_size"
            )
        self.leftovers: int = store.manifest.samples - self._steps * world_size * batch_size
        self._go_to(0, 0)

    def _go_to(self, epoch: int, step: int) -> None:
        self._epoch, self._step, self._used_up = epoch, step, False

    @property
    def epoch(self) -> int:
        return self._epoch

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """The rest of the current epoch. When that is used up, `epoch` moves on."""
        if self._used_up:  # the caller took the last batch, and did not ask for another
            self._go_to(self._epoch + 1, 0)
        self._store.in_use, first = self._settings["window"] + 1, self._rank * self._steps
        batches = torch.utils.data.DataLoader(
            _Epoch(self._collator, self._settings, self.epoch, self._workers),
            batch_size=None,
            sampler=range(first + self._step, first + self._steps),
            collate_fn=unchanged,
            num_workers=self._workers,
            pin_memory=self._pin_memory,
            generator=torch.Generator(),  # or each epoch would take a number from the trainer's own stream
        )
        for batch in batches:
            self._step += 1
            self._used_up = self._step == self._steps
            yield batch
        self._go_to(self._epoch + 1, 0)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. Naming the current one keeps the place in it."""
        if epoch == self._epoch:
            self._go_to(epoch, self._step)
        else:
            self._go_to(epoch, 0)

    def state_dict(self) -> dict[str, Any]:
        """Plain values, and the same on every rank."""
        return self._settings | {"epoch": self.epoch, "step": self._step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in self._settings.items():
            if name != "window" and state.get(name) != value:
                raise UsageError(
                    f"the state has another {name} (stored {state.get(name)}, now {value}); "
                    "go back to it, or start a new epoch with set_epoch instead"
                )
        self._settings["window"] = state["window"]  # its default depends on the cache, which may differ here
        self._go_to(state["epoch"], state["step"])
