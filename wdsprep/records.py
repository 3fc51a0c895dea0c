"""The records that cross wdsprep's layers.

source   what the user names: a tar, a folder, a table
unit     the piece of a source that one worker reads, and that is committed whole or not at all
sample   one image with its caption, label and metadata
batch    samples of one unit and one size, on their way from a worker to the device
member   one file of a sample in a shard, KEY.latent.npy for one
column   the same member of every sample
receipt  the proof that a unit is done, and the account of its samples

Pixels are uint8 [B, H, W, 3] until they reach the device. Sizes are (width, height).
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict, field_validator

Size = tuple[int, int]


class Spec(BaseModel):
    """A validated section of a recipe."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


@dataclass(frozen=True, slots=True)
class Unit:
    kind: str
    source: str  # free of credentials: it is stored and shown
    identity: str  # changes when the content does; empty if the source cannot tell
    span: tuple[int, int] | None = None  # the slice of the source, in its own measure
    estimate: int = 0  # a guess at the number of samples
    index: int = -1
    # How to open it, as JSON. This may hold credentials, so it is never stored.
    access: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)

    @property
    def label(self) -> str:
        return f"{self.source}[{self.span[0]}:{self.span[1]}]" if self.span else self.source


@dataclass(frozen=True, slots=True)
class Sample:
    key: str
    image: Callable[[], bytes]  # called only if the sample passes the filters that need no image
    caption: str | None = None
    label: int | str | None = None  # a number, or the name of a class
    url: str = ""
    meta: str = "{}"  # the source's own metadata, as JSON text
    fields: Mapping[str, Any] = field(default_factory=dict)  # the same, parsed
    progress: float = 0.0  # how much of the unit has been read
    others: Collection[str] = ()  # the suffixes of the files beside the image, for error messages
    numbered: bool = False  # the key is only a row's number
    # From a prepared dataset, in place of an image: members to copy, and the original and the output size.
    copied: Mapping[str, bytes] | None = None
    sizes: tuple[Size, Size] = ((0, 0), (0, 0))


@dataclass(frozen=True, slots=True)
class Skip:
    key: str
    reason: str
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Task:
    unit: Unit
    cap: int | None = None  # stop after this many kept samples
    staged: bool = False  # whether it may turn out to lie past the limit
    failed_before: bool = False


@dataclass(frozen=True, slots=True)
class Begin:
    """A worker starts a unit, or starts it over."""

    unit: int


@dataclass(frozen=True, slots=True)
class Batch:
    unit: int
    size: Size
    keys: list[str]  # may be empty: then it only carries skips
    members: dict[str, list[bytes]]  # those that the worker could finish itself
    tensors: dict[str, Any]  # the device's inputs, each with the batch axis first
    skips: list[Skip]
    notes: dict[str, int]  # counts of what was kept but is worth knowing, such as cut captions
    progress: float


@dataclass(frozen=True, slots=True)
class End:
    unit: int
    read: int = 0
    partial: bool = False
    damage: str = ""
    error: str = ""


Event = Begin | Batch | End  # what a worker sends


def has_samples(event: Event) -> bool:
    return isinstance(event, Batch) and bool(event.keys)


@dataclass(frozen=True, slots=True)
class Column:
    member: str  # the suffix after KEY
    dtype: str
    shape: tuple[int | None, ...] = ()  # None where samples differ
    info: Mapping[str, Any] = field(default_factory=dict)  # what a reader needs to interpret it

    @property
    def name(self) -> str:
        return self.member.removesuffix(".npy")


class Shard(BaseModel, frozen=True):
    name: str
    samples: int
    bytes: int
    sha256: str
    buckets: dict[str, int]


class Sums(BaseModel, frozen=True):
    """Per latent channel. They add up across units, as a mean and a deviation do not."""

    count: int = 0
    total: list[float] = []
    squares: list[float] = []


class Runtime(BaseModel, frozen=True):
    """All besides the recipe and the libraries that a unit's bytes depend on."""

    device: str
    precisions: dict[str, str]  # by encoder
    forms: dict[str, str]
    batch_size: int
    threads: int

    @field_validator("forms")
    @classmethod
    def _name_the_library(cls, forms: dict[str, str]) -> dict[str, str]:
        """The first release wrote "" for the library's form."""
        return {encoder: form or "library" for encoder, form in forms.items()}

    def __str__(self) -> str:
        models = [f"{name} {precision} {self.forms[name]}" for name, precision in self.precisions.items()]
        threads = [f"{self.threads} threads"] if self.device == "cpu" else []
        return ", ".join([self.device, *models, f"batch {self.batch_size}", *threads])


class Receipt(BaseModel, frozen=True):
    unit: int
    identity: str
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
