"""A DataLoader worker: it runs the units that it is given through the pipeline, as far ahead as it is allowed."""

import contextlib
import dataclasses
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from wdsprep.images.decode import pillow_settings
from wdsprep.pipeline.stages.select import reading_context
from wdsprep.pipeline.unit import run_unit
from wdsprep.pipeline.work import Work
from wdsprep.processes import die_with_parent
from wdsprep.records import Batch, Event, Task
from wdsprep.sources import fetch_unit

_SHARE_FROM_BYTES = 2**17  # a smaller array passes through the pipe faster than through shared memory


@dataclass(frozen=True, slots=True)
class Instruction:
    """From the device's process to one worker. Workers never wait for each other, only for these."""

    threads: int  # to decode with from now on
    task: int | None = None  # the number of a task to do next
    batches: int = 0  # how many more it may send


class _Inbox:
    def __init__(self, connection: Connection, batches: int) -> None:
        self._connection = connection
        self.tasks: deque[int] = deque()
        self.batches, self.threads = batches, 1

    def _read(self) -> None:
        instruction: Instruction = self._connection.recv()
        self.threads = instruction.threads
        self.batches += instruction.batches
        if instruction.task is not None:
            self.tasks.append(instruction.task)

    def next_task(self) -> int:
        while not self.tasks:
            self._read()
        return self.tasks.popleft()

    def wait_for_leave_to_send(self) -> None:
        while not self.batches or self._connection.poll():
            self._read()
        self.batches -= 1


class Workers(IterableDataset[Event]):
    """Never ends by itself. `ahead` is how many batches a worker may have waiting for the device."""

    def __init__(
        self, connections: Sequence[Connection], tasks: Sequence[Task], work: Work, ahead: int, share: bool
    ) -> None:
        self.connections, self.tasks, self.work, self.ahead, self.share = connections, tasks, work, ahead, share
        self.parent = os.getpid()

    def __iter__(self) -> Iterator[Event]:
        die_with_parent(self.parent)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report
        own = get_worker_info()
        assert own, "this only runs in a worker"
        inbox = _Inbox(self.connections[own.id], self.ahead)
        work = dataclasses.replace(self.work, decode_threads=lambda: inbox.threads)
        # Whoever lets go of shared memory last pays for freeing it, and the device's process has the least time.
        sent = deque[dict[str, Any]](maxlen=self.ahead + 1)
        with pillow_settings():
            while True:
                fetching = None
                for event in run_unit(self.tasks[inbox.next_task()], work):
                    if isinstance(event, Batch):
                        inbox.wait_for_leave_to_send()
                        if inbox.tasks and not fetching:
                            fetching = self._fetch(self.tasks[inbox.tasks[0]])
                        if self.share:
                            sent.append(event.tensors)
                            _move_to_shared_memory(event.tensors)
                    yield event
                if fetching:
                    fetching.join()

    def _fetch(self, task: Task) -> threading.Thread:
        """Downloads the next unit while this one is encoded."""

        def attempt() -> None:
            with contextlib.suppress(Exception):  # reading the unit tries again, and reports
                fetch_unit(task.unit, reading_context(self.work))

        thread = threading.Thread(target=attempt, name="fetch", daemon=True)
        thread.start()
        return thread


def _move_to_shared_memory(tensors: dict[str, Any]) -> None:
    """Done here because the queue, which would do it later, drops the message if memory is short."""
    for name, array in tensors.items():
        if array.nbytes >= _SHARE_FROM_BYTES:
            with contextlib.suppress(RuntimeError):
                tensors[name] = torch.from_numpy(array).share_memory_()
