"""Which of an epoch's batches each rank takes, also after the number of ranks has changed.

The batches are numbered, and each rank takes an equal, unbroken run of them. When another number of ranks goes on
with the epoch, the batches that no rank has taken are joined and shared out in the same way.
So a few pairs of numbers, the legs of a `Place`, tell exactly which batches are left.
"""

import bisect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Leg(NamedTuple):
    """A part of an epoch that one number of ranks went through."""

    world_size: int
    steps: int


@dataclass(frozen=True)
class Place:
    """How far training has come. It is the same on every rank."""

    epoch: int
    legs: tuple[Leg, ...] = ()

    def split(self, world_size: int) -> tuple[tuple[Leg, ...], int]:
        """The legs of earlier ranks, and the steps that these ranks have taken since."""
        if self.legs and self.legs[-1].world_size == world_size:
            return self.legs[:-1], self.legs[-1].steps
        return self.legs, 0


class Turn(NamedTuple):
    """A rank's batch at one step."""

    run: range  # the batch's number, and those that the rank takes after it without a gap
    is_filler: bool  # the rank has run out, and repeats a batch to keep in step with the others


class Runs:
    """A long list of numbers, held as ranges."""

    def __init__(self, runs: Iterable[range]) -> None:
        self.runs = [run for run in runs if run]
        self._starts = list(itertools.accumulate(map(len, self.runs), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def run_from(self, index: int) -> range:
        """The number at `index`, and the rest of its range."""
        at = bisect.bisect_right(self._starts, index) - 1
        return self.runs[at][index - self._starts[at] :]

    def gaps(self, stop: int) -> list[range]:
        """The numbers from 0 to `stop` that it lacks."""
        starts, stops = [0, *(run.stop for run in self.runs)], [*(run.start for run in self.runs), stop]
        return list(filter(None, map(range, starts, stops)))

    def between(self, start: int, stop: int) -> list[range]:
        runs = []
        while start < stop:
            runs.append(self.run_from(start)[: stop - start])
            start += len(runs[-1])
        return runs


class Shares:
    """Shares `batches` out to `world_size` ranks, which all take `steps` steps."""

    def __init__(self, batches: Runs, world_size: int, fill: bool) -> None:
        self.batches, self._world_size = batches, world_size
        self._each, rest = divmod(len(batches), world_size)
        self.steps, self._longer = self._each, 0  # the first `_longer` ranks take one more batch
        self.unshared = rest  # these batches sit the epoch out
        if fill and rest:
            self.steps, self._longer, self.unshared = self._each + 1, rest, 0

    @classmethod
    def after(cls, legs: Iterable[Leg], batches: int, world_size: int, fill: bool) -> "Shares":
        """Shares out what those legs have left of an epoch of that many batches."""
        left = Runs([range(batches)])
        for leg in legs:
            shares = cls(left, leg.world_size, fill)
            if not 0 < leg.steps <= shares.steps:
                raise ValueError(f"{leg.world_size} ranks cannot have taken {leg.steps} of {shares.steps} steps")
            left = shares._left_after(leg.steps)
        return cls(left, world_size, fill)

    def _start(self, rank: int) -> int:
        return rank * self._each + min(rank, self._longer)

    def _left_after(self, steps: int) -> Runs:
        runs = []
        for rank in range(self._world_size):
            runs += self.batches.between(self._start(rank) + steps, self._start(rank + 1))
        return Runs(runs + self.batches.between(self._start(self._world_size), len(self.batches)))

    def turn(self, rank: int, step: int) -> Turn:
        index, stop = self._start(rank) + step, self._start(rank + 1)
        if index < stop:
            return Turn(self.batches.run_from(index)[: stop - index], is_filler=False)
        return Turn(self.batches.run_from(stop - 1)[:1], is_filler=True)
