"""The ranks of a job. They talk through torchrun's own store: no NCCL, and no collective to time out.

Rank 0 leads: it sends orders, the others answer each with a report, and every rank's heartbeat carries
its progress.
"""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from wdsprep.errors import UsageError, describe
from wdsprep.records import Task

_BEAT_SECONDS = 0.5
_CHUNK = 4 * 2**20  # the store refuses a value over 8 MiB


class LeaderLost(Exception):
    pass


def _patience() -> float:
    """Seconds of silence after which a rank counts as dead."""
    return float(os.environ.get("WDSPREP_RANK_TIMEOUT", 300))


def _connect(host: bool = False) -> Any:
    from torch.distributed import TCPStore

    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return TCPStore(address, port, is_master=host, timeout=timedelta(seconds=_patience()), wait_for_workers=False)


@dataclass(frozen=True)
class _FileClaims:
    """One rank's workers count by appending to a file, which leaves no lock for a killed worker to hold."""

    tasks: Sequence[Task]
    path: str

    def __iter__(self) -> Iterator[Task]:
        with open(self.path, "ab", buffering=0) as counter:
            while counter.write(b".") and (number := counter.tell() - 1) < len(self.tasks):
                yield self.tasks[number]


@dataclass(frozen=True)
class _StoreClaims:
    """The first `dealt` tasks of each rank are its own, so that all get some. The rest go to who asks."""

    tasks: Sequence[Task]
    prefix: str
    rank: int
    world: int
    dealt: int

    def __iter__(self) -> Iterator[Task]:
        store = _connect()  # a connection inherited through fork would hand out the same number twice
        while True:
            turn = store.add(f"{self.prefix}/{self.rank}", 1) - 1
            if turn < self.dealt:
                number = turn * self.world + self.rank
            else:
                number = self.dealt * self.world + store.add(f"{self.prefix}/shared", 1) - 1
            if number >= len(self.tasks):
                return
            yield self.tasks[number]


class Cluster:
    """A job of one process."""

    rank = local_rank = 0
    world = local_world = 1

    def __init__(self) -> None:
        self.status: Callable[[], dict[str, Any]] = dict  # this rank's progress
        self.stopping = threading.Event()  # set on the leader, it reaches every rank

    def send(self, order: dict[str, Any]) -> None:
        """From the leader to all."""

    def collect(self) -> dict[int, dict[str, Any] | None]:
        """The other ranks' reports on the last order; None for a rank that died."""
        return {}

    def statuses(self) -> list[dict[str, Any]]:
        return [self.status()]

    @contextlib.contextmanager
    def claims(self, tasks: Sequence[Task], dealt: int) -> Iterator[_FileClaims | _StoreClaims]:
        with tempfile.TemporaryFile() as counter:
            # Reopened by each worker; nameless on Linux, so that a kill leaves nothing behind.
            if os.path.exists(path := f"/proc/{os.getpid()}/fd/{counter.fileno()}"):
                yield _FileClaims(tasks, path)
                return
        with tempfile.NamedTemporaryFile(prefix="wdsprep-") as named:
            yield _FileClaims(tasks, named.name)

    def close(self) -> None:
        pass


class Ranks(Cluster):
    """A job under torchrun, or under any launcher that sets the same variables."""

    def __init__(self) -> None:
        super().__init__()
        self.rank, self.world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.local_world = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._orders = 0
        self._heard: dict[int, tuple[float, dict[str, Any]]] = {}  # when a rank last changed its heartbeat
        self._final: dict[int, dict[str, Any]] = {}
        self._closed = threading.Event()
        self._started = time.monotonic()
        hosts = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        with self._talking():
            self._store = _connect(hosts)
            self._prefix = self._agree_on_prefix()
        self._heart = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._heart.start()

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise LeaderLost(f"lost contact with node 0 ({describe(error)[:120]})") from None

    def _agree_on_prefix(self) -> str:
        """Keys survive a restart, so each rank asks with a fresh token and trusts only the answer to that."""
        token = uuid.uuid4().hex
        if self.rank == 0:
            return f"wdsprep/{token}"
        self._store.set(f"wdsprep/hello/{self.rank}", token)
        return self._store.get(f"wdsprep/welcome/{token}").decode()

    def _listen(self, store: Any, rank: int) -> None:
        key = f"{self._prefix}/beat/{rank}"
        if rank in self._heard or store.check([key]):
            beat = json.loads(store.get(key))
            if rank not in self._heard or beat != self._heard[rank][1]:
                self._heard[rank] = time.monotonic(), beat
            if rank == 0 and beat["stop"]:
                self.stopping.set()
        elif self.rank == 0 and store.check([hello := f"wdsprep/hello/{rank}"]):
            store.set(f"wdsprep/welcome/{store.get(hello).decode()}", self._prefix)

    def _beat(self) -> None:
        with contextlib.suppress(RuntimeError):
            store, count = _connect(), 0
            while not self._closed.is_set():
                count += 1
                beat = {"count": count, "stop": self.stopping.is_set(), "status": self.status()}
                store.set(f"{self._prefix}/beat/{self.rank}", json.dumps(beat))
                for rank in [0] if self.rank else range(1, self.world):
                    self._listen(store, rank)
                if self.rank and self._silent(0):
                    break
                self._closed.wait(_BEAT_SECONDS if self._heard else 0.05)
        self.stopping.set()

    def _silent(self, rank: int) -> bool:
        return time.monotonic() - self._heard.get(rank, (self._started,))[0] > _patience()

    def _put(self, key: str, value: dict[str, Any]) -> None:
        data = zlib.compress(json.dumps(value).encode(), 1)
        chunks = [data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK)]
        with self._talking():
            for number, chunk in enumerate(chunks):
                self._store.set(f"{self._prefix}/{key}/{number}", chunk)
            self._store.set(f"{self._prefix}/{key}", str(len(chunks)))

    def _take(self, key: str, sender: int) -> dict[str, Any] | None:
        key = f"{self._prefix}/{key}"
        with self._talking():
            while not self._store.check([key]):
                if self._silent(sender):
                    return None
                time.sleep(0.05)
            chunks = [self._store.get(f"{key}/{number}") for number in range(int(self._store.get(key)))]
        return json.loads(zlib.decompress(b"".join(chunks)))

    def send(self, order: dict[str, Any]) -> None:
        self._orders += 1
        self._put(f"order/{self._orders}", order)

    def receive(self) -> dict[str, Any]:
        self._orders += 1
        if (order := self._take(f"order/{self._orders}", 0)) is None:
            raise LeaderLost("rank 0 has stopped answering")
        return order

    def report(self, report: dict[str, Any]) -> None:
        self._put(f"report/{self._orders}/{self.rank}", report | {"status": self.status()})

    def collect(self) -> dict[int, dict[str, Any] | None]:
        reports = {rank: self._take(f"report/{self._orders}/{rank}", rank) for rank in range(1, self.world)}
        for rank, report in reports.items():  # a report is fresher than the last heartbeat
            if report and rank in self._heard:
                self._final[rank] = report["status"]
        return reports

    def statuses(self) -> list[dict[str, Any]]:
        beats = {rank: beat["status"] for rank, (_, beat) in list(self._heard.items())}
        newest = [max(s, self._final.get(r, {}), key=lambda x: x.get("time", 0)) for r, s in beats.items()]
        return [self.status(), *newest]

    @contextlib.contextmanager
    def claims(self, tasks: Sequence[Task], dealt: int) -> Iterator[_FileClaims | _StoreClaims]:
        yield _StoreClaims(tasks, f"{self._prefix}/claims/{self._orders}", self.rank, self.world, dealt)

    def close(self) -> None:
        self._closed.set()
        self._heart.join(5)


def join_cluster() -> Cluster:
    if os.environ.get("WORLD_SIZE", "1") == "1" or "RANK" not in os.environ:
        return Cluster()
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UsageError("RANK and WORLD_SIZE are set but MASTER_ADDR is not: use torchrun, or unset them")
    return Ranks()
