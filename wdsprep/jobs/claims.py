"""Hands out a round's units, each to one rank, by their numbers."""

import math
from typing import Any


class Claims:
    """For a job of one process: in order."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.exhausted = count == 0  # no unit is left to claim
        self._next = 0

    def take(self, held: int) -> int | None:
        """The next unit, or None if there is none for now. `held` counts this rank's unfinished units."""
        if self.exhausted:
            return None
        self._next += 1
        self.exhausted = self._next == self.count
        return self._next - 1

    def finish(self) -> None:
        """Says that one of this rank's units is over."""


class SharedClaims(Claims):
    """For many ranks: through two counters in the store.

    Each rank's first unit is its own, so that all get one. After that a rank takes the next, but never holds more
    than its share of all unfinished units. Otherwise the first rank to ask would give every one of its workers a
    unit near the end, and it would work through them while the others stood idle.
    """

    def __init__(self, count: int, store: Any, prefix: str, rank: int, world: int) -> None:
        super().__init__(count)
        self._store, self._prefix, self._world = store, prefix, world
        self._own: int | None = rank if rank < count else None
        self.exhausted = self._own is None
        self._refused_at: float = math.inf

    def take(self, held: int) -> int | None:
        if self._own is not None:
            number, self._own = self._own, None
            return number
        if self.exhausted or held >= self._refused_at:  # the share only shrinks, so there is no need to ask again
            return None
        unfinished = self.count - self._store.add(f"{self._prefix}/finished", 0)
        if held >= (share := max(1, math.ceil(unfinished / self._world))):
            self._refused_at = share
            return None
        number = self._world + self._store.add(f"{self._prefix}/claimed", 1) - 1
        self.exhausted = number >= self.count
        if self.exhausted:
            return None
        return number

    def finish(self) -> None:
        self._store.add(f"{self._prefix}/finished", 1)
