"""The multiprocessing context that we give a DataLoader, so that its worker is ours to watch, kill and replace.

A DataLoader takes a worker's death for fatal. It raises from a signal handler, wherever the main thread happens to be,
and its shutdown waits for a lock that a killed worker may hold. But it makes its processes, queues and events through
its `multiprocessing_context`, and those that this one makes do neither.
"""

import multiprocessing
import multiprocessing.queues
import os
import sys
import threading
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

_NO_PROCESS = 2**31 - 1  # above every system's highest process id


class _Unwatched:
    """The worker as its DataLoader sees it: the DataLoader can start it, and never learns of its end."""

    pid = _NO_PROCESS

    def __init__(self, process: BaseProcess) -> None:
        self.start = process.start

    def is_alive(self) -> bool:
        return True

    def join(self, timeout: float | None = None) -> None:
        pass

    def terminate(self) -> None:
        pass


class _OneWayQueue(multiprocessing.queues.Queue):
    """A queue whose reader sees the end of a dead worker's pipe, even in the middle of a message.

    For that, the process that made it gives up its own writing end when it first reads.
    """

    _maker: int | None = None
    _writer: Any

    def __init__(self, context: BaseContext) -> None:
        super().__init__(ctx=context)
        self._maker = os.getpid()

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if os.getpid() == self._maker:
            self._writer.close()
        return super().get(block, timeout)


class _UnsharedEvent(threading.Event):
    """Each process has its own. The worker is never asked to stop, since it is killed."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _UnsharedEvent, ()


class SupervisedContext(BaseContext):
    """For a DataLoader with one worker. Once that has started, it is `process`."""

    process: BaseProcess

    def __init__(self) -> None:
        self._real: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")

    def get_start_method(self, allow_none: bool = False) -> Any:
        return self._real.get_start_method()

    def Process(self, **arguments: Any) -> _Unwatched:
        self.process = self._real.Process(**arguments | {"daemon": True})
        return _Unwatched(self.process)

    def Queue(self, maxsize: int = 0) -> Any:
        return _OneWayQueue(self._real)

    def Event(self) -> Any:
        return _UnsharedEvent()
