"""What the pipeline and the device ask of an encoder."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from wdsprep.encoders.forms import LIBRARY, Form
from wdsprep.records import Column, Size

if TYPE_CHECKING:
    import numpy as np
    import torch

T = TypeVar("T")
# A list in YAML, or `tokens,hidden` on the command line.
Outputs = Annotated[
    tuple[T, ...],
    Field(min_length=1),
    BeforeValidator(lambda value: value.replace(" ", "").split(",") if isinstance(value, str) else value),
    AfterValidator(lambda value: tuple(dict.fromkeys(value))),
]
Arrays = dict[str, "Sequence[np.ndarray] | np.ndarray"]  # by column name, one array per sample


@dataclass(frozen=True, slots=True)
class Rows:
    """A batch as an encoder's `prepare` sees it."""

    size: Size
    captions: list[str]
    seeds: list[tuple[int, ...]]  # one per sample, the same in every run
    images: Sequence[np.ndarray] = ()


@dataclass(slots=True)
class Prepared:
    tensors: dict[str, np.ndarray] = field(default_factory=dict)  # for the device, named NAME/...
    arrays: Arrays = field(default_factory=dict)  # columns that need no model
    notes: dict[str, int] = field(default_factory=dict)


class Encoder(ABC):
    """Holds no weights, so it is cheap to hand to workers."""

    name: str
    section: str  # its path in the recipe
    model: dict[str, Any]  # for the manifest
    has_weights = True
    needs_pixels = True
    forms: Sequence[Form] = (LIBRARY,)  # the likeliest to be fastest comes first
    convolutional = False  # its cost goes by the image's area
    tokens = 1  # otherwise it goes by this, the length of one sample's sequence
    finish_needs: tuple[str, ...] = ()  # the prepared tensors that `finish` reads
    multiple = 1  # both sides of an image must divide by it
    tolerance = 0.05  # of a narrow precision, as the relative L2 distance to fp32
    shunned: tuple[str, ...] = ()  # precisions that miss the tolerance on too few samples for the first check to see

    @abstractmethod
    def columns(self) -> list[Column]: ...

    def prepare(self, rows: Rows) -> Prepared:
        """Runs in a worker."""
        return Prepared()

    @abstractmethod
    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        """The model in its library's form."""

    @abstractmethod
    def encode(self, net: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Runs on the device. `tensors` holds `pixels` and all that `prepare` made."""

    def finish(self, outputs: dict[str, np.ndarray], tensors: Mapping[str, Any]) -> Arrays:
        """Runs in a thread of the writer, after the outputs were cast for storage and found finite."""
        return dict(outputs)


def with_flips(flip: bool, name: str, pixels: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    return [(name, pixels), *([(f"{name}_flip", pixels.flip(2))] if flip else [])]
