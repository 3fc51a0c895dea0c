"""Samples in tar form, one after another, handled many at a time.

Taking a small sample apart and putting it together again costs several times as much as copying it. So a sample is
moved as one piece, and NumPy finds its members.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from wdsprep.dataset.columns import name_in_tar
from wdsprep.storage import tar

BATCH_BYTES = 4 * 2**20

_SIZE = slice(124, 135)  # in a tar header, as octal digits


def _numbers(digits: np.ndarray) -> np.ndarray:
    """Octal text along the last axis."""
    return (digits.astype(np.int64) - ord("0")) @ 8 ** np.arange(digits.shape[-1])[::-1]


def batches(lengths: np.ndarray) -> Iterator[slice]:
    """Cuts samples of these lengths into runs of about BATCH_BYTES."""
    ends, start = np.cumsum(lengths, dtype=np.int64), 0
    while start < len(ends):
        stop = int(np.searchsorted(ends, ends[start] + BATCH_BYTES))
        yield slice(start, stop)
        start = stop


def pack(key: str, members: Mapping[str, bytes]) -> bytes:
    """One sample. Its members are by their names after the KEY."""
    headers = (tar.header(f"{key}.{name_in_tar(name, len(x))}".encode(), len(x)) for name, x in members.items())
    return b"".join(head + data + tar.padding(len(data)) for head, data in zip(headers, members.values(), strict=True))


class Packed:
    def __init__(self, samples: Sequence[bytes], members: Sequence[str]) -> None:
        """The samples are those of the checked reader, or of `pack`."""
        data, lengths = b"".join(samples), np.array(list(map(len, samples)), np.int64)
        self.data, self.members = memoryview(data), members
        self.offsets, self.sizes = np.empty((2, len(samples), len(members)), np.int64)
        blocks, block = np.frombuffer(data, np.uint8).reshape(-1, tar.BLOCK), (lengths.cumsum() - lengths) // tar.BLOCK
        for number in range(len(members)):
            sizes = _numbers(blocks[block, _SIZE])
            self.offsets[:, number], self.sizes[:, number] = (block + 1) * tar.BLOCK, sizes
            block = block + 1 + (sizes + tar.BLOCK - 1) // tar.BLOCK

    def __len__(self) -> int:
        return len(self.sizes)

    def column(self, member: str, rows: np.ndarray | slice = slice(None)) -> list[bytes]:
        number = self.members.index(member)
        starts = self.offsets[rows, number]
        stops = starts + self.sizes[rows, number]
        return [self.data[start:stop].tobytes() for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
