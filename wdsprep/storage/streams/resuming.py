"""A remote file that takes itself up again after a break."""

import io
import os
from collections.abc import Callable
from typing import Any, Protocol

from wdsprep.errors import SourceError, TransientError
from wdsprep.storage.liveness import beat
from wdsprep.storage.retry import retrying

_SKIP_BY_READING = 2**20
_CHUNK = 2**20


class Connection(Protocol):
    position: int  # may start before the offset that was asked for

    def read(self, size: int) -> bytes:
        """Raises TransientError if it breaks."""

    def close(self) -> None: ...


class Resuming(io.RawIOBase):
    """A seekable remote file. After a break, `connect(offset)` takes it up where it stopped."""

    def __init__(self, connect: Callable[[int], Connection], size: int | None) -> None:
        self._connect, self._size, self._position = connect, size, 0
        self._connection: Connection | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END and self._size is None:
            raise SourceError("the server does not tell the file's size; download it first")
        position = offset + (0, self._position, self._size or 0)[whence]
        if position < 0:
            raise OSError("seek before the start")
        if not 0 <= position - self._position <= _SKIP_BY_READING:
            self._disconnect()
        self._position = position
        return position

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _read(self, size: int) -> bytes:
        try:
            connection = self._connection = self._connection or self._connect(self._position)
            while (gap := self._position - connection.position) and connection.read(min(gap, _CHUNK)):
                beat()
            data = b"" if gap else connection.read(size)
            if not data and self._size is not None:
                raise TransientError("the connection ended early")
            return data
        except TransientError:
            self._disconnect()
            raise

    def readinto(self, buffer: Any) -> int:
        if not len(buffer) or (self._size is not None and self._position >= self._size):
            return 0
        data = retrying(lambda: self._read(len(buffer)))
        buffer[: len(data)] = data
        self._position += len(data)
        beat()
        return len(data)

    def close(self) -> None:
        self._disconnect()
        super().close()
