"""An output folder on a local or network file system."""

import contextlib
import fcntl
import os
import random
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from wdsprep.errors import UsageError
from wdsprep.format import layout
from wdsprep.storage.folder import Folder, Temporary
from wdsprep.storage.patience import POLL_SECONDS, Wait

_FIRST_LOCK_PAUSE_SECONDS, _LONGEST_LOCK_PAUSE_SECONDS = 0.02, 0.5


def _take_lock(file: BinaryIO, wait: Wait) -> bool:
    """False on a file system that has no locks. It polls, since a blocking `flock` has no limit and no voice.

    The pauses grow, so that hundreds of waiting ranks do not flood the file server that the lock's holder needs.
    """
    pause = _FIRST_LOCK_PAUSE_SECONDS
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            wait.pause(random.uniform(0, pause))
            pause = min(1.5 * pause, _LONGEST_LOCK_PAUSE_SECONDS)
        except OSError:
            return False
        else:
            return True


class LocalFolder(Folder):
    def __init__(self, path: str) -> None:
        super().__init__()
        self._threads = threading.Lock()
        self.root = Path(path).expanduser().resolve()
        self.url = str(self.root)
        self.spool = self.root / layout.TEMPORARY
        if self.root.exists() and not self.root.is_dir():
            raise UsageError(f"{path} is a file; name a folder")

    def read(self, name: str) -> bytes | None:
        try:
            with open(f"{self.url}/{name}", "rb") as file:
                return file.read()
        except FileNotFoundError:
            return None

    def names(self, directory: str = "") -> list[str]:
        try:
            return os.listdir(self.root / directory)
        except FileNotFoundError:
            return []

    def sizes(self) -> dict[str, int]:
        sizes = {}
        for name in self.names():
            with contextlib.suppress(FileNotFoundError):
                sizes[name] = os.stat(f"{self.url}/{name}").st_size
        return sizes

    def exists(self, name: str) -> bool:
        return (self.root / name).exists()

    @contextlib.contextmanager
    def _placing(self, name: str) -> Iterator[Path]:
        """Syncs the directory afterwards, so that no receipt outlives its shard in a power cut."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
        directory = os.open(path.parent, os.O_RDONLY)
        with contextlib.suppress(OSError):  # not every file system can
            os.fsync(directory)
        os.close(directory)

    def publish(self, temporary: Temporary, name: str) -> None:
        with self._placing(name) as path:
            os.replace(temporary.path, path)

    def create(self, name: str, data: bytes) -> bool:
        temporary = self.temporary(data)
        try:
            with self._placing(name) as path:
                try:
                    os.link(temporary.path, path)
                except FileExistsError:
                    return False
                except OSError:  # no hard links, as on exFAT and on mounted buckets
                    if path.exists():
                        return False
                    os.replace(temporary.path, path)
            return True
        finally:
            temporary.discard()

    def move(self, old: str, new: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._placing(new) as path:
            os.replace(self.root / old, path)

    def remove(self, name: str) -> None:
        path = self.root / name
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)

    def local_copy(self, name: str) -> Path:
        return self.root / name

    def location(self, name: str) -> str:
        return f"{self.url}/{name}"

    @contextlib.contextmanager
    def lock(self) -> Iterator[bool]:
        path = self.root / layout.STATE / "lock"
        path.parent.mkdir(parents=True, exist_ok=True)
        wait = Wait(self.patience, f"the lock {path}", "another job holds it, and may be suspended")
        with self._turn(wait), open(path, "ab") as file:
            try:
                yield _take_lock(file, wait)
            finally:
                with contextlib.suppress(OSError):  # closing is not enough: a forked worker shares the file
                    fcntl.flock(file, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def _turn(self, wait: Wait) -> Iterator[None]:
        """This process's threads queue up here, so that only one of them polls the file."""
        while not self._threads.acquire(timeout=POLL_SECONDS):
            wait.check()
        try:
            yield
        finally:
            self._threads.release()
