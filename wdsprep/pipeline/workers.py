"""The DataLoader whose workers claim units and run them through the pipeline."""

import contextlib
import functools
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from wdsprep.errors import describe
from wdsprep.images.decode import pillow_settings
from wdsprep.pipeline.selection import reading_context
from wdsprep.pipeline.stages import run_unit
from wdsprep.pipeline.work import Work
from wdsprep.processes import die_with_parent, unchanged
from wdsprep.records import Batch, Begin, End, Task
from wdsprep.sources import fetcher

_PREFETCH = 4
HELD_BATCHES = _PREFETCH + 3  # those on their way, and those on the device
_SHARE_FROM_BYTES = 2**17  # a smaller array passes through the pipe faster than through shared memory


class WorkerDied(Exception):
    pass


def fits_shared_memory(needed: int) -> bool:
    try:
        return shutil.disk_usage("/dev/shm").free > needed
    except OSError:
        return sys.platform != "linux"


class _Units(IterableDataset[Begin | Batch | End]):
    def __init__(self, claims: Iterable[Task], work: Work, share: bool) -> None:
        self.claims, self.work, self.share, self.parent = claims, work, share, os.getpid()

    def __iter__(self) -> Iterator[Begin | Batch | End]:
        die_with_parent(self.parent)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report
        # Whoever lets go of shared memory last pays for freeing it, and the device's process has the least time.
        sent = deque[dict[str, Any]](maxlen=HELD_BATCHES)
        with pillow_settings():
            claims = iter(self.claims)
            task = next(claims, None)
            while task:
                following, fetching = None, None
                for event in run_unit(task, self.work):
                    if isinstance(event, Batch):
                        if not following and fetcher(task.unit) and (following := next(claims, None)):
                            fetching = self._fetch(following)
                        if self.share:
                            _move_to_shared_memory(event.tensors)
                            sent.append(event.tensors)
                    yield event
                if fetching:
                    fetching.join()
                task = following or next(claims, None)

    def _fetch(self, task: Task) -> threading.Thread:
        """Downloads the next unit while this one is encoded."""

        def attempt() -> None:
            with contextlib.suppress(Exception):  # reading the unit tries again, and reports
                if fetch := fetcher(task.unit):
                    fetch(task.unit, reading_context(self.work))

        thread = threading.Thread(target=attempt, name="fetch", daemon=True)
        thread.start()
        return thread


def _move_to_shared_memory(tensors: dict[str, Any]) -> None:
    """Done here because the queue, which would do it later, drops the message if memory is short."""
    for name, array in tensors.items():
        if array.nbytes >= _SHARE_FROM_BYTES:
            with contextlib.suppress(RuntimeError):
                tensors[name] = torch.from_numpy(array).share_memory_()


def run_workers(
    claims: Iterable[Task],
    work: Work,
    workers: int,
    handle: Callable[[Begin | Batch | End | None], bool],
    share: bool = True,
) -> None:
    """Calls `handle` with each event until it returns False; with None after each second of silence."""
    loader = functools.partial(
        DataLoader,
        _Units(claims, work, share),
        batch_size=None,
        collate_fn=unchanged,
        num_workers=workers,
        prefetch_factor=_PREFETCH,
        in_order=False,
        timeout=1,
        multiprocessing_context="fork" if sys.platform == "linux" else "spawn",
    )
    others, events = set(multiprocessing.active_children()), None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create|.*use of fork")
            events = iter(loader())
        while handle(_next(events)):
            pass
    except StopIteration:
        pass
    except RuntimeError as error:
        if "DataLoader worker" in str(error):  # torch raises this from a signal handler, so anywhere
            raise WorkerDied(describe(error)) from None
        raise
    finally:
        with contextlib.suppress(RuntimeError):
            for process in set(multiprocessing.active_children()) - others:
                process.terminate()  # torch would wait five seconds for each busy worker
            if events is not None:
                events._shutdown_workers()  # type: ignore[attr-defined]


def _next(events: Iterator[Begin | Batch | End]) -> Begin | Batch | End | None:
    try:
        return next(events)
    except (OSError, EOFError) as error:  # it died while its batch was on the way
        raise WorkerDied(describe(error)) from None
    except RuntimeError as error:
        if "DataLoader timed out" in str(error):
            return None
        raise
