"""A dataset's files on a local disk."""

import os
from collections import OrderedDict
from pathlib import Path
from typing import Any

from wdsprep.format.manifest import ShardEntry

MAX_OPEN = 300  # well under the usual limit of 1,024 descriptors
DEFAULT_CACHE_BYTES = 100 * 10**9


def damaged(shard: str, fault: str) -> OSError:
    return OSError(f"{shard} {fault}; run `wdsprep verify` on its folder")


class Files:
    """Picklable. Descriptors are opened on first use, in the process that uses them."""

    cache_bytes: int | None = None  # the size of the cache that the shards pass through, if there is one

    def __init__(self, root: str) -> None:
        self.root = self.url = root
        self._open: OrderedDict[str, int] = OrderedDict()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": OrderedDict()}

    def __del__(self, close: Any = os.close) -> None:
        for descriptor in self._open.values():
            close(descriptor)

    def read(self, name: str) -> bytes | None:
        try:
            return Path(self.root, name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _open_shard(self, shard: ShardEntry) -> int:
        try:
            descriptor = os.open(f"{self.root}/{shard.name}", os.O_RDONLY)
        except FileNotFoundError:
            raise damaged(shard.name, "is missing") from None
        size = os.fstat(descriptor).st_size
        if size != shard.bytes:
            os.close(descriptor)
            raise damaged(shard.name, f"has {size:,} bytes and should have {shard.bytes:,}")
        return descriptor

    def descriptor(self, shard: ShardEntry) -> int:
        """Valid until the next call."""
        name = shard.name
        if name not in self._open:
            self._open[name] = self._open_shard(shard)
            if len(self._open) > MAX_OPEN:
                os.close(self._open.popitem(last=False)[1])
        self._open.move_to_end(name)
        return self._open[name]

    def pieces(self, shard: ShardEntry, spans: list[tuple[int, int]], stray: bool = False) -> list[bytes]:
        """`stray` says that the rest of the shard will not be wanted soon."""
        descriptor = self.descriptor(shard)
        return [os.pread(descriptor, size, offset) for offset, size in spans]


def open_files(path: str | os.PathLike[str], cache: str | os.PathLike[str] | None, cache_bytes: int) -> Files:
    location = os.fspath(path).removeprefix("file://")
    if "://" not in location:
        return Files(os.path.abspath(os.path.expanduser(location)))
    from wdsprep.reader.cache import CachedFiles

    return CachedFiles(location.rstrip("/"), cache, cache_bytes)
