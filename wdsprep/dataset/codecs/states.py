"""Packs and unpacks the states that state_types.py describes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from wdsprep.dataset.codecs.state_types import BLOCK, is_in_blocks, is_packed, unpacked_dtype, unpacked_shape
from wdsprep.dataset.columns import Column

if TYPE_CHECKING:
    import torch

_LARGEST_CODE = 127
_LARGEST_SCALE = 515.5  # with the next float16, the largest code would stand for infinity
_HALF_THE_SMALLEST_SCALE = 2.0**-25


def to_blocks(values: torch.Tensor) -> torch.Tensor:
    """From float32 within float16's range. It runs on the model's device, so that less comes back from there."""
    import torch

    width = values.shape[-1]
    blocks = torch.nn.functional.pad(values, (0, -width % BLOCK)).unflatten(-1, (-1, BLOCK))
    # The smallest float16 numbers lie far apart. There the scale is rounded up, so that no code is cut off.
    scales = (blocks.abs().amax(-1) / _LARGEST_CODE + _HALF_THE_SMALLEST_SCALE).clamp_max(_LARGEST_SCALE).half()
    steps = scales.float().clamp_min(_HALF_THE_SMALLEST_SCALE)[..., None]
    codes = (blocks / steps).round_().clamp_(-_LARGEST_CODE, _LARGEST_CODE).to(torch.int8)
    return torch.cat([codes.flatten(-2)[..., :width], scales.contiguous().view(torch.int8)], -1)


def _scales(stored: np.ndarray, width: int) -> np.ndarray:
    return stored[..., width:].copy().view("<f2")


def _from_blocks(stored: np.ndarray, values: np.ndarray) -> None:
    """By way of float32, in which the product is exact. Each step is then one that is vectorised."""
    import torch  # NumPy's float16 arithmetic takes thirty times as long

    width = values.shape[-1]
    whole, rest = divmod(width, BLOCK)
    products = torch.from_numpy(stored[..., :width].astype(np.float32))
    scales = torch.from_numpy(_scales(stored, width)).float()
    products[..., : whole * BLOCK].unflatten(-1, (whole, BLOCK)).mul_(scales[..., :whole, None])
    if rest:
        products[..., -rest:].mul_(scales[..., whole:])
    torch.from_numpy(values).copy_(products)


def unpack(column: Column, stored: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
    """What the array of a member stands for, or that of a stack of members. It is written to `values`, if given."""
    if not is_packed(column):
        return stored
    if values is None:
        values = np.empty(unpacked_shape(column, stored.shape), unpacked_dtype(column))
    if is_in_blocks(column):
        _from_blocks(stored, values)
    else:
        np.left_shift(stored, 16, out=values.view(np.uint32), dtype=np.uint32)
    return values


def is_finite(column: Column, stored: np.ndarray) -> bool:
    """Of any column's array. It needs no torch."""
    if is_in_blocks(column):
        return bool((np.abs(_scales(stored, column.shape[-1] or 0)) <= _LARGEST_SCALE).all())
    return bool(np.isfinite(unpack(column, stored)).all())
