"""Reads many small samples at once, and checks them as checked.py does. Most of a Loader's time is spent here.

The samples are read into a *tray*, one in each row. To make an object for each sample costs as much as to check it,
so the tray and its views serve read after read. Whatever is given out is a copy.
"""

import functools
import mmap
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from wdsprep.dataset.codecs.arrays import NPY_HEADER_BYTES, npy_data_start, parse_npy_header
from wdsprep.dataset.columns import Column
from wdsprep.dataset.files import Mismatch
from wdsprep.dataset.index import MEMBER_FIELDS
from wdsprep.storage.tar import BLOCK

MOST_SAMPLES = 64  # their tars are all open, and their bytes fit the processor's cache
MOST_BYTES = 2**16  # from a sample's first wanted member to the end of its last
_ROW_BYTES = MOST_BYTES + 2 * BLOCK  # with the first one's header and the last one's padding
_BLOCK, _ALMOST_A_BLOCK = np.array(BLOCK, np.uint64), np.array(BLOCK - 1, np.uint64)  # plain ints would be converted


class _Layout(NamedTuple):
    """Where one read lies in the tray."""

    targets: Sequence[list[memoryview]]  # for each sample's system call
    lengths: Sequence[int]  # of those
    packed: Sequence[Sequence[memoryview]]  # [column][sample]: the member with its header and padding
    starts: Sequence[Sequence[int]]  # [column][sample]: where the member's data begins in the tray
    shared_starts: list[int | None]  # for each column: where it begins in a row, if that is the same in all


class _Tray(threading.local):
    """Samples that differ in length seldom give the same layout twice, but their rows often do."""

    def __init__(self) -> None:
        # A slice of a map is a copy in bytes. It is private, so that a forked worker has its own.
        self.memory = mmap.mmap(-1, MOST_SAMPLES * _ROW_BYTES, mmap.MAP_PRIVATE)
        self.rows = np.frombuffer(self.memory, np.uint8).reshape(MOST_SAMPLES, _ROW_BYTES)
        self._view = memoryview(self.memory)
        self._row = functools.lru_cache(4096)(self._lay_out_row)
        self.layout = functools.lru_cache(4)(self._lay_out)

    def _lay_out_row(self, number: int, *fields: int) -> tuple[Any, ...]:
        """Its part of each of a layout's first four fields, one after another."""
        corner, members = number * _ROW_BYTES, len(fields) // 2
        starts = [corner + begin for begin in fields[:members]]
        stops = [start + blocks * BLOCK for start, blocks in zip(starts, fields[members:], strict=True)]
        packed = [self._view[start - BLOCK : stop] for start, stop in zip(starts, stops, strict=True)]
        return [self._view[corner : max(stops)]], max(stops) - corner, *packed, *starts

    def _lay_out(self, begins: bytes, blocks: bytes, samples: int) -> _Layout:
        """Of each member: where its data begins in its row, and how many blocks that takes."""
        fields = np.frombuffer(begins + blocks, np.uint64).reshape(-1, samples).tolist()
        members = len(fields) // 2
        targets, lengths, *rest = zip(*map(self._row, range(samples), *fields), strict=True)
        shared = [own[0] if own.count(own[0]) == samples else None for own in fields[:members]]
        return _Layout(targets, lengths, rest[:members], rest[members:], shared)


_tray = _Tray()


def _stacked(members: np.ndarray) -> np.ndarray | None:
    """The values of `[sample, byte]` of .npy members. None if they differ in their shapes."""
    heads = members[:, :NPY_HEADER_BYTES].tobytes()
    head = heads[:NPY_HEADER_BYTES]
    if heads != head * len(members) or npy_data_start(head) != NPY_HEADER_BYTES:
        return None
    dtype, shape = parse_npy_header(head)
    return np.ndarray((len(members), *shape), dtype, members[:, NPY_HEADER_BYTES:].copy())


def _column(layout: _Layout, number: int, sizes: list[int], column: Column) -> list[bytes] | np.ndarray:
    start, size = layout.shared_starts[number], sizes[0]
    if start and size and sizes.count(size) == len(sizes) and column.is_array:
        stack = _stacked(_tray.rows[: len(sizes), start : start + size])
        if stack is not None:
            return stack
    memory, starts = _tray.memory, layout.starts[number]
    return [memory[at : at + length] for at, length in zip(starts, sizes, strict=True)]


@functools.cache
def _fields_at(places: tuple[int, ...]) -> np.ndarray:
    """`[field, member]`: where these members' MEMBER_FIELDS stand in a row."""
    return np.add.outer(range(len(MEMBER_FIELDS)), places)


def read_many(
    descriptors: Sequence[int], rows: np.ndarray, places: tuple[int, ...], columns: Sequence[Column]
) -> list[list[bytes] | np.ndarray]:
    """`checked.read_members` for each row, as columns. Arrays of one shape come stacked. `columns` are the tar's."""
    fields = rows.T.take(_fields_at(places), 0)
    offsets, sizes, checksums = fields[0], fields[1], fields[2]  # each is [member, sample]
    starts = offsets[places.index(min(places))] - _BLOCK
    layout = _tray.layout((offsets - starts).tobytes(), ((sizes + _ALMOST_A_BLOCK) // _BLOCK).tobytes(), len(rows))
    reads = map(os.preadv, descriptors, layout.targets, starts.tolist())
    digests = [map(xxh3_64_intdigest, members) for members in layout.packed]
    found = list(zip(reads, *digests, strict=True))  # so each sample is hashed at once, from the nearest cache
    if found != list(zip(layout.lengths, *checksums.tolist(), strict=True)):
        raise Mismatch
    return [_column(layout, at, own, columns[places[at] // 3]) for at, own in enumerate(sizes.tolist())]
