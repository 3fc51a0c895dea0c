"""Tells slow work from work that has stalled.

Whatever makes progress in a worker calls `beat`. The device's process watches the count, and replaces a worker
whose count stands still. In any other process, a beat goes unheard.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator

from wdsprep.errors import UsageError

BEAT_SECONDS = 0.1  # how often a process that waits for a good reason says so
_LONGEST_STEP_SECONDS = 2


def seconds_from_environment(name: str, default: float) -> float:
    text = os.environ.get(name) or str(default)
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise UsageError(f"{name} is {text}; set it to a number of seconds above 0, or unset it")


def stall_timeout() -> float:
    """Seconds without progress after which a worker is replaced, or a wait for the output is given up."""
    return seconds_from_environment("WDSPREP_STALL_TIMEOUT", 300)


class AwakeTimer:
    """Counts the seconds in which this process was running. It must be read about once a second, or more often.

    A job that was suspended as a whole must not take its own absence for somebody else's silence.
    """

    def __init__(self) -> None:
        self._last, self._seconds = time.monotonic(), 0.0
        self._longest_step = min(_LONGEST_STEP_SECONDS, stall_timeout() / 2)

    def seconds(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._last, self._longest_step)
        self._last = now
        return self._seconds


def _unheard() -> None:
    pass


_listener: Callable[[], None] = _unheard


def send_beats_to(listener: Callable[[], None]) -> None:
    global _listener
    _listener = listener


def beat() -> None:
    _listener()


@contextlib.contextmanager
def limited_wait() -> Iterator[None]:
    """Keeps beating through a wait that has a time limit of its own."""
    if _listener is _unheard:
        yield
        return
    over = threading.Event()

    def keep_beating() -> None:
        while not over.wait(BEAT_SECONDS):
            beat()

    threading.Thread(target=keep_beating, name="limited-wait", daemon=True).start()
    try:
        yield
    finally:
        over.set()
