"""A dataset's files, on a local disk or behind a bounded cache."""

import contextlib
import fcntl
import hashlib
import os
import re
import time
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from wdsprep.errors import UsageError

T = TypeVar("T")

PAUSES = (0.5, 2, 8, 30)
MAX_OPEN = 300  # well under the usual limit of 1,024 descriptors
DEFAULT_CACHE_BYTES = 100 * 10**9


def damaged(shard: str, fault: str) -> OSError:
    return OSError(f"{shard} {fault}; run `wdsprep verify` on its folder")


def _persistently(attempt: Callable[[], T]) -> T:
    """A week of training must not end on one bad answer."""
    for pause in PAUSES:
        try:
            return attempt()
        except Exception as error:
            # Over HTTP, fsspec reports any failed request as a missing file, with the real fault as the cause.
            if isinstance(error, FileNotFoundError) and isinstance(error.__cause__, FileNotFoundError | None):
                raise
            if isinstance(error, PermissionError) or getattr(error.__cause__ or error, "status", None) in (401, 403):
                raise PermissionError("the server refuses access to the dataset; check your credentials") from None
            time.sleep(pause)
    return attempt()


class Files:
    """Picklable. Descriptors are opened on first use, in the process that uses them."""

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

    def _open_shard(self, shard: dict[str, Any]) -> int:
        try:
            descriptor = os.open(f"{self.root}/{shard['name']}", os.O_RDONLY)
        except FileNotFoundError:
            raise damaged(shard["name"], "is missing") from None
        if (size := os.fstat(descriptor).st_size) != shard["bytes"]:
            os.close(descriptor)
            raise damaged(shard["name"], f"has {size:,} bytes and should have {shard['bytes']:,}")
        return descriptor

    def descriptor(self, shard: dict[str, Any]) -> int:
        """Valid until the next call. `shard` is an entry of the manifest."""
        name = shard["name"]
        if name not in self._open:
            self._open[name] = self._open_shard(shard)
            if len(self._open) > MAX_OPEN:
                os.close(self._open.popitem(last=False)[1])
        self._open.move_to_end(name)
        return self._open[name]

    def pieces(self, shard: dict[str, Any], spans: list[tuple[int, int]], stray: bool = False) -> list[bytes]:
        """`stray` says that the rest of the shard will not be wanted soon."""
        descriptor = self.descriptor(shard)
        return [os.pread(descriptor, size, offset) for offset, size in spans]


class CachedFiles(Files):
    """Whole shards are fetched, checked and kept. Processes on one machine share the cache."""

    def __init__(self, url: str, cache: str | None, most_bytes: int) -> None:
        super().__init__(url)
        self.url = re.sub(r"(?<=://)[^/]*:[^/]*@", "", url)
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        self.cache, self.most_bytes = Path(cache or Path(home, "wdsprep")), most_bytes
        self._checked = 0.0

    def _remote(self, name: str) -> tuple[Any, str]:
        import fsspec

        options: dict[str, Any] = {}
        if self.root.startswith("http"):  # by default a body must arrive within five minutes, and proxies are ignored
            from aiohttp import ClientTimeout

            options["client_kwargs"] = {
                "timeout": ClientTimeout(None, sock_connect=30, sock_read=60),
                "trust_env": True,
            }
        try:
            return fsspec.core.url_to_fs(
                f"{self.root}/{name}", use_listings_cache=False, **options
            )  # cached per process
        except (ImportError, ValueError) as error:
            raise UsageError(f"cannot open {self.url}: {error}") from None

    def read(self, name: str) -> bytes | None:
        filesystem, path = self._remote(name)
        try:
            return _persistently(lambda: filesystem.cat_file(path))
        except FileNotFoundError:
            return None

    def _path(self, shard: dict[str, Any]) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", shard["sha256"]):
            raise damaged(shard["name"], "has no checksum in the manifest")
        return self.cache / f"{shard['sha256']}.shard"

    def _make_room(self, needed: int) -> None:
        """The least recently used go first. A download in progress counts at its full size."""
        entries = []
        for path in self.cache.glob("*.shard*"):
            with contextlib.suppress(FileNotFoundError):
                entries.append((path.stat(), path))
        excess = sum(status.st_size for status, _ in entries) + needed - self.most_bytes
        for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns):
            if excess > 0 and (path.suffix == ".shard" or status.st_mtime < time.time() - 3600):
                path.unlink(missing_ok=True)
                excess -= status.st_size

    def _download(self, shard: dict[str, Any], path: Path) -> int:
        partial, digest = path.with_suffix(".shard-partial"), hashlib.sha256()
        filesystem, remote = self._remote(shard["name"])
        with open(partial, "wb") as file:
            try:
                with self._locked("room"):
                    self._make_room(shard["bytes"])
                    file.truncate(shard["bytes"])
                with filesystem.open(remote, "rb", block_size=0 if self.root.startswith("http") else 2**24) as source:
                    while chunk := source.read(2**24):
                        digest.update(chunk)
                        file.write(chunk)
                if digest.hexdigest() != shard["sha256"]:
                    raise damaged(shard["name"], "does not have its checksum")
                file.flush()
                descriptor = os.open(partial, os.O_RDONLY)
                partial.replace(path)
                return descriptor
            finally:
                partial.unlink(missing_ok=True)

    def _fetch(self, shard: dict[str, Any], path: Path) -> int:
        try:
            return _persistently(lambda: self._download(shard, path))
        except FileNotFoundError:
            raise damaged(shard["name"], "is missing") from None

    @contextlib.contextmanager
    def _locked(self, name: str) -> Any:
        (self.cache / "locks").mkdir(parents=True, exist_ok=True)
        with open(self.cache / "locks" / name, "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _open_shard(self, shard: dict[str, Any]) -> int:
        path = self._path(shard)
        with self._locked(path.name[:2]):
            try:
                descriptor = os.open(path, os.O_RDONLY)
            except FileNotFoundError:
                descriptor = self._fetch(shard, path)
        os.utime(descriptor)
        return descriptor

    def descriptor(self, shard: dict[str, Any]) -> int:
        if shard["name"] not in self._open or time.monotonic() - self._checked > 5:
            self._checked = time.monotonic()
            for name, descriptor in list(self._open.items()):  # an evicted shard takes room while it is open
                if not os.fstat(descriptor).st_nlink and name != shard["name"]:
                    os.close(self._open.pop(name))
        return super().descriptor(shard)

    def pieces(self, shard: dict[str, Any], spans: list[tuple[int, int]], stray: bool = False) -> list[bytes]:
        if stray and not self._path(shard).exists():
            filesystem, path = self._remote(shard["name"])
            start, stop = min(offset for offset, _ in spans), max(offset + size for offset, size in spans)
            if len(data := _persistently(lambda: filesystem.cat_file(path, start=start, end=stop))) == stop - start:
                return [data[offset - start : offset - start + size] for offset, size in spans]
        return super().pieces(shard, spans)


def open_files(path: str | os.PathLike[str], cache: str | os.PathLike[str] | None, most_bytes: int) -> Files:
    location = os.fspath(path).removeprefix("file://")
    if "://" not in location:
        return Files(os.path.abspath(os.path.expanduser(location)))
    return CachedFiles(location.rstrip("/"), None if cache is None else os.fspath(cache), most_bytes)
