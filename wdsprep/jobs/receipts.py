"""The record that makes a unit done."""

from pydantic import BaseModel

from wdsprep.dataset.manifest import Runtime, Shard
from wdsprep.records import Content


class Sums(BaseModel, frozen=True):
    """Per latent channel. They add up across units, as a mean and a deviation do not."""

    count: int = 0
    total: list[float] = []
    squares: list[float] = []


class Receipt(BaseModel, frozen=True):
    """The proof that a unit is done, and the account of its samples."""

    unit: int
    identity: str  # the text of the unit's version
    recipe: str  # a digest
    read: int
    written: int
    skipped: dict[str, int]
    notes: dict[str, int]
    shards: list[Shard]
    sums: Sums
    partial: bool  # the limit ended it
    damage: str  # why it could not be read to its end
    runtime: Runtime
    # The first release stored none of these.
    examples: dict[str, str] = {}  # for the notes that are warnings
    sketch: str = ""  # a digest of a little of the source, by which it is known under another name or time
    content: Content | None = None  # None if the unit was not read, or not by this release
    source_failed: bool = False  # the damage is known to be the source's own
