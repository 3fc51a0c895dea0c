"""Copies in TMPDIR of a remote folder's files, such as a join's index. The processes of a machine share them.

Each user of a copy holds a shared lock on it. The last job to end deletes it, along with any that a killed job left.
"""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from wdsprep.storage.addresses import fingerprint
from wdsprep.storage.output.temporary import Temporary, remove_abandoned, remove_unless_held

_held: dict[Path, BinaryIO] = {}


def _directory() -> Path:
    return Path(tempfile.gettempdir(), f"wdsprep-{os.getuid()}-copies")


def _hold(path: Path) -> bool:
    """False if there is no such file, or if another job has deleted it just before the lock."""
    if path in _held and path.exists():
        return True
    try:
        file = open(path, "rb")
    except FileNotFoundError:
        return False
    with contextlib.suppress(OSError):  # some file systems have no locks
        fcntl.flock(file, fcntl.LOCK_SH)
    _held[path] = file
    return os.fstat(file.fileno()).st_nlink > 0


def shared_copy(url: str, download: Callable[[Path], None]) -> Path:
    """The copy of the file at `url`. If there is none yet, `download` is given a path to write it to."""
    path = _directory() / f"{fingerprint(url, 24)}.copy"
    while not _hold(path):
        temporary = Temporary(path.parent)
        try:
            download(temporary.path)
            if not path.exists():  # else another rank was first
                temporary.path.replace(path)
        finally:
            temporary.discard()
    return path


def release_local_copies() -> None:
    """For the end of a job."""
    while _held:
        with _held.popitem()[1] as file, contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough: a forked worker shares the file
    for path in _directory().glob("*.copy"):
        remove_unless_held(path)
    remove_abandoned(_directory(), idle=False)
