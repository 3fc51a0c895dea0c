"""Streams that mend themselves, read ahead, or come from a command."""

import contextlib
import hashlib
import io
import os
import queue
import subprocess
import threading
from collections.abc import Callable
from typing import Any, BinaryIO, Protocol

from wdsprep.errors import SourceError, TransientError, Unreachable
from wdsprep.storage.liveness import beat
from wdsprep.storage.retry import retrying

_SKIP_BY_READING = 2**20
_CHUNK = 2**20
_CHUNKS_AHEAD = 32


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


class ReadAhead(io.RawIOBase):
    """Keeps a thread reading, so that the network is busy while the worker decodes. It owns `stream`."""

    def __init__(self, stream: io.RawIOBase) -> None:
        self._chunks: queue.Queue[bytes | Exception] = queue.Queue(_CHUNKS_AHEAD)
        self._stream, self._rest, self._ended = stream, memoryview(b""), False
        self._stop = threading.Event()
        threading.Thread(target=self._fill, name="read-ahead", daemon=True).start()

    def _fill(self) -> None:
        chunk = bytearray()
        with self._stream:
            try:
                while not self._stop.is_set() and (data := self._stream.read(_CHUNK)):
                    chunk += data
                    if len(chunk) >= _CHUNK or self._chunks.empty():
                        self._put(bytes(chunk))
                        chunk.clear()
                last: bytes | Exception = b""
            except Exception as error:
                last = error
        for item in [bytes(chunk), last] if chunk else [last]:
            self._put(item)

    def _put(self, item: bytes | Exception) -> None:
        while not self._stop.is_set():
            with contextlib.suppress(queue.Full):
                return self._chunks.put(item, timeout=0.2)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest and not self._ended:
            item = self._chunks.get()
            self._ended = not item or isinstance(item, Exception)
            if isinstance(item, Exception):
                raise item
            self._rest = memoryview(item)
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count

    def close(self) -> None:
        self._stop.set()
        super().close()


class CommandOutput(io.RawIOBase):
    """What a shell command prints. If the command fails, so does the stream."""

    def __init__(self, command: str) -> None:
        # Its stderr is dropped, because commands repeat their credentials in their errors.
        self._process = subprocess.Popen(
            command, shell=True, bufsize=0, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._process.stdout.readinto(buffer)  # type: ignore[union-attr]
        beat()
        if not count and (status := self._process.wait()):
            raise Unreachable(f"its command exited with status {status}; run it by hand to see why")
        return count

    def close(self) -> None:
        self._process.stdout.close()  # type: ignore[union-attr]
        self._process.kill()
        self._process.wait()
        super().close()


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
