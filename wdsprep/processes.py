"""Processes that end with their parent, and the cores that they may use."""

import contextlib
import math
import os
import threading
import time
from pathlib import Path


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
