"""Samples in tar form, one after another, handled many at a time.

Taking a small sample apart and putting it together again costs several times as much as copying it. So a sample is
moved as one piece, and NumPy writes its new KEY into its headers.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from wdsprep.dataset import layout
from wdsprep.storage import tar

BATCH_BYTES = 4 * 2**20

# The fields of a tar header. The two numbers are in octal digits.
_NAME, _SIZE, _CHECKSUM = slice(0, 100), slice(124, 135), slice(148, 154)
_POSITION_DIGITS = 8  # at the end of a KEY


def _numbers(digits: np.ndarray) -> np.ndarray:
    """Octal text along the last axis."""
    return (digits.astype(np.int64) - ord("0")) @ 8 ** np.arange(digits.shape[-1])[::-1]


def _digits(numbers: np.ndarray, base: int, count: int) -> np.ndarray:
    return (numbers[..., None] // base ** np.arange(count)[::-1] % base + ord("0")).astype(np.uint8)


def checksum(sample: bytes | memoryview) -> int:
    """Tells that the bytes that are copied are those that the survey saw."""
    return xxhash.xxh3_64_intdigest(sample) & 0xFFFFFFFF


def batches(lengths: np.ndarray) -> Iterator[slice]:
    """Cuts samples of these lengths into runs of about BATCH_BYTES."""
    ends, start = np.cumsum(lengths, dtype=np.int64), 0
    while start < len(ends):
        stop = int(np.searchsorted(ends, ends[start] + BATCH_BYTES))
        yield slice(start, stop)
        start = stop


def pack(members: Sequence[bytes]) -> bytes:
    """One sample, with no names yet."""
    return b"".join(part for data in members for part in (tar.header(b"", len(data)), data, tar.padding(len(data))))


class Packed:
    def __init__(self, data: bytes | bytearray, lengths: np.ndarray, members: Sequence[str]) -> None:
        """Finds each member through its header. Raises ValueError if the samples are not as `lengths` says."""
        self.data, self.members = memoryview(data), members
        self._blocks = np.frombuffer(data, np.uint8).reshape(-1, tar.BLOCK)
        self._headers = np.empty((len(lengths), len(members)), np.int64)  # in blocks
        self.sizes = np.empty_like(self._headers)
        ends = np.cumsum(lengths, dtype=np.int64)
        block = (ends - lengths) // tar.BLOCK
        for number in range(len(members)):
            if block.min() < 0 or block.max() >= len(self._blocks):
                raise ValueError("a member lies outside its sample")
            sizes = _numbers(self._blocks[block, _SIZE])
            self._headers[:, number], self.sizes[:, number] = block, sizes
            block = block + 1 + (sizes + tar.BLOCK - 1) // tar.BLOCK
        if not np.array_equal(block * tar.BLOCK, ends):
            raise ValueError("a sample does not end with its last member")
        self.offsets = (self._headers + 1) * tar.BLOCK

    def __len__(self) -> int:
        return len(self.sizes)

    def keys(self) -> list[str]:
        names = self._blocks[self._headers[:, 0], _NAME]
        return [name.tobytes().partition(b".")[0].decode() for name in names]

    def column(self, member: str, rows: np.ndarray | slice = slice(None)) -> list[bytes]:
        number = self.members.index(member)
        starts = self.offsets[rows, number]
        stops = starts + self.sizes[rows, number]
        return [self.data[start:stop].tobytes() for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]

    def rename(self, unit: int, first_position: int) -> None:
        """Gives the samples the KEYs from that position on, in place."""
        key = layout.sample_key(unit, 0)
        width = _NAME.stop
        templates = np.array([f"{key}.{member}".encode() for member in self.members], f"S{width}")
        names = np.tile(templates.view(np.uint8).reshape(-1, width), (len(self), 1, 1))
        positions = np.arange(first_position, first_position + len(self))
        names[..., len(key) - _POSITION_DIGITS : len(key)] = _digits(positions, 10, _POSITION_DIGITS)[:, None]
        # A header's checksum is the sum of its bytes.
        change = names.sum(-1, np.int32) - self._blocks[self._headers, _NAME].sum(-1, np.int32)
        checksums = _numbers(self._blocks[self._headers, _CHECKSUM]) + change
        self._blocks[self._headers, _NAME] = names
        self._blocks[self._headers, _CHECKSUM] = _digits(checksums, 8, _CHECKSUM.stop - _CHECKSUM.start)
