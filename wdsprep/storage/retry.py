"""Trying again, with growing pauses."""

import os
import random
import time
from collections.abc import Callable
from typing import TypeVar

from wdsprep.errors import Passing

T = TypeVar("T")

TRIES = 7
FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 900


def network_timeout() -> float:
    """Seconds of silence after which a connection counts as broken."""
    return float(os.environ.get("WDSPREP_NETWORK_TIMEOUT", 30))


def retrying(attempt: Callable[[], T]) -> T:
    for number in range(TRIES - 1):
        try:
            return attempt()
        except Passing as fault:
            # The jitter keeps a thousand workers from coming back at once.
            time.sleep(min(fault.pause, _LONGEST_PAUSE) + FIRST_PAUSE * 2**number * random.uniform(0.75, 1.25))
    return attempt()
