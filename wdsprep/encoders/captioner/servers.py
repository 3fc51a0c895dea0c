"""Chooses the server for each request, and how many requests each is given at a time."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from wdsprep.encoders.captioner.base import Outage
from wdsprep.errors import TransientError
from wdsprep.storage.retry import TooManyRequests

_FIRST_ROOM = 32  # a server that answers one request after another must not find hundreds waiting
_REST_SECONDS = 5


class NoConnection(TransientError):
    """The server is not there, or has cut the connection."""


class Stalled(TransientError):
    """The server has not answered in time."""


@dataclass(eq=False)
class Server:
    url: str
    room: int  # for requests in flight. It grows while the answers come in good time.
    in_flight: int = 0
    failures: int = 0  # in a row
    failed_at: float = 0

    @property
    def is_resting(self) -> bool:
        """One that fails at once always has the fewest requests in flight, and would draw all of them."""
        return self.failures >= 3 and time.monotonic() - self.failed_at < _REST_SECONDS


class Servers:
    def __init__(self, urls: Sequence[str], most_each: int, timeout: float) -> None:
        self.all = [Server(url, min(most_each, _FIRST_ROOM)) for url in urls]
        self._most, self._timeout = most_each, timeout
        self._changed, self._closed_for = threading.Condition(), ""

    def close(self, why: str) -> None:
        """No further request is sent."""
        with self._changed:
            self._closed_for = self._closed_for or why
            self._changed.notify_all()

    def _free(self, avoided: Server | None) -> Server | None:
        awake = [x for x in self.all if not x.is_resting] or self.all
        others = [x for x in awake if x is not avoided] or awake
        return min((x for x in others if x.in_flight < x.room), key=lambda x: x.in_flight / x.room, default=None)

    def _take(self, avoided: Server | None) -> Server:
        with self._changed:
            while not (self._closed_for or (server := self._free(avoided))):
                self._changed.wait(1)
            if self._closed_for:
                raise Outage(self._closed_for)
            assert server
            server.in_flight += 1
            return server

    def _give_back(self, server: Server, seconds: float, fault: TransientError | None) -> None:
        with self._changed:
            server.in_flight -= 1
            if isinstance(fault, Stalled):
                server.room //= 2
            elif isinstance(fault, TooManyRequests) or seconds > self._timeout / 2:
                server.room -= 1
            elif not fault:
                server.room += 1
            server.room = max(1, min(server.room, self._most))
            server.failures = server.failures + 1 if fault else 0
            if fault:
                server.failed_at = time.monotonic()
            self._changed.notify(2)  # for this request's place, and for the one that may have been gained

    @contextlib.contextmanager
    def one(self, avoided: Server | None = None) -> Iterator[Server]:
        """Surrounds a request. It waits until a server has room, and takes another than `avoided` if there is one."""
        server, fault = self._take(avoided), None
        start = time.monotonic()
        try:
            yield server
        except TransientError as error:
            fault = error
            raise
        finally:
            self._give_back(server, time.monotonic() - start, fault)
