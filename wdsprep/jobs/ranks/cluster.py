"""The ranks of a job. They talk through torchrun's own store: no NCCL, and no collective to time out.

Rank 0 leads. It sends the orders of `messages.py`, and every rank's heartbeat carries its progress.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from wdsprep.errors import UsageError
from wdsprep.jobs.claims import Claims, SharedClaims
from wdsprep.jobs.ranks.messages import Message, Order, Report, Status, parse_order
from wdsprep.jobs.ranks.srun import unjoined_tasks
from wdsprep.jobs.ranks.store import (
    LONGEST_PAUSE_SECONDS,
    KeyValueStore,
    LeaderLost,
    connect,
    is_too_long,
    pause_between_looks,
    rank_timeout,
)
from wdsprep.storage.liveness import AwakeTimer

_SHORTEST_BEAT_SECONDS = 0.5
_BEATS_PER_SECOND = 256  # of all ranks together. Rank 0 reads them in the process that feeds its device.
_BEATS_PER_TIMEOUT = 10
_CHUNK = 4 * 2**20  # the store refuses a value over 8 MiB
_KEYS_PER_REQUEST = 2000


class _Beat(Message, frozen=True):
    count: int
    stop: bool
    status: Status


def _beat_seconds(world: int) -> float:
    unhurried = min(world / _BEATS_PER_SECOND, rank_timeout() / _BEATS_PER_TIMEOUT, LONGEST_PAUSE_SECONDS)
    return max(_SHORTEST_BEAT_SECONDS, unhurried)


def _entries(key: str, message: Any) -> Iterator[tuple[str, bytes]]:
    """The store's keys and values for some JSON: its chunks, and last their number, which says that all are there."""
    # Not pydantic's own JSON, which refuses a file name that is not UTF-8.
    data = zlib.compress(json.dumps(message).encode(), 1)
    starts = range(0, len(data), _CHUNK)
    for number, start in enumerate(starts):
        yield f"{key}/{number}", data[start : start + _CHUNK]
    yield key, str(len(starts)).encode()


class Cluster:
    """A job of one process."""

    rank, world = 0, 1

    def __init__(self) -> None:
        self.status: Callable[[], Status] = Status  # this rank's progress
        self.stopping = threading.Event()  # set on the leader, it reaches every rank

    def post(self, units: Iterable[Any]) -> None:
        """From the leader: the units of its next order, as JSON."""

    def send(self, order: Order) -> None:
        """From the leader to all."""

    def collect(self) -> dict[int, Report | None]:
        """The other ranks' replies to the last order; None for a rank that died."""
        return {}

    def statuses(self) -> list[Status]:
        return [self.status()]

    def claims(self, count: int) -> Claims:
        """For the units of the last order."""
        return Claims(count)

    def close(self) -> None:
        pass


class Ranks(Cluster):
    """A job under torchrun, or under any launcher that sets the same variables."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        super().__init__()
        self._warn = warn
        self.rank, self.world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._orders = 0
        self._heard: dict[int, tuple[float, _Beat]] = {}  # when a rank last changed its heartbeat
        self._reported: dict[int, Status] = {}
        self._closed = threading.Event()
        self._timer = AwakeTimer()
        hosts = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._store = KeyValueStore(hosts, warn)
        self._prefix = self._agree_on_prefix()
        self._heart = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._heart.start()

    def _agree_on_prefix(self) -> str:
        """Keys survive a restart, so each rank asks with a fresh token and trusts only the answer to that."""
        token = uuid.uuid4().hex
        if self.rank == 0:
            return f"wdsprep/{token}"
        self._store.set(f"wdsprep/hello/{self.rank}", token)
        return self._store.get(f"wdsprep/welcome/{token}").decode()

    def _beat_key(self, rank: int) -> str:
        return f"{self._prefix}/beat/{rank}"

    def _is_beating(self, store: Any, rank: int) -> bool:
        """On the leader, it also welcomes a rank that asks for the prefix."""
        if rank in self._heard or store.check([self._beat_key(rank)]):
            return True
        hello = f"wdsprep/hello/{rank}"
        if self.rank == 0 and store.check([hello]):
            store.set(f"wdsprep/welcome/{store.get(hello).decode()}", self._prefix)
        return False

    def _listen(self, store: Any) -> None:
        """The leader listens to all, and the others to the leader."""
        others = [0] if self.rank else range(1, self.world)
        ranks = [rank for rank in others if self._is_beating(store, rank)]
        if not ranks:
            return
        for rank, data in zip(ranks, store.multi_get(list(map(self._beat_key, ranks))), strict=True):
            beat = _Beat.model_validate(json.loads(data))
            if rank not in self._heard or beat != self._heard[rank][1]:
                self._heard[rank] = self._timer.seconds(), beat
            if rank == 0 and beat.stop:
                self.stopping.set()

    def _beat(self) -> None:
        with contextlib.suppress(RuntimeError):
            store, count = connect(), 0  # if this thread hangs in it, the main one notices the silence
            while not self._closed.is_set():
                count += 1
                beat = _Beat(count=count, stop=self.stopping.is_set(), status=self.status())
                store.set(self._beat_key(self.rank), json.dumps(beat.model_dump()))
                self._listen(store)
                if self.rank and self._silent(0):
                    break
                self._closed.wait(_beat_seconds(self.world) if self._heard else 0.05)
        self.stopping.set()

    def _silent(self, rank: int) -> bool:
        silence = self._timer.seconds() - self._heard.get(rank, (0.0,))[0]
        return is_too_long(silence, f"rank {rank}", self._warn)

    def _put_all(self, messages: Iterable[tuple[str, Any]]) -> None:
        """Each under its key, many in one request."""
        request: dict[str, bytes] = {}
        size = 0
        for key, message in messages:
            for name, value in _entries(f"{self._prefix}/{key}", message):
                if len(request) == _KEYS_PER_REQUEST or size + len(value) > _CHUNK:
                    self._store.set_many(request)
                    request, size = {}, 0
                request[name] = value
                size += len(value)
        if request:
            self._store.set_many(request)

    def _put(self, key: str, message: Message) -> None:
        self._put_all([(key, message.model_dump())])

    def _read(self, key: str) -> Any:
        key = f"{self._prefix}/{key}"
        count, first = self._store.get_many([key, f"{key}/0"])
        rest = [self._store.get(f"{key}/{number}") for number in range(1, int(count))]
        return json.loads(zlib.decompress(b"".join([first, *rest])))

    def _take(self, key: str, sender: int) -> dict[str, Any] | None:
        """Waits for a message. None if its sender falls silent first."""
        while not self._store.has(f"{self._prefix}/{key}"):
            if self._silent(sender):
                return None
            time.sleep(pause_between_looks(self.world if self.rank else 1))
        return self._read(key)

    def post(self, units: Iterable[Any]) -> None:
        self._put_all((f"unit/{self._orders + 1}/{number}", unit) for number, unit in enumerate(units))

    def posted(self, number: int) -> Any:
        """A unit of the last order."""
        return self._read(f"unit/{self._orders}/{number}")

    def send(self, order: Order) -> None:
        self._orders += 1
        self._put(f"order/{self._orders}", order)

    def receive(self) -> Order:
        self._orders += 1
        if (order := self._take(f"order/{self._orders}", 0)) is None:
            raise LeaderLost("rank 0 has stopped answering")
        return parse_order(order)

    def reply(self, message: Report) -> None:
        self._put(f"reply/{self._orders}/{self.rank}", message)

    def collect(self) -> dict[int, Report | None]:
        replies: dict[int, Report | None] = {}
        for rank in range(1, self.world):
            data = self._take(f"reply/{self._orders}/{rank}", rank)
            reply = replies[rank] = None if data is None else Report.model_validate(data)
            if reply:
                self._reported[rank] = reply.status
        return replies

    def statuses(self) -> list[Status]:
        """Each rank's latest, from its heartbeat or its report. A quick rank reports before it is first heard."""
        latest = {rank: beat.status for rank, (_, beat) in list(self._heard.items())}
        for rank, reported in list(self._reported.items()):
            latest[rank] = max(reported, latest.get(rank, reported), key=lambda status: status.time)
        return [self.status(), *latest.values()]

    def claims(self, count: int) -> Claims:
        return SharedClaims(count, self._store, f"{self._prefix}/claims/{self._orders}", self.rank, self.world)

    def close(self) -> None:
        self._closed.set()
        self._heart.join(5)


def join_cluster(warn: Callable[[str], None]) -> Cluster:
    if unjoined_tasks() > 1:  # the command line has joined them by now, so this is a call from Python
        warn(
            "each of srun's tasks that makes this call does all of its work. To share the work, run the wdsprep "
            "command, or start the script with torchrun. If each task is meant to work alone, set WORLD_SIZE=1"
        )
    if os.environ.get("WORLD_SIZE", "1") == "1" or "RANK" not in os.environ:
        return Cluster()
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UsageError("RANK and WORLD_SIZE are set but MASTER_ADDR is not: use torchrun, or unset them")
    return Ranks(warn)
