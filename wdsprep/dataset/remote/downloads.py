"""Fetches shards into the cache in the background, before they are needed."""

import collections
import threading
from collections.abc import Sequence

from wdsprep.dataset.manifest import TarRecord
from wdsprep.dataset.remote.cache import CachedFiles
from wdsprep.dataset.remote.parallel import in_parallel


class Downloads:
    """A queue of shards, and threads that live only while it has some. It belongs to one process.

    A download that fails is only noted. The reader tries that shard again when it needs it, and then gets the error.
    """

    def __init__(self, files: CachedFiles, threads: int) -> None:
        self._files, self._max_threads = files, threads
        self._lock = threading.RLock()  # the garbage collector may end a loop, and so empty the queue, at any time
        self._queue: collections.deque[TarRecord] = collections.deque()
        self._running: dict[str, threading.Event] = {}  # by the shard's name; it is set when the download ends
        self._threads = 0
        self.failed: set[str] = set()

    def replace_queue(self, shards: Sequence[TarRecord]) -> None:
        """Downloads that have begun go on."""
        with self._lock:
            self._queue = collections.deque(shard for shard in shards if shard.name not in self._running)
            for _ in range(min(len(self._queue), self._max_threads - self._threads)):
                self._threads += 1
                threading.Thread(target=self._work, name="wdsprep-download", daemon=True).start()

    def _take(self) -> TarRecord | None:
        with self._lock:
            if not self._queue:
                self._threads -= 1
                return None
            shard = self._queue.popleft()
            self._running[shard.name] = threading.Event()
            return shard

    def _work(self) -> None:
        for shard in iter(self._take, None):
            try:
                self._files.bring(shard)
            except Exception:
                self.failed.add(shard.name)
            finally:
                with self._lock:
                    self._running.pop(shard.name).set()

    def hand_over(self, shards: Sequence[TarRecord]) -> None:
        """Waits for those that have begun, and takes the others out of the queue, so that the caller can fetch them."""
        names = {shard.name for shard in shards}
        with self._lock:
            self._queue = collections.deque(shard for shard in self._queue if shard.name not in names)
            running = [ended for name, ended in self._running.items() if name in names]
        activity = f"fetching shards of {self._files.url} into {self._files.cache}"
        in_parallel(threading.Event.wait, running, len(running), activity)
