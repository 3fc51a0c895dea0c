"""The cache on the local disk, which the processes of one machine share. Its files are named after a tar's SHA-256:

SHA.shard           a remote tar, byte for byte
SHA.shard-download  a download in progress, which is also the lock that keeps others from repeating it
SHA.shard-index     the index of a tar, local or remote, that has none beside it
SHA.shard-indexing  the lock of the process that makes that index
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from wdsprep.dataset.remote.locks import is_at, locked

SHARD, DOWNLOAD, _INDEX, _INDEXING = ".shard", ".shard-download", ".shard-index", ".shard-indexing"
_ABANDONED_SECONDS = 3600


class CacheFolder:
    def __init__(self, path: str | os.PathLike[str] | None, size: int) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self.path, self.size = Path(path or Path(home, "wdsprep")), size

    def __str__(self) -> str:
        return str(self.path)

    def file(self, sha256: str, suffix: str = SHARD) -> Path:
        return self.path / f"{sha256}{suffix}"

    def room_lock(self) -> contextlib.AbstractContextManager[int]:
        """Held while the cache's files are counted, so that two downloads do not take the same room."""
        return locked(self.path / "locks" / "room", f"making room in {self}")

    def make_room(self, needed: int) -> None:
        """The least recently used go first. A download in progress counts at its full size."""
        statuses = {}
        for path in self.path.glob(f"*{SHARD}*"):
            with contextlib.suppress(FileNotFoundError):
                statuses[path] = path.stat()
        excess = sum(status.st_size for status in statuses.values()) + needed - self.size
        for path, status in sorted(statuses.items(), key=lambda entry: entry[1].st_mtime_ns):
            if excess <= 0:
                return
            if path.suffix in (SHARD, _INDEX) or status.st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink(missing_ok=True)
                excess -= status.st_size

    @contextlib.contextmanager
    def working_on(self, path: Path, activity: str) -> Iterator[int]:
        """Locks a file that lasts only as long as the work, and gives its descriptor."""
        with locked(path, activity) as descriptor:
            try:
                yield descriptor
            finally:
                if is_at(descriptor, path):
                    path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def making_index(self, sha256: str, activity: str) -> Iterator[Callable[[], None]]:
        """Gives a function that shows progress to those who wait. A cache that is read-only just costs time."""
        with contextlib.ExitStack() as stack:
            try:
                lock = stack.enter_context(self.working_on(self.file(sha256, _INDEXING), activity))
            except OSError:
                lock = None
            yield (lambda: None) if lock is None else functools.partial(os.utime, lock)

    def read_index(self, sha256: str) -> bytes | None:
        path, data = self.file(sha256, _INDEX), None
        with contextlib.suppress(OSError):
            data = path.read_bytes()
            os.utime(path)
        return data

    def save_index(self, sha256: str, data: bytes) -> None:
        """A reader that meets half a file finds that it lacks its digest, and waits for the lock."""
        with contextlib.suppress(OSError), self.room_lock():
            self.make_room(len(data))
            self.file(sha256, _INDEX).write_bytes(data)
