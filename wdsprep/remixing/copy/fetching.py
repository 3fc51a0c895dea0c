"""Fetches the samples that rows of the index name."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import numpy as np
from xxhash import xxh3_64_intdigest

from wdsprep.remixing.copy.packed import batches
from wdsprep.remixing.inputs import InputShard
from wdsprep.storage import tar


def lengths_of(rows: np.ndarray) -> np.ndarray:
    return rows["blocks"].astype(np.int64) * tar.BLOCK


def _places(rows: np.ndarray) -> np.ndarray:
    """One number for each sample, which sorts them as they lie in the inputs."""
    return rows["shard"].astype(np.uint64) << np.uint64(32) | rows["row"]


def _read(shards: Sequence[InputShard], rows: np.ndarray) -> list[bytes]:
    """`rows` are sorted by their places, so each shard is asked once."""
    numbers, starts = np.unique(rows["shard"], return_index=True)
    limits, samples = [*starts.tolist(), len(rows)], []
    for number, start, stop in zip(numbers.tolist(), limits, limits[1:], strict=False):
        samples += shards[number].reader.read_packed(rows[start:stop])
    return samples


class SampleFetcher:
    """Reads each sample from its shard, which suits a disk."""

    def __init__(self, shards: Sequence[InputShard]) -> None:
        self._shards = shards

    def fetch(self, rows: np.ndarray) -> list[bytes]:
        """Each sample in tar form. Raises OSError if one does not have its checksum."""
        order = np.argsort(_places(rows))
        samples = _read(self._shards, rows[order])
        return [samples[at] for at in np.argsort(order).tolist()]


class _Spooled(SampleFetcher):
    """Goes through the shards once, in order, and keeps the wanted samples in a local file."""

    def __init__(self, shards: Sequence[InputShard], wanted: np.ndarray, spool: BinaryIO, go_on: Callable[[], None]):
        super().__init__(shards)
        wanted = wanted[np.argsort(_places(wanted))]
        lengths = lengths_of(wanted)
        self._spool, self._places, self._offsets = spool, _places(wanted), np.cumsum(lengths) - lengths
        self._checksums = np.empty(len(wanted), np.uint64)
        for run in batches(lengths):
            go_on()
            spool.writelines(samples := _read(shards, wanted[run]))
            self._checksums[run] = list(map(xxh3_64_intdigest, samples))
        spool.flush()

    def fetch(self, rows: np.ndarray) -> list[bytes]:
        at = np.searchsorted(self._places, _places(rows))
        spans = zip(lengths_of(rows).tolist(), self._offsets[at].tolist(), strict=True)
        samples = [os.pread(self._spool.fileno(), length, offset) for length, offset in spans]
        if list(map(xxh3_64_intdigest, samples)) != self._checksums[at].tolist():
            raise OSError(
                f"a file in {tempfile.gettempdir()} gave other bytes than were written to it; check that disk"
            )
        return samples


@contextlib.contextmanager
def fetching(shards: Sequence[InputShard], wanted: np.ndarray, go_on: Callable[[], None]) -> Iterator[SampleFetcher]:
    """A fetcher for the `wanted` rows. `go_on` is called now and then, and may raise."""
    if not any(shards[number].dataset.is_read_in_order for number in np.unique(wanted["shard"]).tolist()):
        yield SampleFetcher(shards)
        return
    with tempfile.TemporaryFile() as spool:  # it has no name, so not even a killed process leaves it behind
        yield _Spooled(shards, wanted, spool, go_on)
