"""Reading ahead of use: many small reads at once, or one stream in a thread."""

import contextlib
import io
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_CHUNK = 2**20
_CHUNKS_AHEAD = 32


def ahead(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[tuple[T, Future[R]]]:
    """Each item with its call, in order, while the next calls are already running."""
    pool, window = ThreadPoolExecutor(threads), deque[tuple[T, Future[R]]]()
    try:
        for item in items:
            window.append((item, pool.submit(function, item)))
            if len(window) > 2 * threads:
                yield window.popleft()
        yield from window
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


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
