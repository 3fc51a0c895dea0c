"""Processes that end with their parent, and the cores that they may use."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def die_with_parent(parent: int | None = None) -> None:
    """SIGKILL gives a parent no chance to end its children, so each child watches for itself."""
    expected = parent or os.getppid()

    def watch() -> None:
        while os.getppid() == expected:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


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


def is_worker_death(error: BaseException) -> bool:
    """torch reports a DataLoader worker's death from a signal handler, so this error can be raised anywhere."""
    return isinstance(error, RuntimeError) and "DataLoader worker" in str(error)
