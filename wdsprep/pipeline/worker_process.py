"""One worker, as the device's process sees it.

Each worker is a DataLoader of its own, read by a thread of its own. The workers of one DataLoader share a queue and
its lock, so one that died or froze in the middle of a message would hold up all the others.
"""

import contextlib
import gc
import multiprocessing
import queue
import signal
import threading
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection

from torch.utils.data import DataLoader

from wdsprep.errors import describe
from wdsprep.pipeline.pulse import Pulse
from wdsprep.pipeline.recovery import Loss
from wdsprep.pipeline.supervision import SupervisedContext
from wdsprep.pipeline.work import Work
from wdsprep.pipeline.workers import Instruction, Worker
from wdsprep.processes import is_stopped, kill_with_descendants, unchanged
from wdsprep.records import Event
from wdsprep.storage.liveness import stall_timeout

_EXIT_SECONDS = 1  # a process that waits for a dead mount may outlast even SIGKILL
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)

Mailbox = queue.SimpleQueue[tuple["WorkerProcess", Event | None]]  # None says that no more will come


@contextlib.contextmanager
def _forking() -> Iterator[None]:
    """A forked worker that collected a device's tensor would crash, so its collector must not see our objects."""
    gc.freeze()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create|.*use of fork")
            yield
    finally:
        gc.unfreeze()


def _start(worker: Worker, context: SupervisedContext) -> Iterator[Event]:
    loader = DataLoader(
        worker,
        batch_size=None,
        collate_fn=unchanged,
        num_workers=1,
        prefetch_factor=worker.ahead + 4,  # so that the instructions hold a worker back, and this never does
        multiprocessing_context=context,
    )
    with _forking():
        return iter(loader)


def _send_all(instructions: queue.SimpleQueue[Instruction | None], pipe: Connection) -> None:
    """Until a None. It needs a thread, since a task may not fit into the pipe, and its worker may be busy or frozen."""
    with pipe, contextlib.suppress(OSError):  # the worker has died, which is noticed elsewhere
        while instruction := instructions.get():
            pipe.send(instruction)


class WorkerProcess:
    def __init__(self, work: Work, ahead: int, share: bool, mailbox: Mailbox) -> None:
        reading, writing = multiprocessing.Pipe(duplex=False)
        self.pulse, self.is_ended, context = Pulse(), False, SupervisedContext()
        with reading:
            self._events = _start(Worker(reading, self.pulse, work, ahead, share), context)
        self._process, self.pid = context.process, context.process.pid or 0
        self._error = ""
        threading.Thread(target=self._receive, args=(mailbox,), name="receiver", daemon=True).start()
        self._instructions = queue.SimpleQueue[Instruction | None]()
        threading.Thread(target=_send_all, args=(self._instructions, writing), name="sender", daemon=True).start()

    def _receive(self, mailbox: Mailbox) -> None:
        try:
            while True:
                mailbox.put((self, next(self._events)))
        except Exception as error:
            self._error = describe(error)[-200:]
            mailbox.put((self, None))

    def instruct(self, instruction: Instruction) -> None:
        self._instructions.put(instruction)

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    def how_it_stalled(self) -> Loss:
        how = f"made no progress for {stall_timeout():g} s (WDSPREP_STALL_TIMEOUT)"
        return Loss(how, self.pulse.position, stalled=True, from_outside=is_stopped(self.pid))

    def how_it_died(self) -> Loss:
        self._process.join(_EXIT_SECONDS)
        status = self._process.exitcode
        if status is None:
            how = f"broke down ({self._error})"
        elif status < 0:
            how = f"died of signal {-status} ({signal.strsignal(-status)})"
        else:
            how = f"exited with status {status}"
        return Loss(how, self.pulse.position, stalled=False, from_outside=-(status or 0) not in _CRASHES)

    def kill(self) -> None:
        """Also ends what it has started, such as a pipe: command."""
        if not self.is_ended and self.is_alive:
            kill_with_descendants(self.pid)
        self.is_ended = True

    def close(self) -> None:
        self.kill()
        self._process.join(_EXIT_SECONDS)
        self._instructions.put(None)
