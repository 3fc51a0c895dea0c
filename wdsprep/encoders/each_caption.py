"""A text encoder for samples with several captions. There is one model, and it runs on each caption in turn."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from wdsprep.encoders.base import Arrays, Encoder, Inputs, Rows
from wdsprep.format.columns import Column, numbered

if TYPE_CHECKING:
    import numpy as np
    import torch

T = TypeVar("T")

_TRAITS = "name section view has_weights convolutional tokens least_batch parameters multiple unsafe_precisions"


class EachCaption(Encoder):
    """A column of caption N ends in _N, and any other tensor of it begins with N: . The first caption's are plain."""

    def __init__(self, inner: Encoder, count: int) -> None:
        self._inner, self._numbers = inner, range(count)
        self._names: set[str] = set()  # of the inner encoder's columns
        self._take_traits()

    def _take_traits(self) -> None:
        vars(self).update({trait: getattr(self._inner, trait) for trait in _TRAITS.split()})
        self.finish_needs = tuple(self._name(name, n) for n in self._numbers for name in self._inner.finish_needs)

    def examine(self, device: torch.device) -> None:
        self._inner.examine(device)
        self.model, self._names = self._inner.model, {column.name for column in self._inner.columns()}
        self._take_traits()

    def _name(self, name: str, number: int) -> str:
        if name in self._names or not number:
            return numbered(name, number)
        return f"{number}:{name}"

    def _renamed(self, values: Mapping[str, T], number: int) -> dict[str, T]:
        return {self._name(name, number): value for name, value in values.items()}

    def _of_caption(self, values: Mapping[str, T], number: int) -> dict[str, T]:
        """Under the names that the inner encoder knows. What is the same for all captions is there too."""
        further = {numbered(name, other) for name in self._names for other in self._numbers}
        own = {name: x for name, x in values.items() if name not in further and not name.partition(":")[0].isdigit()}
        own |= {name: values[numbered(name, number)] for name in self._names if numbered(name, number) in values}
        return own | {name.partition(":")[2]: x for name, x in values.items() if name.startswith(f"{number}:")}

    def columns(self) -> list[Column]:
        return [column.of_caption(number) for number in self._numbers for column in self._inner.columns()]

    def check_caption(self, caption: str) -> None:
        self._inner.check_caption(caption)

    def prepare(self, rows: Rows) -> Inputs:
        inputs, notes = Inputs(), Counter[str]()
        further = rows.further_captions or [rows.captions] * (len(self._numbers) - 1)
        for number, captions in enumerate([rows.captions, *further]):
            own = self._inner.prepare(dataclasses.replace(rows, captions=captions))
            inputs.tensors |= self._renamed(own.tensors, number)
            inputs.arrays |= self._renamed(own.arrays, number)
            notes.update(own.notes)
        inputs.notes = dict(notes)
        return inputs

    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        return self._inner.load(device, dtype)

    def encode(self, net: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        outputs: dict[str, torch.Tensor] = {}
        for number in self._numbers:
            own = self._inner.encode(net, self._of_caption(tensors, number))
            outputs |= {name: x.clone() for name, x in self._renamed(own, number).items()}  # a buffer may be reused
        return outputs

    def count(self, outputs: Mapping[str, torch.Tensor]) -> dict[str, int]:
        return sum((Counter(self._inner.count(self._of_caption(outputs, n))) for n in self._numbers), Counter())

    def finish(self, outputs: dict[str, np.ndarray], tensors: Mapping[str, Any]) -> Arrays:
        arrays: Arrays = {}
        for number in self._numbers:
            own = self._inner.finish(self._of_caption(outputs, number), self._of_caption(tensors, number))
            arrays |= self._renamed(own, number)
        return arrays
