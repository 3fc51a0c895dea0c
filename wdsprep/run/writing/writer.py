"""Hashes, writes and commits in threads of its own, so that the device never waits for a disk.

Each open unit has one thread. That keeps its batches in order, while several units use several cores.
"""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Self

from wdsprep.dataset.manifest import Runtime
from wdsprep.encoders.base import Arrays
from wdsprep.errors import Blame, describe
from wdsprep.jobs.ledger import Ledger
from wdsprep.jobs.tally import Tally
from wdsprep.pipeline.skips import note_example
from wdsprep.plan.plan import Plan
from wdsprep.records import Batch, Begin, End, Event, Failure, Task
from wdsprep.run.writing.parts import Parts
from wdsprep.run.writing.unit_output import UnitOutput
from wdsprep.storage import LocalFolder
from wdsprep.storage.output.patience import POLL_SECONDS, Wait
from wdsprep.text import storable

_QUEUED_BATCHES = 16
_QUEUED_BATCHES_PER_UNIT = 2  # with more, the device had better work on another unit
_PENDING_COMMITS = 8
_SLOWEST_STEP_SECONDS = 30  # syncing a large shard may take so long on a sound disk
_SECONDS_FOR_LAST_COMMITS = 2  # after Ctrl-C
_NO_ANSWER = "it does not answer"


class _Lane:
    """An open unit and its thread. It is a daemon, so that a disk that never answers cannot keep the process alive."""

    def __init__(self, output: UnitOutput) -> None:
        self.output, self.parts = output, Parts()
        self.batches_put = self.batches_done = 0
        self.is_dropped = False
        self.steps = queue.SimpleQueue[Callable[[], None] | None]()  # None ends the thread
        self.is_over = threading.Event()
        threading.Thread(target=self._run, name="writer", daemon=True).start()

    def _run(self) -> None:
        while step := self.steps.get():
            step()
            del step  # it holds a batch
        self.is_over.set()


class Writer:
    output_type = UnitOutput

    def __init__(
        self, plan: Plan, ledger: Ledger, tasks: Mapping[int, Task], tally: Tally, runtime: Callable[[], Runtime]
    ) -> None:
        self._plan, self._ledger, self._tasks = plan, ledger, tasks
        self._tally, self._runtime = tally, runtime
        self._open: dict[int, _Lane] = {}  # by unit
        self._ending: set[_Lane] = set()  # until their commit or their drop is over
        self._batch_slots = threading.Semaphore(_QUEUED_BATCHES)
        self._commit_slots = threading.Semaphore(_PENDING_COMMITS)
        self._steps_done = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Units that had ended are sound, whatever else went wrong, so they are committed."""
        if isinstance(error, KeyboardInterrupt):
            self._close_in_haste()
            return
        try:
            self.close()
        except KeyboardInterrupt:
            self._close_in_haste()
            raise

    def _close_in_haste(self) -> None:
        self._ledger.folder.patience.call_off("interrupted")
        self.close(_SECONDS_FOR_LAST_COMMITS)

    def has_room(self, unit: int) -> bool:
        """Whether this unit's thread keeps up."""
        lane = self._open.get(unit)
        return not lane or lane.batches_put - lane.batches_done < _QUEUED_BATCHES_PER_UNIT

    def put(self, event: Event, arrays: Callable[[], Arrays] = dict) -> None:
        """Waits only if too much is queued. `arrays` gives a batch's computed columns."""
        if isinstance(event, Begin):
            if event.unit in self._open:
                self._end(event.unit, None)
            output = self.output_type(self._tasks[event.unit], self._plan, self._ledger.folder)
            self._open[event.unit] = _Lane(output)
            with self._tally.lock:
                self._tally.unfinished.add(output)
        elif isinstance(event, Batch):
            for skip in event.skips:
                note_example(self._tally.examples, skip)
            lane = self._open[event.unit]
            self._wait_for(self._batch_slots.acquire)
            lane.batches_put += 1
            lane.steps.put(functools.partial(self._add, lane, event, arrays))
        else:
            self._end(event.unit, event)

    def close(self, patience_seconds: float | None = None) -> None:
        """Drops the units that have not ended, and waits for the commits: for at most so long, if that is given."""
        for unit in list(self._open):
            self._end(unit, None)
        deadline = time.monotonic() + (patience_seconds or 0)
        for lane in list(self._ending):
            if patience_seconds is None:
                self._wait_for(lane.is_over.wait)
            else:
                lane.is_over.wait(max(0, deadline - time.monotonic()))

    def _wait_for(self, has_come: Callable[..., bool]) -> None:
        """Raises OutputError if a disk hangs. The waits for a lock or a store say more, and end by themselves."""
        folder = self._ledger.folder
        wait, steps_done = None, -1
        while not has_come(timeout=POLL_SECONDS):
            if not isinstance(folder, LocalFolder):
                continue
            if not wait or steps_done != self._steps_done:
                wait, steps_done = Wait(folder.patience, f"the disk of {folder.url}", _NO_ANSWER), self._steps_done
            wait.check(allowance=_SLOWEST_STEP_SECONDS)

    def _end(self, unit: int, end: End | None) -> None:
        """Without an `end`, the unit is dropped and nobody is to blame."""
        if end:
            self._wait_for(self._commit_slots.acquire)
        lane = self._open.pop(unit)
        self._ending.add(lane)
        lane.steps.put(functools.partial(self._conclude, lane, end, self._runtime()))
        lane.steps.put(None)

    # What follows runs in a lane's thread.

    @contextlib.contextmanager
    def _working_on(self, lane: _Lane) -> Iterator[None]:
        """Times the work, and fails the unit if the work raises."""
        start, start_on_cpu = time.perf_counter(), time.thread_time()
        try:
            yield
        except Exception as error:
            self._drop(lane, Failure(Blame.OUTPUT if isinstance(error, OSError) else Blame.WORKER, describe(error)))
        on_cpu = time.thread_time() - start_on_cpu
        with self._tally.lock:
            self._steps_done += 1
            self._tally.writer_seconds["cpu"] += on_cpu
            self._tally.writer_seconds["disk"] += max(0.0, time.perf_counter() - start - on_cpu)

    def _add(self, lane: _Lane, batch: Batch, arrays: Callable[[], Arrays]) -> None:
        try:
            if not lane.is_dropped:
                with self._working_on(lane):
                    if whole := lane.parts.whole(batch, arrays()):
                        lane.output.add(*whole)
        finally:
            lane.batches_done += 1
            self._batch_slots.release()

    def _conclude(self, lane: _Lane, end: End | None, runtime: Runtime) -> None:
        try:
            if lane.is_dropped:
                return
            with self._working_on(lane):
                if end is None or end.ends_job:  # its source is not to blame
                    self._drop(lane, None)
                elif end.failure:
                    self._drop(lane, end.failure)
                else:
                    self._commit(lane.output, end, runtime)
        finally:
            self._ending.discard(lane)
            if end:
                self._commit_slots.release()

    def _commit(self, output: UnitOutput, end: End, runtime: Runtime) -> None:
        self._ledger.commit(output.seal(end, runtime), output.files, output.task.staged)
        output.discard()
        with self._tally.lock:
            self._tally.unfinished.discard(output)
            self._tally.failures.pop(output.task.unit.label, None)
            self._tally.written += output.written
            self._tally.skipped += output.skipped
            if output.task.staged:
                self._tally.skipped_ahead += output.skipped
            self._tally.units += 1

    def _drop(self, lane: _Lane, failure: Failure | None) -> None:
        lane.is_dropped, output = True, lane.output
        output.discard()
        failure = failure and Failure(failure.blame, storable(failure.error))
        with self._tally.lock:
            self._tally.unfinished.discard(output)
            if failure:
                self._tally.failures[output.task.unit.label] = failure
                self._tally.must_stop |= failure.blame is Blame.OUTPUT
        if failure:
            with contextlib.suppress(OSError):  # the disk may be the problem, or the job may be overtaken
                self._ledger.record_failure(output.task.unit, failure)
