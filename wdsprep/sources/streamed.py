"""A video among a sample's files. It is sought where it lies, or else in one temporary copy, and never held whole."""

import functools
import hashlib
import io
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import BinaryIO

import xxhash

from wdsprep.errors import NotDamage, Rejected
from wdsprep.limits import exceeds
from wdsprep.records import SampleFile
from wdsprep.sources.base import Context
from wdsprep.storage.liveness import beat
from wdsprep.storage.streams.windows import Descriptor, open_window

CHUNK = 2**20


def chunks_of(opener: Callable[[], BinaryIO]) -> Iterator[bytes]:
    with opener() as handle:
        yield from iter(functools.partial(handle.read, CHUNK), b"")


class StreamedFile(SampleFile):
    """One pass over its bytes gives both digests and, if it cannot be sought where it lies, the copy."""

    is_streamed = True

    def __init__(
        self,
        name: str,
        size: int,
        context: Context,
        in_place: Callable[[], BinaryIO] | None = None,
        chunks: Callable[[], Iterable[bytes]] | None = None,
    ) -> None:
        """`in_place` opens it where it lies. `chunks` gives it from front to back, and may check it on the way."""
        self.name, self._size, self._context = name, size, context
        self._opener, self._chunks, self._lock = in_place, chunks, threading.Lock()
        self._digests: tuple[str, int] | None = None
        self._refusal: tuple[str, str] | None = None

    def _check_size(self) -> None:
        if self._size > self._context.limits.video_bytes:
            what = f"{self.name} ({self._size:,} bytes)"
            raise Rejected("too_large", exceeds(what, self._context.limits, "video_bytes"))

    def _go_through(self) -> tuple[str, int]:
        sha256, xxh3 = hashlib.sha256(), xxhash.xxh3_128()

        def hashed() -> Iterator[bytes]:
            size = 0
            for chunk in self._chunks() if self._chunks else chunks_of(self.open):
                sha256.update(chunk)
                xxh3.update(chunk)
                size += len(chunk)
                beat()
                yield chunk
            if size != self._size:
                raise Rejected("damaged", f"the source ends inside {self.name}")

        self._check_size()
        if self._opener:
            for _ in hashed():
                pass
        else:
            self._opener = functools.partial(open_window, Descriptor.of_a_copy(hashed()), 0, self._size)
        return sha256.hexdigest(), xxh3.intdigest()

    def _hashed(self) -> tuple[str, int]:
        with self._lock:
            if self._refusal:
                raise Rejected(*self._refusal)
            try:
                self._digests = self._digests or self._go_through()
            except Rejected as rejected:
                self._refusal = rejected.reason, rejected.detail
                raise
            return self._digests

    def sha256(self) -> str:
        return self._hashed()[0]

    def xxh3(self) -> int:
        return self._hashed()[1]

    def open(self) -> BinaryIO:
        self._check_size()
        if self._chunks:
            self._hashed()
        assert self._opener
        return self._opener()

    def read(self) -> bytes:
        self._context.check_size(self.name, self._size)
        with self.open() as handle:
            return handle.read()

    def held(self) -> SampleFile:
        return self


def in_memory(name: str, data: bytes, context: Context) -> StreamedFile:
    return StreamedFile(name, len(data), context, functools.partial(io.BytesIO, data))


def on_disk(path: str, name: str, size: int, modified: int, context: Context) -> StreamedFile:
    """It must keep this size and time for as long as it is used."""

    def check(descriptor: Descriptor) -> None:
        now = os.fstat(descriptor.number)
        if (now.st_size, now.st_mtime_ns) != (size, modified):
            raise NotDamage(f"{name} changed while the job was running")

    def in_place() -> BinaryIO:
        with context.opening(name), open(path, "rb", buffering=0) as file:
            descriptor = Descriptor(file)
        check(descriptor)
        return open_window(descriptor, 0, size, functools.partial(check, descriptor))

    return StreamedFile(name, size, context, in_place)


class Recent:
    """The last videos of one reading of a unit, so that rows which name the same one share its digests and its copy."""

    def __init__(self, most: int = 4) -> None:
        self._files, self._most, self._lock = OrderedDict[Hashable, SampleFile](), most, threading.Lock()

    def get(self, key: Hashable, make: Callable[[], SampleFile]) -> SampleFile:
        with self._lock:
            self._files[key] = file = self._files.pop(key, None) or make()
            if len(self._files) > self._most:
                self._files.popitem(last=False)
            return file
