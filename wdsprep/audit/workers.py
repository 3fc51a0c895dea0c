"""Spreads the checks of shards over the cores."""

import contextlib
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.pool import ThreadPool

from wdsprep.audit.shard_check import Verdict
from wdsprep.dataset.manifest import ShardEntry
from wdsprep.processes import die_with_parent, usable_cores

_MAX_WORKERS = 8
_SHARDS_AHEAD = 4 * _MAX_WORKERS
_SAMPLES_FOR_PROCESSES = 5_000  # fewer are checked in about the time that a process takes to start

Check = Callable[[ShardEntry], Verdict]


@contextlib.contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Processes that start meanwhile inherit the mask, so they never see a Ctrl-C, and print no traceback for it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_order(submit: Callable[[ShardEntry], Future[Verdict]], shards: Sequence[ShardEntry]) -> Iterator[Verdict]:
    """Only a few shards are begun ahead, since each verdict holds its KEYs until it is taken."""
    begun: deque[Future[Verdict]] = deque()
    for shard in shards:
        begun.append(submit(shard))
        if len(begun) > _SHARDS_AHEAD:
            yield begun.popleft().result()
    while begun:
        yield begun.popleft().result()


def _in_processes(check: Check, shards: Sequence[ShardEntry], workers: int) -> Iterator[Verdict]:
    other_children = set(multiprocessing.active_children())
    context = multiprocessing.get_context("spawn")  # the object stores' clients do not survive a fork
    with ProcessPoolExecutor(workers, context, die_with_parent, (os.getpid(),)) as pool:

        def submit(shard: ShardEntry) -> Future[Verdict]:
            with _ctrl_c_deferred():
                return pool.submit(check, shard)

        try:
            yield from _in_order(submit, shards)
        except BrokenProcessPool:
            raise OSError("a process that checked shards died, perhaps for lack of memory; try again") from None
        finally:  # after an error or a Ctrl-C, the pool would wait for all its work
            for worker in set(multiprocessing.active_children()) - other_children:
                worker.kill()


def check_all(check: Check, shards: Sequence[ShardEntry]) -> Generator[Verdict, None, None]:
    """Each shard's verdict, in order. Closing the generator ends the work.

    Threads share the hashing and the waits for the disk, but not the Python that looks at each sample.
    So many samples need processes.
    """
    workers = max(1, min(_MAX_WORKERS, usable_cores(), len(shards)))
    if workers > 1 and sum(shard.samples for shard in shards) >= _SAMPLES_FOR_PROCESSES:
        yield from _in_processes(check, shards, workers)
    else:
        with ThreadPool(workers) as pool:
            yield from pool.imap(check, shards)
