"""A stretch of a local file that reads as a file of its own, and temporary files to make such stretches of."""

import io
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

from wdsprep.storage.liveness import beat

_BUFFER = 2**16


class Descriptor:
    """An open file that any number of windows share. It is closed when the last reference to it goes."""

    def __init__(self, file: Any) -> None:
        """`file` may be closed afterwards."""
        self.number = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.number)

    @classmethod
    def of_a_copy(cls, chunks: Iterable[bytes]) -> "Descriptor":
        """The copy lies in TMPDIR and has no name there, so not even a kill leaves it behind."""
        with tempfile.TemporaryFile() as copy:
            copy.writelines(chunks)
            copy.flush()
            return cls(copy)


class _Window(io.RawIOBase):
    def __init__(self, descriptor: Descriptor, start: int, size: int) -> None:
        self._descriptor: Descriptor | None = descriptor
        self._start, self._size, self._position = start, size, 0
        self.failure: OSError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), self._size - self._position)
        if wanted <= 0 or not self._descriptor:
            return 0
        try:
            data = os.pread(self._descriptor.number, wanted, self._start + self._position)
        except OSError as error:
            self.failure = error
            raise
        buffer[: len(data)] = data
        self._position += len(data)
        beat()
        return len(data)

    def close(self) -> None:
        self._descriptor = None
        super().close()


class _Checked(io.BufferedReader):
    """A decoder takes a disk's failure, or a file that is being rewritten, for a damaged video. This does not."""

    def __init__(self, window: _Window, check: Callable[[], None] | None) -> None:
        super().__init__(window, _BUFFER)
        self._window, self._check = window, check

    def __exit__(self, kind: type[BaseException] | None, *rest: Any) -> None:
        check, self._check = self._check, None
        self.close()
        if kind is None or issubclass(kind, Exception):
            if check:
                check()
            if self._window.failure:
                raise self._window.failure


def open_window(descriptor: Descriptor, start: int, size: int, check: Callable[[], None] | None = None) -> BinaryIO:
    """`check` is called at the end of the `with` block, and raises if the file has changed."""
    return _Checked(_Window(descriptor, start, size), check)
