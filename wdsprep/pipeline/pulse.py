"""A worker's signs of life, in shared memory, where they can be read after it has died or frozen."""

import contextlib
import multiprocessing
from collections.abc import Iterator

_BEATS, _UNIT, _POSITION = range(3)
_NONE = -1


class Pulse:
    def __init__(self) -> None:
        self._cells = multiprocessing.RawArray("q", [0, _NONE, _NONE])

    # The worker's side.

    def beat(self) -> None:
        self._cells[_BEATS] += 1

    def begin(self, unit: int) -> None:
        self._cells[_UNIT] = unit

    @contextlib.contextmanager
    def handling(self, position: int) -> Iterator[None]:
        self._cells[_POSITION] = position
        try:
            yield
        finally:
            self._cells[_POSITION] = _NONE

    # The dispatcher's side.

    @property
    def beats(self) -> int:
        return self._cells[_BEATS]

    @property
    def unit(self) -> int:
        return self._cells[_UNIT]

    @property
    def position(self) -> int | None:
        """Of the sample that a careful worker has in hand."""
        position = self._cells[_POSITION]
        return None if position == _NONE else position
