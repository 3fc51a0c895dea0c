"""Writes and commits in threads of its own, so that the device never waits for a disk."""

import contextlib
import queue
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from wdsprep.encoders.base import Arrays
from wdsprep.errors import OUR_OWN_FAULTS, describe
from wdsprep.plan.ledger import Ledger
from wdsprep.plan.plan import Plan
from wdsprep.records import Batch, Begin, End, Runtime, Task
from wdsprep.run.writing.unit_output import UnitOutput
from wdsprep.text import storable

_QUEUED_BATCHES = 8
_PENDING_COMMITS = 8


@dataclass
class Tally:
    """One rank's counts for this run."""

    written: int = 0
    units: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    must_stop: bool = False
    unfinished: set[UnitOutput] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def snapshot(self) -> dict[str, Any]:
        with self.lock:
            return {
                "written": self.written + sum(output.written for output in self.unfinished),
                "skipped": dict(sum((Counter(dict(x.skipped)) for x in self.unfinished), self.skipped)),
                "examples": dict(self.examples),
                "units": self.units,
                "failed": len(self.failures),
                "progress": self.units + sum(output.progress for output in self.unfinished),
            }


class Writer:
    def __init__(
        self, plan: Plan, ledger: Ledger, tasks: Mapping[int, Task], tally: Tally, runtime: Callable[[], Runtime]
    ) -> None:
        self._plan, self._ledger, self._tasks = plan, ledger, tasks
        self._tally, self._runtime = tally, runtime
        self._open: dict[int, UnitOutput] = {}
        self._queue: queue.Queue[tuple[Begin | Batch | End, Arrays] | None] = queue.Queue(_QUEUED_BATCHES)
        self._commits, self._slots = ThreadPoolExecutor(2), threading.Semaphore(_PENDING_COMMITS)
        self._thread = threading.Thread(target=self._run, name="writer", daemon=True)

    def put(self, event: Begin | Batch | End, arrays: Arrays | None = None) -> None:
        if not self._thread.ident:  # not before the workers have been forked
            self._thread.start()
        self._queue.put((event, arrays or {}))

    def close(self, reason: str | None) -> None:
        """Waits for the commits. Units that have not ended are dropped; with a `reason`, they fail."""
        if self._thread.ident:
            self._queue.put(None)
            self._thread.join()
        self._commits.shutdown()
        for output in self._open.values():
            self._drop(output, reason)

    def _drop(self, output: UnitOutput, error: Exception | str | None = None) -> None:
        output.discard()
        message = storable(describe(error) if isinstance(error, Exception) else error or "")
        with self._tally.lock:
            self._tally.unfinished.discard(output)
            if error:
                self._tally.failures[output.task.unit.label] = message
                self._tally.must_stop |= getattr(error, "errno", None) in OUR_OWN_FAULTS
        if error:
            with contextlib.suppress(Exception):  # the disk may be the problem
                self._ledger.record_failure(output.task.unit, message)

    def _commit(self, output: UnitOutput, end: End) -> None:
        try:
            self._ledger.commit(output.seal(end, self._runtime()), output.files, output.task.staged)
        except Exception as error:
            self._drop(output, error)
        else:
            output.discard()
            with self._tally.lock:
                self._tally.unfinished.discard(output)
                self._tally.failures.pop(output.task.unit.label, None)
                self._tally.written += output.written
                self._tally.skipped += output.skipped
                self._tally.units += 1
        finally:
            self._slots.release()

    def _handle(self, event: Begin | Batch | End, arrays: Arrays) -> None:
        if isinstance(event, Begin):
            if event.unit in self._open:
                self._drop(self._open[event.unit])
            output = self._open[event.unit] = UnitOutput(self._tasks[event.unit], self._plan, self._ledger.folder)
            with self._tally.lock:
                self._tally.unfinished.add(output)
        elif event.unit not in self._open:  # it has failed already
            return
        elif isinstance(event, Batch):
            for skip in event.skips:
                self._tally.examples.setdefault(skip.reason, f"{skip.key}: {skip.detail}".rstrip(": ")[:300])
            try:
                self._open[event.unit].add(event, arrays)
            except Exception as error:
                self._drop(self._open.pop(event.unit), error)
        elif event.error:
            self._drop(self._open.pop(event.unit), event.error)
        else:
            self._slots.acquire()
            self._commits.submit(self._commit, self._open.pop(event.unit), event)

    def _run(self) -> None:
        while item := self._queue.get():
            try:
                self._handle(*item)
            except Exception as error:  # if this thread ended, the device would wait for it for ever
                with self._tally.lock:
                    self._tally.failures["the writer"], self._tally.must_stop = describe(error), True
