"""A command that is killed or frozen at a chosen step. A step is a change to the folder, or a request that is one."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from stress.storm.oracle import Wrong
from stress.storm.store import StoreProxy, client_environment

_PATIENCE = 120  # seconds that count as a hang
# A fork of a process that has these starts in no time, and none has the threads of the storm's servers.
_STARTER = multiprocessing.get_context("forkserver")
_STARTER.set_forkserver_preload(["wdsprep.run.trial", "wdsprep.changing.api", "s3fs", "pyarrow.parquet"])


class Trip(NamedTuple):
    step: int
    signal: signal.Signals


def _run(arguments: list[str], environment: Mapping[str, str], log: str, trip: Trip | None) -> None:
    from wdsprep import commands

    os.setsid()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    steps = itertools.count()

    def guarded(real: Callable[..., None], *arguments: Any, **options: Any) -> None:
        if trip and next(steps) == trip.step:
            os.killpg(0, trip.signal)
        real(*arguments, **options)

    for name in ("replace", "link", "unlink"):
        setattr(os, name, functools.partial(guarded, getattr(os, name)))
    raise SystemExit(commands.run(arguments))


class Tripped:
    """With a `store`, the request at which it is tripped arrives only when it is thawed, even if it is dead by then."""

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str], store: str, trip: Trip | None) -> None:
        self.arguments, self._trip, self._exits = list(arguments), trip, contextlib.ExitStack()
        self._log = self._exits.enter_context(tempfile.NamedTemporaryFile())
        self._steps, self._thawed = itertools.count(), threading.Event()
        self._is_holding = self.was_frozen = False
        if store:
            proxy = self._exits.enter_context(contextlib.closing(StoreProxy(store)))
            proxy.rule, environment = self._count, {**environment, **client_environment(proxy.url)}
        own = self.arguments, environment, self._log.name, None if store else trip
        self._process = _STARTER.Process(target=_run, args=own)
        self._process.start()

    def _send(self, number: signal.Signals) -> None:
        assert self._process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _count(self, method: str, path: str) -> None:
        if self._trip and method not in ("GET", "HEAD") and next(self._steps) == self._trip.step:
            self._is_holding = True
            self._send(self._trip.signal)
            self._thawed.wait()

    @property
    def is_frozen(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return self._process.is_alive() and psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False

    def rests_within(self, seconds: float = _PATIENCE) -> bool:
        """Waits until it has ended or is frozen."""
        deadline = time.monotonic() + seconds
        while self._process.is_alive() and not self.is_frozen:
            if time.monotonic() > deadline:
                return False
            self._process.join(0.02)
        return True

    def kill(self) -> None:
        self._send(signal.SIGKILL)
        self._thawed.set()

    def thaw(self) -> bool:
        """Tells whether it has ended."""
        self.was_frozen |= self.is_frozen
        self._thawed.set()
        self._send(signal.SIGCONT)
        self._process.join(0.05)
        return not self._process.is_alive()

    def outcome(self) -> tuple[int, str]:
        """Its status and its output."""
        with self._exits:
            status = self._process.exitcode
            self.kill()
            time.sleep(0.3 * self._is_holding)  # for the late request
            output = Path(self._log.name).read_text(errors="replace")
        if status is None or "Traceback" in output:
            raise Wrong(f"`{' '.join(self.arguments)}` {'hung' if status is None else 'crashed'}:\n{output}")
        return status, output


def let_all_end(commands: Sequence[Tripped]) -> None:
    """One may wait for a lock that another holds, and only then come to its own trip."""
    deadline = time.monotonic() + _PATIENCE
    while sum(command.thaw() for command in commands) < len(commands) and time.monotonic() < deadline:
        pass
