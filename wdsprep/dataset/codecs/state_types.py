"""The types in which a model's states can be stored. Recipes import this, so it needs no NumPy.

Two of them are packed, since NumPy cannot hold them as they are. states.py packs and unpacks them.

With int8, each vector of D values is stored as D codes, followed by the bytes of one float16 scale for each block of
32. A few channels of a language model are a thousand times as large as the others, so one scale for a whole token is
too coarse. A vector of zero bytes stands for zeros, so stored states can be padded and trimmed like any others.

A bfloat16 is the upper half of a float32, and is stored as uint16.
"""

import math
from typing import Literal

from wdsprep.dataset.columns import Column, Role

StateType = Literal["float16", "float32", "bfloat16", "int8"]  # what a text or vision encoder's `store` may be
STATE_ROLES = (Role.HIDDEN, Role.POOLED, Role.PATCHES)
BLOCK = 32
_SCALE_BYTES = 2


def is_in_blocks(column: Column) -> bool:
    """A plug-in's int8 values are plain numbers."""
    return column.dtype == "int8" and column.role in STATE_ROLES


def is_packed(column: Column) -> bool:
    """Whether a member's array must pass through `unpack`."""
    return column.dtype == "bfloat16" or is_in_blocks(column)


def stored_dtype(column: Column) -> str:
    """Of a member's array."""
    return "uint16" if column.dtype == "bfloat16" else column.dtype


def stored_shape(column: Column) -> tuple[int | None, ...]:
    if not is_in_blocks(column):
        return column.shape
    *leading, width = column.shape
    assert width, "all vectors of a column are equally wide"
    return *leading, width + _SCALE_BYTES * math.ceil(width / BLOCK)


def unpacked_dtype(column: Column) -> str:
    return "float32" if column.dtype == "bfloat16" else "float16"


def unpacked_shape(column: Column, stored: tuple[int, ...]) -> tuple[int, ...]:
    return (*stored[:-1], column.shape[-1] or 0) if is_in_blocks(column) else stored
