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
    def of(cls, latent: Any) -> "Sums":
        """Of one sample's latent."""
        values = latent.reshape(len(latent), -1).astype("float64")
        return cls(count=values.shape[1], total=values.sum(1).tolist(), squares=(values**2).sum(1).tolist())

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
