"""Equal captions are encoded once in a unit.

Nothing is carried from one unit to another. A result's last digits depend on the batch that it was computed in, so a
unit's bytes would then depend on which units the same rank had before it.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from wdsprep.run.device.model import Tensors, stacked

_REMEMBERED_BYTES = 64 * 2**20  # for one encoder and one open unit; the latest call stays even if it is larger


class CaptionResult(NamedTuple):
    """One caption's: a row of a call's outputs."""

    outputs: Tensors
    row: int


class _Remembered(NamedTuple):
    captions: Sequence[bytes]
    outputs: Tensors
    size: int


class CaptionMemory:
    """What one encoder has made of one unit's captions. The calls that were of use longest ago are forgotten first.

    It holds the calls' own outputs on the host, so remembering copies nothing. It never looks at their values, which
    may not have arrived yet.
    """

    def __init__(self) -> None:
        self._calls: OrderedDict[bytes, _Remembered] = OrderedDict()  # by their first caption
        self._places: dict[bytes, tuple[bytes, int]] = {}  # each caption's call and row
        self._size = 0

    def new_rows(self, captions: Sequence[bytes]) -> list[int]:
        """The first row of each caption that must be encoded."""
        first_rows: dict[bytes, int] = {}
        for row, caption in enumerate(captions):
            if caption not in self._places:
                first_rows.setdefault(caption, row)
        return list(first_rows.values())

    def add(self, captions: Sequence[bytes], outputs: Tensors) -> None:
        size = sum(tensor.nbytes for tensor in outputs.values()) + sum(map(len, captions))
        self._calls[captions[0]] = _Remembered(captions, outputs, size)
        self._places |= {caption: (captions[0], row) for row, caption in enumerate(captions)}
        self._size += size

    def recall(self, captions: Sequence[bytes]) -> list[CaptionResult]:
        """Once a batch's new captions are added. Then the memory shrinks to its bound."""
        results = []
        for call, row in map(self._places.__getitem__, captions):
            self._calls.move_to_end(call)
            results.append(CaptionResult(self._calls[call].outputs, row))
        while self._size > _REMEMBERED_BYTES and len(self._calls) > 1:
            _, oldest = self._calls.popitem(last=False)
            self._size -= oldest.size
            for caption in oldest.captions:
                del self._places[caption]
        return results


def gathered(results: Sequence[CaptionResult]) -> dict[str, torch.Tensor]:
    """The outputs of a batch with these results."""
    names = results[0].outputs
    return {name: stacked([outputs[name][row : row + 1] for outputs, row in results]) for name in names}
