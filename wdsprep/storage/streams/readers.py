"""Reading at offsets in a stream that cannot seek."""

import hashlib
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


class HashingReader(ForwardReader):
    """Hashes every byte that it passes."""

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream)
        self._digest = hashlib.sha256()

    def _take(self, size: int) -> bytes:
        self._digest.update(data := super()._take(size))
        return data

    def finish(self) -> str:
        """The SHA-256 of the whole stream."""
        self.read_at(2**62, 0)
        return self._digest.hexdigest()
