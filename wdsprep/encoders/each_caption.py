"""A text encoder for samples with several captions. There is one model, and it runs on each caption in turn.

A column of caption N ends in _N, and a tensor that is prepared for it begins with N: . The first caption's are plain.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeVar

from wdsprep.dataset.columns import Column, numbered
from wdsprep.encoders.base import Encoder, Inputs, Rows

if TYPE_CHECKING:
    import numpy as np
    import torch

T = TypeVar("T")


def _marked(tensor: str, number: int) -> str:
    return f"{number}:{tensor}" if number else tensor


def by_caption(tensors: Mapping[str, T], encoder: str) -> list[Mapping[str, T]]:
    """A batch's tensors as this encoder takes them for its first caption, its second, and so on.

    What it prepares for the first caption alone serves the others too.
    """
    own = [name for name in tensors if name.startswith(f"{encoder}/")]
    turns = [tensors]
    while own and _marked(own[0], len(turns)) in tensors:
        turns.append({**tensors, **{name: tensors.get(_marked(name, len(turns)), tensors[name]) for name in own}})
    return turns


class EachCaption(Encoder):
    """The plan and the workers see this. The device runs `of_one_caption` on what `by_caption` gives."""

    def __init__(self, inner: Encoder, count: int) -> None:
        self._inner, self._numbers = inner, range(count)
        self.name, self.section, self.view = inner.name, inner.section, inner.view
        self.further_views, self.own_scale, self.has_weights = inner.further_views, inner.own_scale, inner.has_weights
        self.sees_whole_pictures = inner.sees_whole_pictures

    @property
    def of_one_caption(self) -> Encoder:
        return self._inner

    def examine(self, device: torch.device) -> None:
        self._inner.examine(device)
        self.model = self._inner.model

    def columns(self) -> list[Column]:
        """One that depends on no caption, such as the empty instruction's, comes only once."""
        own = self._inner.columns()
        return own + [x.of_caption(number) for number in self._numbers[1:] for x in own if x.caption is not None]

    def check_caption(self, caption: str) -> None:
        self._inner.check_caption(caption)

    def from_whole_picture(self, picture: np.ndarray) -> np.ndarray:
        return self._inner.from_whole_picture(picture)

    def prepare(self, rows: Rows) -> Inputs:
        inputs, notes = Inputs(), Counter[str]()
        further = rows.further_captions or [rows.captions] * (len(self._numbers) - 1)
        for number, captions in enumerate([rows.captions, *further]):
            own = self._inner.prepare(dataclasses.replace(rows, captions=captions, is_first_caption=number == 0))
            inputs.tensors |= {_marked(name, number): tensor for name, tensor in own.tensors.items()}
            inputs.arrays |= {numbered(name, number): arrays for name, arrays in own.arrays.items()}
            notes.update(own.notes)
        inputs.notes = dict(notes)
        return inputs

    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        return self._inner.load(device, dtype)

    def encode(self, net: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return self._inner.encode(net, tensors)
