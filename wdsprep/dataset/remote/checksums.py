"""Checks each read from the local copy of a remote shard.

The manifest's SHA-256 covers a whole shard, so it is too slow for one read, and says nothing about what happens to the
copy afterwards. Nor do a file's size and times, since a failing disk changes neither. So the pass that checks the
SHA-256 also notes a fast checksum of each block, and each read compares the blocks that it touches.
"""

import hashlib
import os
from array import array
from collections.abc import Iterable, Sequence

from xxhash import xxh3_64_intdigest

from wdsprep.dataset.files import OpenShard, Span
from wdsprep.dataset.manifest import ShardEntry

CHUNK = 2**20  # a whole number of blocks of either size
_SMALL_BLOCK, _LARGE_BLOCK = 2**13, 2**16
_TYPE = "Q"


class DamagedCopy(Exception):
    """The local copy of a shard no longer holds what was fetched."""


def _salt(shard: ShardEntry) -> int:
    """Goes into each checksum, so that another shard does not pass even if its checksums came with it."""
    return xxh3_64_intdigest(shard.sha256.encode())


def _block_size(shard: ShardEntry) -> int:
    """Large blocks need fewer calls, but would make the read of a small sample many times its size."""
    if shard.bytes >= 4 * _LARGE_BLOCK * shard.samples:
        return _LARGE_BLOCK
    return _SMALL_BLOCK


def checksums_size(shard: ShardEntry) -> int:
    return len(range(0, shard.bytes, _block_size(shard))) * array(_TYPE).itemsize


def block_checksums(shard: ShardEntry, chunks: Iterable[bytes]) -> bytes | None:
    """None unless the chunks, each of `CHUNK` bytes but the last, have the shard's SHA-256."""
    digest, checksums = hashlib.sha256(), array(_TYPE)
    block, salt = _block_size(shard), _salt(shard)
    for chunk in chunks:
        digest.update(chunk)
        view = memoryview(chunk)
        checksums.extend(xxh3_64_intdigest(view[at : at + block]) ^ salt for at in range(0, len(chunk), block))
    if digest.hexdigest() != shard.sha256:
        return None
    return checksums.tobytes()


class CheckedShard(OpenShard):
    """Returns the bytes that were fetched, or raises DamagedCopy."""

    def __init__(self, descriptor: int, shard: ShardEntry, checksums: bytes) -> None:
        super().__init__(descriptor)
        self._size, self._block, self._salt = shard.bytes, _block_size(shard), _salt(shard)
        self._checksums = array(_TYPE, checksums)

    def _read_blocks(self, start: int, stop: int) -> tuple[int, bytes]:
        """The offset of the first block that a range touches, and the bytes of all those blocks."""
        block = self._block
        start -= start % block
        size = min(stop + -stop % block, self._size) - start
        if size <= 0:
            return start, b""
        try:
            data = os.pread(self.descriptor, size, start)
        except OSError as error:  # a bad sector, or a stale handle on a network file system
            raise DamagedCopy from error
        view = memoryview(data)
        for at in range(0, size, block):
            if xxh3_64_intdigest(view[at : at + block]) ^ self._salt != self._checksums[(start + at) // block]:
                raise DamagedCopy
        return start, data

    def pieces(self, spans: Sequence[Span]) -> list[bytes]:
        """Spans that lie close together share one read."""
        start, data = 0, b""
        low, high = min(spans)[0], sum(max(spans))
        if high - low <= _LARGE_BLOCK:
            start, data = self._read_blocks(low, high)
        pieces = []
        for offset, size in spans:
            is_at_hand = start <= offset and offset + size <= start + len(data)
            if not is_at_hand:
                start, data = self._read_blocks(offset, offset + size)
            pieces.append(data[offset - start : offset - start + size])
        return pieces
