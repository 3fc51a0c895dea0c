"""Trying again, with growing pauses."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from wdsprep.errors import TransientError
from wdsprep.storage.liveness import limited_wait, seconds_from_environment

T = TypeVar("T")

TRIES = 7
FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 900


class TooManyRequests(TransientError):
    """The server has answered 429, or said the same in its own way."""


_listener: ContextVar[Callable[[], None]] = ContextVar("listener", default=lambda: None)


@contextlib.contextmanager
def on_too_many_requests(listener: Callable[[], None]) -> Iterator[None]:
    """In this thread, `retrying` calls `listener` before it pauses for such an answer. To end the tries, it raises."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def network_timeout() -> float:
    """Seconds of silence after which a connection counts as broken."""
    return seconds_from_environment("WDSPREP_NETWORK_TIMEOUT", 30)


def retrying(attempt: Callable[[], T], tries: int = TRIES, longest_pause: float = _LONGEST_PAUSE) -> T:
    """Calls `attempt` until it no longer raises TransientError. `longest_pause` caps what a server may ask for."""
    for number in range(tries - 1):
        try:
            return attempt()
        except TransientError as fault:
            if isinstance(fault, TooManyRequests):
                _listener.get()()
            # The jitter keeps a thousand workers from coming back at once.
            with limited_wait():
                time.sleep(min(fault.pause, longest_pause) + FIRST_PAUSE * 2**number * random.uniform(0.75, 1.25))
    return attempt()
