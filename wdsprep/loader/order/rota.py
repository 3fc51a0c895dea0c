"""How many batches each bucket gives in an epoch, so that over the epochs all samples come equally often.

A bucket of 5 samples is owed 1.25 batches of 4 in each epoch, and a bucket of one is owed 0.25. Each gives the whole
part every time. The batches that an epoch then has room for go to the buckets that are owed the most. Each bucket goes
on round its ring from where the last epoch stopped, so its samples take turns at sitting out and at coming twice.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from wdsprep.loader.order.passes import Arcs, random_bits

_CYCLE = 1024  # after so many epochs the accounts begin anew, so that no epoch takes long to find
_SMALL_REST = 10  # a rest of up to a tenth of its bucket is not worth showing any sample twice


def claims_of(totals: np.ndarray, batch_size: int) -> np.ndarray:
    """How many samples each bucket asks of a pass. It leaves a small rest out, so a large one needs no filling."""
    rests = totals % batch_size
    return np.where(rests * _SMALL_REST <= totals, totals - rests, totals)


class Rota:
    """`rates` has the batches that each bucket is owed in an epoch. They add up to a whole number."""

    def __init__(self, totals: np.ndarray, rates: Sequence[Fraction], batch_size: int, seed: Sequence[int]) -> None:
        self._totals, self._batch_size, self._seed = totals, batch_size, seed
        self._whole = np.array([math.floor(rate) for rate in rates], np.int64)
        self._parts = np.array([float(rate % 1) for rate in rates])
        self._room = round(self._parts.sum())
        self._open_accounts(0)

    def _open_accounts(self, cycle: int) -> None:
        """Each bucket begins at a random place of its ring, and with a random part of a batch to its credit."""
        places, credits = random_bits(2 * len(self._totals), [*self._seed, cycle]).reshape(2, -1)
        self._origins = (places % self._totals.astype(np.uint64)).astype(np.int64)
        self._credits = np.where(self._parts > 0, (credits >> np.uint64(11)) / 2**53, -np.inf)
        self._cycle, self._turn = cycle, 0
        self._extras = np.zeros_like(self._whole)  # given in the cycle's earlier turns

    def _next_extras(self) -> np.ndarray:
        owed = self._credits + (self._turn + 1) * self._parts - self._extras
        extras = np.zeros_like(self._extras)
        extras[np.argsort(-owed, kind="stable")[: self._room]] = 1
        return extras

    def arcs(self, epoch: int) -> Arcs:
        cycle, turn = divmod(epoch, _CYCLE)
        if cycle != self._cycle or turn < self._turn:
            self._open_accounts(cycle)
        while self._turn < turn:
            self._extras += self._next_extras()
            self._turn += 1
        given = (self._whole % self._totals * turn + self._extras) % self._totals
        return Arcs((self._origins + given * self._batch_size) % self._totals, self._whole + self._next_extras())
