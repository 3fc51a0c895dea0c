"""A remote dataset's files, behind a bounded cache on the local disk."""

import contextlib
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from wdsprep.errors import NotDamage, SourceError, TransientError
from wdsprep.format.manifest import ShardEntry
from wdsprep.reader.files import Files, damaged
from wdsprep.storage.addresses import scrub
from wdsprep.storage.files import File, read_remote
from wdsprep.storage.retry import retrying

_TRIES_FOR_A_CHECKSUM = 3


@contextlib.contextmanager
def _as_os_errors(what: str) -> Iterator[None]:
    """A trainer knows nothing of sources and units, so it gets Python's own errors."""
    try:
        yield
    except SourceError as error:
        status = getattr(error, "status", None)
        if status in (404, 410):
            raise FileNotFoundError(what) from None
        if status in (401, 403):
            raise PermissionError("the server refuses access to the dataset; check your credentials") from None
        raise OSError(f"cannot fetch {what}: {error}") from None


class CachedFiles(Files):
    """Whole shards are fetched, checked and kept. Processes on one machine share the cache."""

    cache_bytes: int

    def __init__(self, url: str, cache: str | os.PathLike[str] | None, cache_bytes: int) -> None:
        super().__init__(url)
        self.url, self.cache_bytes = scrub(url), cache_bytes
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        self.cache = Path(cache or Path(home, "wdsprep"))
        self._checked = 0.0

    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), _as_os_errors(f"{self.url}/{name}"):
            return read_remote(f"{self.root}/{name}", span)
        return None

    def _path(self, shard: ShardEntry) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", shard.sha256):
            raise damaged(shard.name, "has no checksum in the manifest")
        return self.cache / f"{shard.sha256}.shard"

    def _make_room(self, needed: int) -> None:
        """The least recently used go first. A download in progress counts at its full size."""
        entries = []
        for path in self.cache.glob("*.shard*"):
            with contextlib.suppress(FileNotFoundError):
                entries.append((path.stat(), path))
        excess = sum(status.st_size for status, _ in entries) + needed - self.cache_bytes
        for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns):
            is_in_progress = path.suffix != ".shard" and status.st_mtime >= time.time() - 3600
            if excess > 0 and not is_in_progress:
                path.unlink(missing_ok=True)
                excess -= status.st_size

    def _copy(self, shard: ShardEntry, file: BinaryIO) -> None:
        """One whole download. The stream mends a broken connection by itself."""
        digest, remote = hashlib.sha256(), File(f"{self.root}/{shard.name}", shard.name, shard.bytes)
        file.seek(0)
        with _as_os_errors(f"{self.url}/{shard.name}"), contextlib.suppress(NotDamage), remote.open() as source:
            while chunk := source.read(2**24):  # NotDamage says that its size or its stamp is not what it was
                digest.update(chunk)
                file.write(chunk)
        if digest.hexdigest() != shard.sha256:
            raise TransientError("does not have its checksum")

    def _download(self, shard: ShardEntry, path: Path) -> int:
        partial = path.with_suffix(".shard-partial")
        try:
            with open(partial, "wb") as file:
                with self._locked("room"):
                    self._make_room(shard.bytes)
                    file.truncate(shard.bytes)
                retrying(lambda: self._copy(shard, file), _TRIES_FOR_A_CHECKSUM)
            descriptor = os.open(partial, os.O_RDONLY)
            partial.replace(path)
            return descriptor
        except FileNotFoundError:
            raise damaged(shard.name, "is missing") from None
        except TransientError as fault:
            raise damaged(shard.name, str(fault)) from None
        finally:
            partial.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        (self.cache / "locks").mkdir(parents=True, exist_ok=True)
        with open(self.cache / "locks" / name, "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _open_shard(self, shard: ShardEntry) -> int:
        path = self._path(shard)
        with self._locked(path.name[:2]):
            try:
                descriptor = os.open(path, os.O_RDONLY)
            except FileNotFoundError:
                descriptor = self._download(shard, path)
        os.utime(descriptor)
        return descriptor

    def descriptor(self, shard: ShardEntry) -> int:
        if shard.name not in self._open or time.monotonic() - self._checked > 5:
            self._checked = time.monotonic()
            for name, descriptor in list(self._open.items()):  # an evicted shard takes room while it is open
                if not os.fstat(descriptor).st_nlink and name != shard.name:
                    os.close(self._open.pop(name))
        return super().descriptor(shard)

    def pieces(self, shard: ShardEntry, spans: list[tuple[int, int]], stray: bool = False) -> list[bytes]:
        if stray and not self._path(shard).exists():
            start, stop = min(offset for offset, _ in spans), max(offset + size for offset, size in spans)
            data = self.read(shard.name, (start, stop)) or b""
            if len(data) == stop - start:
                return [data[offset - start : offset - start + size] for offset, size in spans]
        return super().pieces(shard, spans)
