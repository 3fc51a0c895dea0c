"""Local files on their way to a final name, and how those of dead processes are told from the others."""

import contextlib
import fcntl
import os
import socket
import time
import uuid
from pathlib import Path
from typing import Self

from wdsprep.storage.addresses import fingerprint

_FRESH_SECONDS = 24 * 3600  # long enough for a job that was suspended, and for clocks that disagree


def _this_host() -> str:
    """Containers on different machines may have one name, so this also holds the kernel's ID where there is one."""
    kernel = ""
    with contextlib.suppress(OSError):
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text()
    return fingerprint(socket.gethostname() + kernel)


class Temporary:
    """Its name tells its host, and its lock tells that host that its process lives."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        while True:
            self.path = directory / f"{_this_host()}-{uuid.uuid4().hex}.tmp"
            self.file = open(self.path, "xb")
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(self.file, fcntl.LOCK_EX)
            if self.path.exists():  # else another job swept it away just before the lock
                return
            self.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.discard()

    def sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()
        with contextlib.suppress(OSError):  # closing flushes, and the disk may be full
            self.file.close()


def remove_unless_held(path: Path, without_locks: bool = False) -> None:
    """Deletes a file that no process holds a lock on. `without_locks` says whether to do so where there are none."""
    with contextlib.suppress(OSError), open(path, "r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError) or not without_locks:
                return
        path.unlink()


def remove_abandoned(directory: Path, idle: bool) -> None:
    """A lock may hold on its own host alone, so another host's file stays for as long as it is fresh."""
    host = _this_host()
    for path in directory.glob("*.tmp"):
        with contextlib.suppress(OSError):
            is_stale = time.time() - path.stat().st_mtime > _FRESH_SECONDS
            if is_stale or path.name.startswith(host):
                remove_unless_held(path, without_locks=idle or is_stale)
