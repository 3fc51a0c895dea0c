"""Reads many small samples at once, and checks them as checked.py does. Most of a Loader's time is spent here.

The samples are read into a *tray*, one in each row. To make an object for each sample costs as much as to check it,
so the tray and its views serve read after read. Whatever is given out is a copy.
"""

import functools
import mmap
import os
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from wdsprep.dataset.codecs.arrays import NPY_HEADER_BYTES, npy_data_start, parse_npy_header
from wdsprep.dataset.columns import Column
from wdsprep.dataset.files import Mismatch
from wdsprep.dataset.index import MEMBER_FIELDS
from wdsprep.storage.tar import BLOCK

MOST_SAMPLES = 64  # their tars are all open, and their bytes fit the processor's cache
MOST_BYTES = 2**16  # from a sample's first wanted member to the end of its last
_BLOCK, _ALMOST_A_BLOCK = np.array(BLOCK, np.uint64), np.array(BLOCK - 1, np.uint64)  # plain ints would be converted


class _Layout(NamedTuple):
    """Where one read lies in the tray."""

    rows: np.ndarray  # [sample, byte]
    targets: list[list[memoryview]]  # for each sample's system call
    lengths: list[int]  # of those
    packed: list[list[memoryview]]  # [column][sample]: the member with its header and padding
    starts: list[list[int]]  # [column][sample]: where the member's data begins in the tray
    shared_starts: list[int | None]  # for each column: where it begins in a row, if that is the same in all


class _Tray(threading.local):
    def __init__(self) -> None:
        # A slice of a map is a copy in bytes. It is private, so that a forked worker has its own.
        self.memory = mmap.mmap(-1, MOST_SAMPLES * (MOST_BYTES + 2 * BLOCK), mmap.MAP_PRIVATE)
        self.layout = functools.lru_cache(16)(self._lay_out)

    def _lay_out(self, begins: bytes, blocks: bytes, samples: int) -> _Layout:
        """Of each member: where its data begins in its row, and how many blocks that takes."""
        data, counts = (np.frombuffer(each, np.int64).reshape(-1, samples) for each in (begins, blocks))
        first, last, view = data - BLOCK, data + counts * BLOCK, memoryview(self.memory)
        lengths, width = last.max(0).tolist(), int(last.max())
        corners = range(0, samples * width, width)
        spans = zip((first + corners).tolist(), (last + corners).tolist(), strict=True)
        return _Layout(
            rows=np.frombuffer(view, np.uint8, samples * width).reshape(samples, width),
            targets=[[view[corner : corner + length]] for corner, length in zip(corners, lengths, strict=True)],
            lengths=lengths,
            packed=[[view[span] for span in map(slice, starts, stops)] for starts, stops in spans],
            starts=(data + corners).tolist(),
            shared_starts=[own[0] if len(set(own)) == 1 else None for own in data.tolist()],
        )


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
        stack = _stacked(layout.rows[:, start : start + size])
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
