"""torchrun's key-value store, with a limit on every wait.

A `TCPStore` has a timeout for keys that do not come, but none for a host that has frozen or been cut off. Nor does
Ctrl-C reach it.
"""

import os
from collections.abc import Callable, Mapping
from concurrent import futures
from datetime import timedelta
from typing import Any, TypeVar

from wdsprep.errors import describe
from wdsprep.processes import in_background
from wdsprep.storage.liveness import AwakeTimer, seconds_from_environment
from wdsprep.storage.output.patience import POLL_SECONDS

T = TypeVar("T")

_NOTICE_SECONDS = 30
_SHORTEST_PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 2  # an AwakeTimer takes a longer one for a suspension
_LOOKS_PER_SECOND = 256  # of all processes that wait for a key


class LeaderLost(Exception):
    pass


def rank_timeout() -> float:
    """Seconds of silence after which a rank counts as dead."""
    return seconds_from_environment("WDSPREP_RANK_TIMEOUT", 300)


def is_too_long(silence: float, who: str, warn: Callable[[str], None]) -> bool:
    """Well before it is, the user is told."""
    limit = rank_timeout()
    if silence > min(_NOTICE_SECONDS, limit / 2):
        warn(f"waiting for {who}, which is silent, and counts as dead after {limit:g} s (WDSPREP_RANK_TIMEOUT)")
    return silence > limit


def pause_between_looks(waiting: int) -> float:
    """For each of so many processes that wait for a key. The more they are, the less often each asks the store."""
    return min(max(_SHORTEST_PAUSE_SECONDS, waiting / _LOOKS_PER_SECOND), LONGEST_PAUSE_SECONDS)


def connect(host: bool = False) -> Any:
    from torch.distributed import TCPStore

    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    timeout = timedelta(seconds=rank_timeout())
    # `multi_tenant` lets the ranks go on with the server at which srun's tasks have met.
    return TCPStore(address, port, is_master=host, timeout=timeout, wait_for_workers=False, multi_tenant=True)


class KeyValueStore:
    """Each method raises LeaderLost if node 0 is gone or silent."""

    def __init__(self, host: bool, warn: Callable[[str], None]) -> None:
        import torch.distributed  # noqa: F401  # so that the time limit does not cover the import

        self._warn = warn
        self._client = self._ask(lambda: connect(host))

    def _ask(self, request: Callable[[], T]) -> T:
        answer, timer = in_background(request), AwakeTimer()
        while futures.wait([answer], POLL_SECONDS).not_done:
            if is_too_long(timer.seconds(), "node 0", self._warn):
                raise LeaderLost("lost contact with node 0 (it does not answer)")
        try:
            return answer.result()
        except RuntimeError as error:
            raise LeaderLost(f"lost contact with node 0 ({describe(error)[:120]})") from None

    def has(self, key: str) -> bool:
        return self._ask(lambda: self._client.check([key]))

    def get(self, key: str) -> bytes:
        return self._ask(lambda: self._client.get(key))

    def set(self, key: str, value: str | bytes) -> None:
        self._ask(lambda: self._client.set(key, value))

    def get_many(self, keys: list[str]) -> list[bytes]:
        return self._ask(lambda: self._client.multi_get(keys))

    def set_many(self, values: Mapping[str, bytes]) -> None:
        self._ask(lambda: self._client.multi_set(list(values), list(values.values())))

    def add(self, key: str, amount: int) -> int:
        return self._ask(lambda: self._client.add(key, amount))
