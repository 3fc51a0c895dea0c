"""Several downloads at once, with a word to the user who waits for them."""

import logging
import multiprocessing
import time
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_REPORT_SECONDS = 10.0

_log = logging.getLogger(__name__)


def in_parallel(function: Callable[[T], R], items: Sequence[T], threads: int, activity: str) -> list[R]:
    """The results in order. While they take long, a line now and then names the `activity` and its progress."""
    if not items:
        return []
    # Unlike ThreadPoolExecutor, this pool does not wait for its threads, so Ctrl-C ends a stalled download too.
    with ThreadPool(min(threads, len(items))) as pool:
        finished = pool.imap_unordered(lambda at: (at, function(items[at])), range(len(items)))
        results: dict[int, R] = {}
        next_report = time.monotonic() + _REPORT_SECONDS
        while len(results) < len(items):
            try:
                at, result = finished.next(max(0.0, next_report - time.monotonic()))
                results[at] = result
            except multiprocessing.TimeoutError:
                _log.warning("wdsprep: still %s: %d of %d done", activity, len(results), len(items))
                next_report = time.monotonic() + _REPORT_SECONDS
    return [results[at] for at in range(len(items))]
