"""Trying again, with growing pauses. tenacity runs the loops."""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

import tenacity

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


def backoff(longest: float = _LONGEST_PAUSE) -> tenacity.wait.wait_base:
    """Pauses that double. Half of each is left to chance, which keeps a thousand workers from coming back at once."""
    first, most = FIRST_PAUSE * 2 / 3, longest / 2
    return tenacity.wait_exponential(first, most) + tenacity.wait_random_exponential(first, most)


def _fault(state: tenacity.RetryCallState) -> TransientError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, TransientError)
    return error


def _tell_listener(state: tenacity.RetryCallState) -> None:
    if isinstance(_fault(state), TooManyRequests):
        _listener.get()()


def _sleep(seconds: float) -> None:
    with limited_wait():
        time.sleep(seconds)


def retrying(attempt: Callable[[], T], tries: int = TRIES, longest_pause: float = _LONGEST_PAUSE) -> T:
    """Calls `attempt` until it no longer raises TransientError. `longest_pause` caps what a server may ask for."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TransientError),
        stop=tenacity.stop_after_attempt(tries),
        wait=lambda state: min(_fault(state).pause, longest_pause) + backoff()(state),
        before_sleep=_tell_listener,
        sleep=_sleep,
        reraise=True,
    )(attempt)
