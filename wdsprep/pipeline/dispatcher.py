"""The device's end of the DataLoader: it gives the workers their units, and decides whose batch comes next.

The oldest unit that has a batch ready goes first. When the device sets the pace, units therefore finish one
after another, and a kill loses little. When the workers do, every batch is taken as soon as it arrives.
"""

import contextlib
import multiprocessing
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Protocol

from torch.utils.data import DataLoader

from wdsprep.errors import describe
from wdsprep.pipeline.work import Work
from wdsprep.pipeline.workers import Instruction, Workers
from wdsprep.processes import is_worker_death, unchanged
from wdsprep.records import Batch, End, Event, Task, has_samples
from wdsprep.sources import is_downloaded

# A server drops a connection that nobody reads. So a unit that has waited this long gets one batch in, though
# never more than one batch in so many.
_LONGEST_WAIT_SECONDS = 10
_TURNS_FOR_AN_OVERDUE_UNIT = 8


class WorkerDied(Exception):
    pass


class TaskSource(Protocol):
    exhausted: bool

    def take(self, held: int) -> int | None: ...

    def finish(self) -> None: ...


def _batches_ahead(workers: int) -> int:
    """For each worker. Many workers keep the device fed with fewer each."""
    return max(2, min(4, 16 // workers))


def batches_in_shared_memory(workers: int) -> int:
    """The most that one rank's workers hold there."""
    return workers * (_batches_ahead(workers) + 1)


@dataclass(eq=False)
class _Worker:
    connection: Connection
    unread: int = 0  # units that it was given, and has not read to their end


@dataclass(eq=False)
class _OpenUnit:
    task: Task
    worker: _Worker
    events: deque[Event] = field(default_factory=deque)  # received, and not yet passed on
    last_turn: float = field(default_factory=time.monotonic)
    is_downloaded: bool = False  # its worker can download the next unit meanwhile


class Dispatcher:
    def __init__(
        self, claims: TaskSource, tasks: Sequence[Task], work: Work, workers: int, cores: int, share: bool
    ) -> None:
        """With fewer busy workers than `cores`, the spare cores decode each unit's batches together."""
        self._claims, self._tasks, self._cores = claims, tasks, cores
        pipes = [multiprocessing.Pipe(duplex=False) for _ in range(workers)]
        self._workers = [_Worker(sending) for _, sending in pipes]
        self._dataset = Workers([reading for reading, _ in pipes], tasks, work, _batches_ahead(workers), share)
        self._open: dict[int, _OpenUnit] = {}  # by unit, the oldest first
        self._events: Any = None
        self._turns = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Starts the workers, and ends them afterwards. Raises WorkerDied if one dies meanwhile."""
        others = set(multiprocessing.active_children())
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This DataLoader will create|.*use of fork")
                self._events = iter(self._loader())
            self._deal()
            yield
        except RuntimeError as error:
            if is_worker_death(error):
                raise WorkerDied(describe(error)) from None
            raise
        finally:
            with contextlib.suppress(RuntimeError):
                for process in set(multiprocessing.active_children()) - others:
                    process.terminate()  # torch would wait five seconds for each
                if self._events is not None:
                    self._events._shutdown_workers()
            for connection in (*self._dataset.connections, *(worker.connection for worker in self._workers)):
                connection.close()

    def _loader(self) -> DataLoader[Event]:
        return DataLoader(
            self._dataset,
            batch_size=None,
            collate_fn=unchanged,
            num_workers=len(self._workers),
            prefetch_factor=self._dataset.ahead + 4,  # so that the instructions hold a worker back, and this never does
            in_order=False,
            timeout=1,
            multiprocessing_context="fork" if sys.platform == "linux" else "spawn",
        )

    @property
    def is_over(self) -> bool:
        return self._claims.exhausted and not self._open

    def _instruct(self, worker: _Worker, task: int | None = None, batches: int = 0) -> None:
        busy = sum(bool(other.unread) for other in self._workers)
        worker.connection.send(Instruction(self._cores // max(busy, 1), task, batches))

    def _claim_for(self, worker: _Worker) -> int | None:
        number = self._claims.take(len(self._open))
        if number is not None:
            task = self._tasks[number]
            self._open[task.unit.index] = _OpenUnit(task, worker)
            worker.unread += 1
        return number

    def _deal(self) -> None:
        """Gives a task to every worker that has none, then to those that can download one ahead."""
        dealt = [(worker, self._claim_for(worker)) for worker in self._workers if not worker.unread]
        downloaders = [unit.worker for unit in self._open.values() if unit.is_downloaded]
        dealt += [(worker, self._claim_for(worker)) for worker in downloaders if worker.unread == 1]
        for worker, number in dealt:
            if number is not None:
                self._instruct(worker, task=number)

    def _receive(self) -> bool:
        """Waits up to a second for one event. False if none came."""
        try:
            event: Event = next(self._events)
        except (OSError, EOFError) as error:  # it died while its batch was on the way
            raise WorkerDied(describe(error)) from None
        except RuntimeError as error:
            if "DataLoader timed out" in str(error):
                return False
            raise
        unit = self._open[event.unit]
        unit.events.append(event)
        if isinstance(event, End):
            unit.worker.unread -= 1
            unit.is_downloaded = False
            self._deal()
        elif isinstance(event, Batch) and not unit.is_downloaded and is_downloaded(unit.task.unit):
            unit.is_downloaded = True
            self._deal()
        return True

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
        """The next event, or None after a second of silence. Each unit's events keep their order.

        Units for which `prefer` is false wait while another has a batch ready. A batch with samples must be
        handed back through `release`.
        """
        if not any(unit.events for unit in self._open.values()) and not self._receive():
            return None
        while not self._events._data_queue.empty():  # a DataLoader has no public way to ask without waiting
            self._receive()
        unit = self._whose_turn([unit for unit in self._open.values() if unit.events], prefer)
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
        self._instruct(self._open[batch.unit].worker, batches=1)
