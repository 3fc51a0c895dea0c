"""A dataset's files on a local disk, and the errors of any dataset's files. Nothing here checks what it reads."""

import contextlib
import functools
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from wdsprep.dataset import layout
from wdsprep.dataset.manifest import TarRecord
from wdsprep.dataset.remote.folder import CacheFolder
from wdsprep.records import Span

T = TypeVar("T")

MAX_OPEN = 300  # well under the usual limit of 1,024 descriptors
DEFAULT_CACHE_BYTES = 100 * 10**9
CHUNK = 2**20


class DamagedFile(OSError):
    """A stored file is not what the manifest says. Any other OSError says nothing about the file."""

    file: str
    fault: str


class DatasetChanged(OSError):
    """The folder no longer holds the version of the dataset that was opened."""


class Mismatch(Exception):
    """Some bytes do not have their checksum. The fault may lie in the stored file, in a copy, or on the way."""


def damaged(file: str, fault: str) -> DamagedFile:
    error = DamagedFile(f"{file} {fault}; run `wdsprep verify` on its folder")
    error.file, error.fault = file, fault
    return error


class OpenFile:
    """Owns a descriptor, and closes it when the last reference is dropped."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.pread: Callable[[int, int], bytes] = functools.partial(os.pread, descriptor)  # takes a size and an offset

    def __del__(self, close: Any = os.close) -> None:
        close(self.descriptor)

    def chunks(self) -> Iterator[bytes]:
        offset = 0
        while chunk := self.pread(CHUNK, offset):
            offset += len(chunk)
            yield chunk


class Files:
    """Picklable. Tars are opened on first use, in the process that uses them. Another thread needs its own copy."""

    is_remote = False

    def __init__(self, root: str, max_open: int = MAX_OPEN, cache: CacheFolder | None = None) -> None:
        self.root = self.url = root
        self.cache = cache  # of a local dataset, it only keeps the indexes that had to be rebuilt
        self._max_open = max_open
        self._open: OrderedDict[str, OpenFile] = OrderedDict()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": OrderedDict()}

    def read(self, name: str, span: Span | None = None) -> bytes | None:
        """A small file, or a part of one. None if it is not there."""
        start, stop = span or (0, None)
        try:
            with open(Path(self.root, name), "rb") as file:
                file.seek(start if start >= 0 else max(0, os.fstat(file.fileno()).st_size + start))
                return file.read(-1 if stop is None else stop - start)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_optional(self, name: str, span: Span | None = None) -> bytes | None:
        """The same for a file that is often not there. A bucket that may not be listed refuses such a file."""
        try:
            return self.read(name, span)
        except PermissionError:
            return None

    def exists(self, name: str) -> bool:
        """For a small file."""
        return self.read_optional(name) is not None

    def read_range(self, tar: TarRecord, start: int, stop: int) -> bytes | None:
        """A part of a remote tar, straight from the server. None if that cannot be had."""
        return None

    def _open_if_there(self, name: str) -> OpenFile | None:
        """Nobody needs the right to read the folder of the working state."""
        unseen = (OSError,) if name.startswith(layout.STATE) else (FileNotFoundError,)
        with contextlib.suppress(*unseen):
            return OpenFile(os.open(f"{self.root}/{name}", os.O_RDONLY))
        return None

    def _open_tar(self, tar: TarRecord) -> OpenFile:
        """It may be aside. `add` and `drop` move it from there to its name, and an update the other way."""
        named = self._open_if_there(layout.aside(tar.name, tar.sha256)) or self._open_if_there(tar.name)
        if not (opened := self._open_if_there(layout.aside(tar.name, tar.sha256)) or named):
            raise damaged(tar.name, "is missing")
        size = os.fstat(opened.descriptor).st_size
        if size != tar.bytes:
            raise damaged(tar.name, f"has {size:,} bytes and should have {tar.bytes:,}")
        return opened

    def _has_room_for(self, tar: TarRecord) -> bool:
        return len(self._open) < self._max_open

    def opened(self, tar: TarRecord) -> OpenFile:
        name = tar.name
        if name in self._open:
            self._open.move_to_end(name)
            return self._open[name]
        while not self._has_room_for(tar):
            self._open.popitem(last=False)
        self._open[name] = self._open_tar(tar)
        return self._open[name]

    def with_sound_copy(self, tar: TarRecord, read: Callable[..., T], *arguments: Any) -> T:
        """Calls `read` with the open tar and the arguments, and decides what a Mismatch from it means."""
        try:
            return read(self.opened(tar), *arguments)
        except Mismatch:
            raise damaged(tar.name, "does not have its checksum") from None
