"""A dataset's files on a local disk."""

import os
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wdsprep.dataset.manifest import ShardEntry

MAX_OPEN = 300  # well under the usual limit of 1,024 descriptors
DEFAULT_CACHE_BYTES = 100 * 10**9

Span = tuple[int, int]  # an offset and a size


def damaged(shard: str, fault: str) -> OSError:
    return OSError(f"{shard} {fault}; run `wdsprep verify` on its folder")


class OpenShard:
    """Owns a descriptor, and closes it when the last reference is dropped."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __del__(self, close: Any = os.close) -> None:
        close(self.descriptor)

    def pieces(self, spans: Sequence[Span]) -> list[bytes]:
        return [os.pread(self.descriptor, size, offset) for offset, size in spans]


class Files:
    """Picklable. Shards are opened on first use, in the process that uses them."""

    cache_bytes: int | None = None  # the size of the cache that the shards pass through, if there is one

    def __init__(self, root: str, max_open: int = MAX_OPEN) -> None:
        self.root = self.url = root
        self._max_open = max_open
        self._open: OrderedDict[str, OpenShard] = OrderedDict()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": OrderedDict()}

    def read(self, name: str) -> bytes | None:
        try:
            return Path(self.root, name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _open_shard(self, shard: ShardEntry) -> OpenShard:
        try:
            opened = OpenShard(os.open(f"{self.root}/{shard.name}", os.O_RDONLY))
        except FileNotFoundError:
            raise damaged(shard.name, "is missing") from None
        size = os.fstat(opened.descriptor).st_size
        if size != shard.bytes:
            raise damaged(shard.name, f"has {size:,} bytes and should have {shard.bytes:,}")
        return opened

    def prefetch(self, shards: Sequence[ShardEntry], threads: int) -> None:
        """Gets ready to read these shards. Local ones need nothing."""

    def opened(self, shard: ShardEntry) -> OpenShard:
        """It stays open at least until another shard is asked for."""
        name = shard.name
        if name not in self._open:
            if len(self._open) >= self._max_open:
                self._open.popitem(last=False)
            self._open[name] = self._open_shard(shard)
        self._open.move_to_end(name)
        return self._open[name]

    def pieces(self, shard: ShardEntry, spans: Sequence[Span], stray: bool = False) -> list[bytes]:
        """The bytes of each span. `stray` says that the rest of the shard will not be wanted soon."""
        return self.opened(shard).pieces(spans)


def _locate(path: str | os.PathLike[str]) -> str:
    """An absolute path, or a URL."""
    location = os.fspath(path).removeprefix("file://")
    if "://" in location:
        return location.rstrip("/")
    return os.path.abspath(os.path.expanduser(location))


def open_files(
    path: str | os.PathLike[str], cache: str | os.PathLike[str] | None, cache_bytes: int, max_open: int = MAX_OPEN
) -> Files:
    """For training, which reads a dataset many times. Remote shards stay in `cache`, or else in the home cache."""
    location = _locate(path)
    if os.path.isabs(location):
        return Files(location, max_open)
    from wdsprep.dataset.remote.cache import CachedFiles

    return CachedFiles(location, cache, cache_bytes, max_open)


def open_uncached(path: str | os.PathLike[str], shards_at_once: int) -> Files:
    """For a command, which must leave nothing behind. Only the last few remote shards take room, while it runs."""
    location = _locate(path)
    if os.path.isabs(location):
        return Files(location)
    from wdsprep.dataset.remote.files import RemoteFiles

    return RemoteFiles(location, shards_at_once)
