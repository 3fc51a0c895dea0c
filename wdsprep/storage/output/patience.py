"""Waits for an output folder. Each says what it waits for, has a limit, and can be called off."""

import math
import sys
import time
from collections.abc import Callable

from wdsprep.errors import OutputError
from wdsprep.storage.liveness import AwakeTimer, beat, stall_timeout
from wdsprep.text import printable, storable

POLL_SECONDS = 0.1
_FIRST_NOTICE_SECONDS = 3
_SECONDS_BETWEEN_NOTICES = 30


def _print_warning(text: str) -> None:
    print(printable(storable(f"warning: {text}")), file=sys.stderr, flush=True)


class Patience:
    """Shared by all threads that use one folder. Once one of them gives up, the others do too."""

    def __init__(self) -> None:
        self.warn: Callable[[str], None] = _print_warning
        self._why_over = ""
        self._last_notice = -math.inf

    def call_off(self, why: str) -> None:
        self._why_over = self._why_over or why

    def raise_if_over(self) -> None:
        if self._why_over:
            raise OutputError(self._why_over)

    @property
    def has_given_notice(self) -> bool:
        return self._last_notice > -math.inf

    def give_notice(self, text: str) -> None:
        if time.monotonic() - self._last_notice > _SECONDS_BETWEEN_NOTICES:
            self._last_notice = time.monotonic()
            self.warn(text)


class Wait:
    """One wait. `what` and `why` complete the sentence "waiting for WHAT: WHY"."""

    def __init__(self, patience: Patience, what: str, why: str) -> None:
        self.why = why
        self._patience, self._what = patience, what
        self._timer, self._limit = AwakeTimer(), stall_timeout()

    def check(self, allowance: float = 0) -> None:
        """Raises OutputError at the limit. `allowance` is time that the work itself may take, which is no waiting."""
        beat()
        self._patience.raise_if_over()
        waited = self._timer.seconds() - allowance
        if waited > self._limit:
            self._patience.call_off(f"gave up on {self._what} after {self._limit:g} s: {self.why}")
            self._patience.raise_if_over()
        if waited > min(_FIRST_NOTICE_SECONDS, self._limit / 3):
            self._patience.give_notice(
                f"waiting for {self._what}: {self.why}. "
                f"Giving up in {self._limit - waited:.0f} s (WDSPREP_STALL_TIMEOUT)"
            )

    def pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.check()
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, POLL_SECONDS))
            self.check()
