"""The file locks of an output folder.

A change to the whole dataset, such as a new plan, holds the folder's lock alone. A change to one unit shares that lock
and also holds the unit's own, so that ranks commit different units at the same time.

Commits could overlap for ever, and a new plan would then never get its turn. So everyone first takes one more lock, the
gate, and lets it go once they have the folder's. A job that waits for the whole folder holds the gate alone, which
keeps new commits out until those under way have ended.

These locks only make jobs take turns. Some file systems have none, and on others, such as GPFS and Lustre with
`localflock`, a lock holds on its own node alone. No job can tell, so the dataset's safety never rests on them.
"""

import contextlib
import fcntl
import operator
import threading
from collections.abc import Iterator
from pathlib import Path

import tenacity

from wdsprep.storage.output.names import LOCK, LOCK_GATE, unit_lock_name
from wdsprep.storage.output.patience import POLL_SECONDS, Patience, Wait

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    """False if another holds the lock. Where the file system has no locks, everyone gets it."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _take(descriptor: int, mode: int, wait: Wait) -> None:
    """It polls, since a blocking `flock` has no limit and no voice.

    The pauses grow, so that hundreds of waiting ranks do not flood the file server that the lock's holder needs.
    """
    polling = tenacity.Retrying(
        retry=tenacity.retry_if_result(operator.not_),
        wait=tenacity.wait_random_exponential(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, exp_base=1.5),
        sleep=wait.pause,
    )
    polling(try_lock, descriptor, mode)


@contextlib.contextmanager
def _held(path: Path, mode: int, wait: Wait) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b") as file:  # NFS needs a readable file for a shared lock, and a writable one for the other
        try:
            _take(file.fileno(), mode, wait)
            yield
        finally:
            with contextlib.suppress(OSError):  # closing is not enough: a forked worker shares the file
                fcntl.flock(file, fcntl.LOCK_UN)


class FolderLocks:
    def __init__(self, root: Path) -> None:
        self._root, self._threads = root, threading.Lock()

    @contextlib.contextmanager
    def holding(self, unit: int | None, patience: Patience) -> Iterator[None]:
        """Locks one unit, or with None the whole folder."""
        mode = fcntl.LOCK_EX if unit is None else fcntl.LOCK_SH
        path = self._root / LOCK
        wait = Wait(patience, f"the lock {path}", "another job or rank holds it, and may be suspended")
        with self._turn(wait), contextlib.ExitStack() as held:
            with _held(self._root / LOCK_GATE, mode, wait):
                held.enter_context(_held(path, mode, wait))
            if unit is not None:
                held.enter_context(_held(self._root / unit_lock_name(unit), fcntl.LOCK_EX, wait))
            yield

    @contextlib.contextmanager
    def _turn(self, wait: Wait) -> Iterator[None]:
        """This process's threads queue up here, so that only one of them polls the files."""
        while not self._threads.acquire(timeout=POLL_SECONDS):
            wait.check()
        try:
            yield
        finally:
            self._threads.release()
