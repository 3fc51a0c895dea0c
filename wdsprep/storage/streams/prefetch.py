"""Many small reads at once, in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def ahead(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[tuple[T, Future[R]]]:
    """Each item with its call, in order, while the next calls are already running."""
    pool, window = ThreadPoolExecutor(threads), deque[tuple[T, Future[R]]]()
    try:
        for item in items:
            window.append((item, pool.submit(function, item)))
            if len(window) > 2 * threads:
                yield window.popleft()
        yield from window
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
