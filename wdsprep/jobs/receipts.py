"""The record that makes a unit done."""

import itertools
from typing import Any

from pydantic import BaseModel

from wdsprep.dataset.manifest import Runtime, Shard
from wdsprep.records import Content


class Sums(BaseModel, frozen=True):
    """Per latent channel. They add up across units, as a mean and a deviation do not."""

    count: int = 0
    total: list[float] = []
    squares: list[float] = []

    @classmethod
    def of(cls, latents: Any) -> "Sums":
        """Of a batch's array."""
        import numpy as np

        values = latents.astype(np.float64).reshape(*latents.shape[:2], -1)
        total, squares = values.sum((0, 2)), np.einsum("bcn,bcn->c", values, values)
        return cls(count=values.shape[0] * values.shape[2], total=total.tolist(), squares=squares.tolist())

    def plus(self, other: "Sums", times: int = 1) -> "Sums":
        def added(ours: list[float], theirs: list[float]) -> list[float]:
            return [a + times * b for a, b in itertools.zip_longest(ours, theirs, fillvalue=0.0)]

        total, squares = added(self.total, other.total), added(self.squares, other.squares)
        return Sums(count=self.count + times * other.count, total=total, squares=squares)


class Receipt(BaseModel, frozen=True):
    """The proof that a unit is done, and the account of its samples."""

    unit: int
    identity: str  # the text of the unit's version
    recipe: str  # the plan's digest
    read: int
    written: int
    skipped: dict[str, int]
    notes: dict[str, int]
    shards: list[Shard]
    sums: Sums
    partial: bool  # the limit ended it
    damage: str  # why it could not be read to its end
    runtime: Runtime
    examples: dict[str, str] = {}  # of what earlier releases' notes warned of
    content: Content | None = None  # None if it is not known
    deserves_another_try: bool = False  # its damage may not have been the source's own
