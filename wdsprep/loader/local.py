"""Reads the batches of a dataset on a local disk, with few system calls and few copies."""

import functools
import os
from collections.abc import Sequence

import numpy as np

from wdsprep.dataset.codecs.arrays import npy_data_start
from wdsprep.dataset.codecs.members import Fetched, UnreadArray
from wdsprep.dataset.files import Files, damaged
from wdsprep.dataset.manifest import ShardEntry
from wdsprep.dataset.reader import KEY_BYTES, Store, key_in
from wdsprep.loader.order.passes import Pick
from wdsprep.storage import tar

_ONE_READ_BYTES = 2**15  # a sample's members are read together, with whatever lies between, if they span no more
_LARGE_ARRAY_BYTES = 2**16  # from here on, a second copy costs more than a second system call
_NPY_PREFIX_BYTES = 10


def _read_values(files: Files, shard: ShardEntry, offset: int, size: int, array: np.ndarray) -> None:
    if array.nbytes != size or os.preadv(files.opened(shard).descriptor, [array.data], offset) != size:
        raise damaged(shard.name, "has an array that is not whole")


def _read_member(store: Store, shard: ShardEntry, name: str, offset: int, size: int) -> Fetched:
    descriptor = store.files.opened(shard).descriptor
    if size < _LARGE_ARRAY_BYTES or not store.columns[name].is_array:
        return os.pread(descriptor, size, offset)
    start = npy_data_start(os.pread(descriptor, _NPY_PREFIX_BYTES, offset))
    read_into = functools.partial(_read_values, store.files, shard, offset + start, size - start)
    return UnreadArray(os.pread(descriptor, start, offset), read_into)


class LocalReader:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._layouts: dict[tuple[str, ...], tuple[list[int], int, int]] = {}

    def _layout(self, names: tuple[str, ...]) -> tuple[list[int], int, int]:
        """Where a row of the table of offsets has each of these columns, the first of them and the last."""
        places = [self._store.places[name] for name in names]
        any_place = min(self._store.places.values())
        self._layouts[names] = places, min(places, default=any_place), max(places, default=any_place)
        return self._layouts[names]

    def read_batch(
        self, bucket: str, picks: Sequence[Pick], names: Sequence[tuple[str, ...]]
    ) -> list[tuple[str, list[Fetched]]]:
        """`names` has the columns to read for each pick. Every member's tar header begins with the sample's key."""
        store, samples = self._store, []
        # Each step is done for the whole batch, which keeps its code and data in the processor's cache.
        rows = [store.table(shard)[store.row(shard, bucket, nth)].tolist() for shard, nth, _, _ in picks]
        for pick, row, wanted in zip(picks, rows, names, strict=True):
            places, first, last = self._layouts.get(wanted) or self._layout(wanted)
            entry = store.shards[pick.shard]
            descriptor = store.files.opened(entry).descriptor
            start = row[first] - tar.BLOCK
            size = row[last] + row[last + 1] - start
            members: list[Fetched] = []
            if size <= _ONE_READ_BYTES:
                data = os.pread(descriptor, size, start)
                for place in places:
                    offset = row[place] - start
                    members.append(data[offset : offset + row[place + 1]])
            else:
                data = os.pread(descriptor, KEY_BYTES, start)
                for name, place in zip(wanted, places, strict=True):
                    members.append(_read_member(store, entry, name, row[place], row[place + 1]))
            samples.append((key_in(data), members))
        return samples
