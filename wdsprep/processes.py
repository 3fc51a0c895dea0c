"""Processes that end with their parent, and the cores that they may use."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_PR_SET_PDEATHSIG = 1


def die_with_parent(parent: int | None = None) -> None:
    """SIGKILL gives a parent no chance to end its children, so each child watches for itself."""
    expected = parent or os.getppid()

    def watch() -> None:
        while os.getppid() == expected:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def die_with_parent_even_if_frozen() -> None:
    """A stopped process cannot watch for itself, but Linux can. The thread that forked it must outlive it."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_with_descendants(pid: int) -> None:
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                member.kill()


def is_stopped(pid: int) -> bool:
    """As by SIGSTOP or a debugger."""
    import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def in_background(function: Callable[[], R]) -> Future[R]:
    """Calls it in a thread that can be left behind. Python would wait at its exit for a pool's thread."""
    result = Future[R]()

    def work() -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return result


def usable_cores() -> int:
    """Within the affinity mask and a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def unchanged(item: object) -> object:
    """A DataLoader's `collate_fn` that, unlike a lambda, reaches a spawned worker."""
    return item


class ResizablePool:
    """A pool of threads whose size may change from one call to the next."""

    def __init__(self) -> None:
        self._pool: ThreadPoolExecutor | None = None
        self._threads = 1

    def map(self, function: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
        if threads != self._threads:
            self.close()
            self._pool, self._threads = ThreadPoolExecutor(threads) if threads > 1 else None, threads
        return list(self._pool.map(function, items) if self._pool else map(function, items))

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
