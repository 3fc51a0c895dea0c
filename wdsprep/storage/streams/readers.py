"""Reading at offsets in a stream that cannot seek."""

from typing import BinaryIO

_CHUNK = 2**20


class ForwardReader:
    """Reading at offsets that only grow, on a stream."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.position = stream, 0

    def _take(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.position += len(data)
        return data

    def read_at(self, offset: int, size: int) -> bytes:
        while self.position < offset and self._take(min(offset - self.position, _CHUNK)):
            pass
        return self._take(size)
