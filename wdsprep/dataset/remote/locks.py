"""Locks among the processes that share a cache, which a frozen holder cannot keep.

These locks only save work and room. What is read from the cache is checked anyway, so it is safe to take one away.
The filelock library cannot do that: it sees no difference between a slow download and a frozen process.
"""

import contextlib
import fcntl
import logging
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

from wdsprep.storage.output.locks import try_lock
from wdsprep.storage.retry import network_timeout

_POLL_SECONDS = 0.01
_QUIET_SECONDS = 2.0

_log = logging.getLogger(__name__)
_last_report = -math.inf


def is_at(descriptor: int, path: Path) -> bool:
    """Whether the open file still has this name."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _report_wait(activity: str, limit: float) -> None:
    """At most one line in `limit` seconds, since workers often wait for each other's downloads."""
    global _last_report
    if time.monotonic() - _last_report >= limit:
        _last_report = time.monotonic()
        _log.warning("wdsprep: waiting for another process that is %s, unless it stalls for %g s", activity, limit)


def _acquire(descriptor: int, path: Path, activity: str) -> bool:
    """Waits for the lock. False if the file has lost its name meanwhile, so that the caller must open it anew."""
    limit = network_timeout()
    started = last_progress = time.monotonic()
    last_change = os.fstat(descriptor).st_mtime_ns
    while not try_lock(descriptor):
        if not is_at(descriptor, path):
            return False
        now, change = time.monotonic(), os.fstat(descriptor).st_mtime_ns
        if change != last_change:
            last_change, last_progress = change, now
        if now - started > min(_QUIET_SECONDS, limit / 2):
            _report_wait(activity, limit)
        if now - last_progress > limit:
            _log.warning("wdsprep: taking over from a process that stalled while it was %s", activity)
            path.unlink(missing_ok=True)
            return False
        time.sleep(_POLL_SECONDS)
    return is_at(descriptor, path)


@contextlib.contextmanager
def locked(path: Path, activity: str) -> Iterator[int]:
    """Creates and locks a file, and gives its descriptor. `activity` tells a waiting user what the holder does.

    The holder shows its progress by writing to the file. If it writes nothing for as long as a connection may be
    silent, a waiter deletes the file and locks a new one. So a frozen process delays the others only once.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if _acquire(descriptor, path, activity):
                os.utime(descriptor)
                yield descriptor
                return
        finally:
            with contextlib.suppress(OSError):  # closing is not enough while a duplicate of the descriptor is open
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)
