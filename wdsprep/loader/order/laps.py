"""One dataset's batches of one epoch, as passes over it. Only a mix by weight or a tiny set needs several."""

import abc
import bisect
from collections.abc import Sequence

import numpy as np

from wdsprep.loader.order.census import Census
from wdsprep.loader.order.passes import Arcs, Order, count_batches
from wdsprep.loader.order.rota import claims_of


class Laps(abc.ABC):
    batches: int  # of all laps together
    count: int
    sitting_out: int  # the samples that are in none of the batches

    @abc.abstractmethod
    def start_of(self, lap: int) -> int:
        """How many batches the earlier laps have."""

    @abc.abstractmethod
    def order(self, lap: int, window: int, seed: Sequence[int] | None) -> Order: ...

    def lap_of(self, number: int) -> int:
        return bisect.bisect_right(range(1, self.count), number, key=self.start_of)


class EqualLaps(Laps):
    """Each lap is a whole pass, and the last may be cut short."""

    def __init__(self, census: Census, batch_size: int, fill: bool, batches: int) -> None:
        self._census, self._batch_size, self._fill = census, batch_size, fill
        self._length = int(count_batches(census, batch_size, fill).sum())
        self.batches, self.count = batches, -(-batches // max(1, self._length))
        self.sitting_out = max(0, len(census) - self._length * batch_size)

    def start_of(self, lap: int) -> int:
        return lap * self._length

    def order(self, lap: int, window: int, seed: Sequence[int] | None) -> Order:
        return Order(self._census, self._batch_size, window, seed, self._fill)


class FairLaps(Laps):
    """The arcs that a `Rota` gives, cut into `count` laps of about one round each."""

    def __init__(self, census: Census, batch_size: int, arcs: Arcs, count: int) -> None:
        self._census, self._batch_size, self.arcs = census, batch_size, arcs
        self._claims = claims_of(census.totals, batch_size)
        self.batches, self.count = int(arcs.batches.sum()), count
        self.sitting_out = int((census.totals - np.minimum(arcs.batches, census.totals) * batch_size).clip(0).sum())

    def _batches_before(self, lap: int) -> np.ndarray:
        if lap >= self.count:
            return self.arcs.batches
        rounds, rest = divmod(lap, self._batch_size)  # the product of the two might not fit 64 bits
        return np.minimum(self.arcs.batches, rounds * self._claims + rest * self._claims // self._batch_size)

    def start_of(self, lap: int) -> int:
        return int(self._batches_before(lap).sum())

    def order(self, lap: int, window: int, seed: Sequence[int] | None) -> Order:
        before, totals = self._batches_before(lap), self._census.totals
        starts = (self.arcs.starts + before % totals * self._batch_size) % totals
        arcs = Arcs(starts, self._batches_before(lap + 1) - before)
        return Order(self._census, self._batch_size, window, seed, arcs=arcs)
