"""The device's end of the workers: it gives them their units, and decides whose batch comes next.

The oldest unit that has a batch ready goes first. When the device sets the pace, units therefore finish one
after another, and a kill loses little. When the workers do, every batch is taken as soon as it arrives.
A worker that dies or stalls is replaced, and the others do not notice.
"""

import contextlib
import dataclasses
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from wdsprep.jobs.claims import Claims
from wdsprep.pipeline.recovery import Loss, Recovery
from wdsprep.pipeline.work import Work
from wdsprep.pipeline.worker_process import Mailbox, WorkerProcess
from wdsprep.pipeline.workers import Instruction, import_what_workers_need
from wdsprep.records import Batch, Begin, End, Event, Task, has_samples
from wdsprep.sources import is_downloaded
from wdsprep.storage.liveness import AwakeTimer, stall_timeout

# A server drops a connection that nobody reads. So a unit that has waited this long gets one batch in, though
# never more than one batch in so many.
_LONGEST_WAIT_SECONDS = 10
_TURNS_FOR_AN_OVERDUE_UNIT = 8
_WATCH_SECONDS = 0.2  # between two looks at the workers' pulses


def _batches_ahead(workers: int) -> int:
    """For each worker. Many workers keep the device fed with fewer each."""
    return max(2, min(4, 16 // workers))


def batches_in_shared_memory(workers: int) -> int:
    """The most that one rank's workers hold there."""
    return workers * (_batches_ahead(workers) + 1)


@dataclass(eq=False)
class _Worker:
    process: WorkerProcess
    unread: list[int] = field(default_factory=list)  # units that it was given, and has not read to their end
    beats: int = 0  # when it was last seen to make progress
    quiet_since: float = 0


@dataclass(eq=False)
class _OpenUnit:
    recovery: Recovery
    worker: _Worker
    sender: WorkerProcess | None = None  # of its events. The worker may have another process by now.
    events: deque[Event] = field(default_factory=deque)  # received, and not yet passed on
    last_turn: float = field(default_factory=time.monotonic)
    is_downloaded: bool = False  # its worker can download the next unit meanwhile

    @property
    def task(self) -> Task:
        return self.recovery.task


class Dispatcher:
    def __init__(
        self,
        claims: Claims,
        fetch_task: Callable[[int], Task],
        work: Work,
        workers: int,
        cores: int,
        share: bool,
        warn: Callable[[str], None],
    ) -> None:
        """`fetch_task` is called once with each number that is claimed.

        With fewer busy workers than `cores`, the spare cores decode each unit's batches together.
        """
        self._claims, self._fetch_task, self._work, self._warn = claims, fetch_task, work, warn
        self._count, self._cores, self._share = workers, cores, share
        self._workers: list[_Worker] = []
        self._mailbox = Mailbox()
        self._open: dict[int, _OpenUnit] = {}  # by unit, the oldest first
        self._turns = 0
        self._timer, self._next_watch, self._stall_timeout = AwakeTimer(), 0.0, stall_timeout()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Starts the workers, and ends them afterwards."""
        import_what_workers_need()
        try:
            for _ in range(self._count):
                self._workers.append(_Worker(self._new_process()))
            self._deal()
            yield
        finally:
            for worker in self._workers:
                worker.process.kill()
            for worker in self._workers:
                worker.process.close()

    def _new_process(self) -> WorkerProcess:
        return WorkerProcess(self._work, _batches_ahead(self._count), self._share, self._mailbox)

    @property
    def is_over(self) -> bool:
        return self._claims.exhausted and not self._open

    @property
    def _threads(self) -> int:
        busy = sum(bool(worker.unread) for worker in self._workers)
        return self._cores // max(busy, 1)

    def _claim_for(self, worker: _Worker) -> _OpenUnit | None:
        number = self._claims.take(len(self._open))
        if number is None:
            return None
        task = self._fetch_task(number)
        unit = self._open[task.unit.index] = _OpenUnit(Recovery(task), worker)
        worker.unread.append(task.unit.index)
        return unit

    def _hand_out(self, unit: _OpenUnit) -> None:
        worker = unit.worker
        if worker.process.is_ended:
            worker.process = self._new_process()
        worker.quiet_since, unit.sender = self._timer.seconds(), worker.process
        worker.process.instruct(Instruction(self._threads, unit.task))

    def _deal(self) -> None:
        """Gives a task to every worker that has none, then to those that can download one ahead."""
        dealt = [self._claim_for(worker) for worker in self._workers if not worker.unread]
        downloaders = [unit.worker for unit in self._open.values() if unit.is_downloaded]
        dealt += [self._claim_for(worker) for worker in downloaders if len(worker.unread) == 1]
        for unit in filter(None, dealt):
            self._hand_out(unit)

    def _receive(self, seconds: float = _WATCH_SECONDS) -> bool:
        """Waits that long for one message. False if none came."""
        try:
            process, event = self._mailbox.get(timeout=seconds)
        except queue.Empty:
            return False
        if process.is_ended:  # its units have started over since
            return True
        if event is None:
            self._replace(next(x for x in self._workers if x.process is process), process.how_it_died())
        else:
            self._file(event)
        return True

    def _file(self, event: Event) -> None:
        unit = self._open[event.unit]
        unit.events.append(event)
        if isinstance(event, End):
            unit.worker.unread.remove(event.unit)
            unit.is_downloaded = False
            self._deal()
        elif isinstance(event, Batch) and not unit.is_downloaded and is_downloaded(unit.task.unit):
            unit.is_downloaded = True
            self._deal()

    def _watch(self) -> None:
        """Replaces the workers that have died or stalled. One whose batches wait for the device has not stalled."""
        now = self._timer.seconds()
        if now < self._next_watch:
            return
        self._next_watch = now + _WATCH_SECONDS
        held_back = {unit.worker for unit in self._open.values() if unit.events}
        for worker in (worker for worker in self._workers if worker.unread):
            process = worker.process
            if not process.is_alive:
                self._replace(worker, process.how_it_died())
            elif worker in held_back or process.pulse.beats != worker.beats:
                worker.beats, worker.quiet_since = process.pulse.beats, now
            elif now - worker.quiet_since > self._stall_timeout:
                self._replace(worker, process.how_it_stalled())

    def _replace(self, worker: _Worker, loss: Loss) -> None:
        """Starts the worker's unread units over. Only the one that it was reading is held to account."""
        worker.process.close()
        if not worker.unread:  # it gets a new process with its next unit
            return
        reading = worker.process.pulse.unit
        if reading not in worker.unread:
            reading, loss = worker.unread[0], dataclasses.replace(loss, position=None)
        for index in worker.unread:
            self._open[index].events.clear()
            self._open[index].is_downloaded = False
        unit = self._open[reading]
        unit.recovery.note(loss)
        if unit.recovery.is_hopeless:
            worker.unread.remove(reading)
            unit.events += Begin(reading), unit.recovery.last_word(self._work.context)
        else:
            self._warn(f"the worker on {unit.task.unit.label} {loss.how}; a new one starts that unit over")
        for index in worker.unread:
            self._hand_out(self._open[index])
        self._deal()

    def _whose_turn(self, ready: list[_OpenUnit], prefer: Callable[[int], bool]) -> _OpenUnit:
        for unit in ready:
            if not has_samples(unit.events[0]):  # it costs the device nothing
                return unit
        self._turns += 1
        if self._turns % _TURNS_FOR_AN_OVERDUE_UNIT == 0:
            neglected = min(ready, key=lambda unit: unit.last_turn)
            if time.monotonic() - neglected.last_turn > _LONGEST_WAIT_SECONDS:
                return neglected
        return next((unit for unit in ready if prefer(unit.task.unit.index)), ready[0])

    def next_event(self, prefer: Callable[[int], bool]) -> Event | None:
        """The next event, or None after a moment of silence. Each unit's events keep their order.

        Units for which `prefer` is false wait while another has a batch ready. A batch with samples must be
        handed back through `release`.
        """
        if not any(unit.events for unit in self._open.values()):
            self._receive()
        while self._receive(0):
            pass
        self._watch()
        ready = [unit for unit in self._open.values() if unit.events]
        if not ready:
            return None
        unit = self._whose_turn(ready, prefer)
        event, unit.last_turn = unit.events.popleft(), time.monotonic()
        if isinstance(event, End):
            del self._open[event.unit]
            self._claims.finish()
            self._deal()
        elif isinstance(event, Batch) and not has_samples(event):
            self.release(event)
        return event

    def release(self, batch: Batch) -> None:
        """Lets go of a batch's inputs, and allows its worker to send one more."""
        batch.tensors.clear()
        if sender := self._open[batch.unit].sender:
            sender.instruct(Instruction(self._threads, batches=1))
