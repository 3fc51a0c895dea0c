"""Arrays as members: the .npy encoding without its per-call cost, and uint8 storage."""

import functools
import io
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.lib import format as npy

NPY_HEADER_BYTES = 128  # unless an array has very many axes
_VIEW_FROM_BYTES = 2**16  # smaller members are cheaper to copy together than to write one by one


@functools.lru_cache(maxsize=4096)
def npy_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    buffer = io.BytesIO()
    npy.write_array_header_1_0(buffer, {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape})
    return buffer.getvalue()


def to_npy(array: np.ndarray) -> bytes:
    return npy_header(array.dtype, array.shape) + array.tobytes()


def as_members(arrays: Mapping[str, Iterable[np.ndarray]]) -> dict[str, list[bytes]]:
    """A batch's columns, as each sample's bytes under the member's name."""
    return {f"{name}.npy": list(map(to_npy, column)) for name, column in arrays.items()}


@dataclass(frozen=True, slots=True)
class ArrayView:
    """A large array's member, which is written and hashed from the array's own memory."""

    header: bytes
    data: memoryview

    def __len__(self) -> int:
        return len(self.header) + len(self.data)


Member = bytes | ArrayView


def as_member(array: np.ndarray) -> Member:
    if array.nbytes < _VIEW_FROM_BYTES:
        return to_npy(array)
    return ArrayView(npy_header(array.dtype, array.shape), np.ascontiguousarray(array).data.cast("B"))


@functools.lru_cache(maxsize=4096)
def parse_npy_header(head: bytes) -> tuple[np.dtype, tuple[int, ...]]:
    buffer = io.BytesIO(head)
    if npy.read_magic(buffer) != (1, 0):
        raise ValueError("unknown .npy version")
    shape, fortran_order, dtype = npy.read_array_header_1_0(buffer)
    if fortran_order or dtype.hasobject:
        raise ValueError("not an array that wdsprep wrote")
    return dtype, shape


def npy_data_start(data: bytes | memoryview) -> int:
    return 10 + int.from_bytes(data[8:10], "little")


def from_npy(data: bytes | memoryview) -> np.ndarray:
    """A read-only view of `data`."""
    start = npy_data_start(data)
    dtype, shape = parse_npy_header(bytes(data[:start]))
    return np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape)


def quantize(latents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[B, C, h, w] or [B, C, T, h, w] as uint8, and each channel's lowest and highest value as float32 [B, C, 2].

    One still may come without its batch axis.
    """
    values, cells = latents.astype(np.float64), tuple(range(min(2, latents.ndim - 2), latents.ndim))
    low, high = values.min(cells, keepdims=True), values.max(cells, keepdims=True)
    codes = np.rint((values - low) * (255 / np.where(high > low, high - low, 1))).astype(np.uint8)
    return codes, np.stack([low.squeeze(cells), high.squeeze(cells)], -1).astype(np.float32)


def dequantize(codes: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    cells = tuple(range(ranges.ndim - 1, codes.ndim))
    low, high = np.expand_dims(ranges[..., 0], cells), np.expand_dims(ranges[..., 1], cells)
    fraction = codes / np.float32(255)
    return low * (1 - fraction) + high * fraction
