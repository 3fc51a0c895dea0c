"""Texts as the rows of an array, so that they are sliced, repeated and sent along with a batch's tensors."""

from collections.abc import Sequence

import numpy as np
import torch

from wdsprep.text import storable

_PADDING = b"\xff"  # which UTF-8 never holds


def pack(texts: Sequence[str]) -> np.ndarray:
    rows = [storable(text).encode() for text in texts]
    length = max(map(len, rows)) + 1
    return np.frombuffer(bytearray().join(row.ljust(length, _PADDING) for row in rows), np.uint8).reshape(-1, length)


def as_bytes(rows: np.ndarray | torch.Tensor) -> list[bytes]:
    return [row.tobytes().rstrip(_PADDING) for row in np.asarray(rows)]


def unpack(rows: np.ndarray | torch.Tensor) -> list[str]:
    return [text.decode() for text in as_bytes(rows)]
