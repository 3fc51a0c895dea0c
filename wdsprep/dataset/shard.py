"""One output shard and its table of offsets."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from wdsprep.dataset.codecs.arrays import ArrayView, Member
from wdsprep.dataset.columns import Column
from wdsprep.dataset.manifest import Shard
from wdsprep.dataset.view_sizes import count_view_buckets, size_of
from wdsprep.records import Size
from wdsprep.storage import tar


def bucket_name(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def stored_size(members: Sequence[Member]) -> int:
    return sum(tar.BLOCK + len(data) + -len(data) % tar.BLOCK for data in members)


class ShardWriter:
    """Appends samples to a tar, hashing it and noting where each member lies. `sized` are the `sized_columns`."""

    def __init__(self, name: str, file: BinaryIO, suffixes: Sequence[str], sized: Sequence[Column] = ()) -> None:
        self.name, self.size = name, 0
        self._file = file
        self._suffixes = [b"." + suffix.encode() for suffix in suffixes]
        self._sized = [(suffixes.index(column.member), column) for column in sized]
        self._hash = hashlib.sha256()
        self._rows = array("q")
        self._view_sizes = array("q")
        self._buckets: Counter[Size] = Counter()
        self._blocks: list[bytes | memoryview] = []  # not yet written
        self._small: list[bytes] = []  # what comes after them, to be joined into one

    def _end_block(self) -> None:
        self._blocks.append(b"".join(self._small))
        self._small.clear()

    def add(self, key: str, size: Size, members: Sequence[Member]) -> None:
        stem = key.encode()
        self._rows.extend(size)
        self._buckets[size] += 1
        for at, column in self._sized:
            self._view_sizes.extend(size_of(column, members[at]))
        for suffix, member in zip(self._suffixes, members, strict=True):
            length = len(member)
            header, padding = tar.header(stem + suffix, length), tar.padding(length)
            if isinstance(member, ArrayView):
                self._small += (header, member.header)
                self._end_block()
                self._blocks.append(member.data)
                self._small.append(padding)
            else:
                self._small += (header, member, padding)
            self._rows.extend((self.size + tar.BLOCK, length))
            self.size += tar.BLOCK + length + len(padding)

    def add_packed(self, data: memoryview, table: np.ndarray) -> None:
        """Appends samples that are in tar form. `table` has their sizes, and their members' places in `data`."""
        for row in range(len(table)):
            for at, column in self._sized:
                offset, length = table[row, 2 + 2 * at : 4 + 2 * at].tolist()
                self._view_sizes.extend(size_of(column, bytes(data[offset : offset + length])))
        table = table.astype(np.int64)
        table[:, 2::2] += self.size
        self._rows.frombytes(table.tobytes())
        self._buckets.update(zip(table[:, 0].tolist(), table[:, 1].tolist(), strict=True))
        self._end_block()
        self._blocks.append(data)
        self.size += len(data)

    def flush(self) -> None:
        """Hashes and writes in large blocks. Both let go of the GIL, so several shards can grow at once."""
        self._end_block()
        blocks, self._blocks = self._blocks, []
        for block in blocks:
            self._hash.update(block)
            self._file.write(block)

    def finish(self) -> tuple[Shard, np.ndarray]:
        """The shard's record, and a row per sample: width, height, each member's offset and size, the views' sizes."""
        self._small.append(tar.END)
        self.flush()
        samples = self._buckets.total()
        table = np.hstack([np.array(x, np.int64).reshape(samples, -1) for x in (self._rows, self._view_sizes)])
        shard = Shard(
            name=self.name,
            samples=samples,
            bytes=self.size + len(tar.END),
            sha256=self._hash.hexdigest(),
            buckets={bucket_name(size): count for size, count in sorted(self._buckets.items())},
            view_buckets=count_view_buckets(table, len(self._suffixes)),
        )
        return shard, table
