"""One output shard and its table of offsets."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from wdsprep.format import tar
from wdsprep.records import Shard, Size


def bucket_name(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def stored_size(members: Sequence[bytes]) -> int:
    return sum(tar.BLOCK + len(data) + -len(data) % tar.BLOCK for data in members)


class ShardWriter:
    """Appends samples to a tar, hashing it and noting where each member lies."""

    def __init__(self, name: str, file: BinaryIO, suffixes: Sequence[str]) -> None:
        self.name, self.size = name, 0
        self._file = file
        self._suffixes = [b"." + suffix.encode() for suffix in suffixes]
        self._hash = hashlib.sha256()
        self._rows = array("q")
        self._buckets: Counter[Size] = Counter()
        self._unwritten: list[bytes] = []

    def add(self, key: str, size: Size, members: Sequence[bytes]) -> None:
        stem = key.encode()
        self._rows.extend(size)
        self._buckets[size] += 1
        for suffix, data in zip(self._suffixes, members, strict=True):
            padding = tar.padding(len(data))
            self._unwritten += (tar.header(stem + suffix, len(data)), data, padding)
            self._rows.extend((self.size + tar.BLOCK, len(data)))
            self.size += tar.BLOCK + len(data) + len(padding)

    def flush(self) -> None:
        """One large write and one large hash: both let go of the GIL."""
        data = b"".join(self._unwritten)
        self._unwritten.clear()
        self._hash.update(data)
        self._file.write(data)

    def finish(self) -> tuple[Shard, np.ndarray]:
        """The shard's record, and a row per sample: width, height, then each member's offset and size."""
        self._unwritten.append(tar.END)
        self.flush()
        shard = Shard(
            name=self.name,
            samples=self._buckets.total(),
            bytes=self.size + len(tar.END),
            sha256=self._hash.hexdigest(),
            buckets={bucket_name(size): count for size, count in sorted(self._buckets.items())},
        )
        return shard, np.frombuffer(self._rows, np.int64).reshape(shard.samples, -1)
