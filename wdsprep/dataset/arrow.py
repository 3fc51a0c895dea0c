"""Arrow's arrays, made from buffers and read as buffers. pyarrow's own conversions would import pandas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

TEXT, BYTES, TEXTS = pa.large_string(), pa.large_binary(), pa.large_list(pa.large_string())
_NUMBERS = {pa.int32(): np.int32, pa.int64(): np.int64, pa.uint64(): np.uint64, pa.float64(): np.float64}


def _bits(flags: np.ndarray | None) -> pa.Buffer | None:
    return None if flags is None else pa.py_buffer(np.packbits(flags, bitorder="little"))


def _flags(bits: pa.Buffer | bytes, array: pa.Array) -> np.ndarray:
    flags = np.unpackbits(np.frombuffer(bits, np.uint8), count=array.offset + len(array), bitorder="little")
    return flags[array.offset :].view(bool)


def _bounds(items: Sequence[Any]) -> pa.Buffer:
    bounds = np.zeros(len(items) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, items), np.int64, len(items)), out=bounds[1:])
    return pa.py_buffer(bounds)


def of_numbers(values: np.ndarray, is_there: np.ndarray | None = None) -> pa.Array:
    data = _bits(values) if values.dtype == bool else pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [_bits(is_there), data])


def of_bytes(values: Sequence[bytes], is_there: np.ndarray | None = None, kind: pa.DataType = BYTES) -> pa.Array:
    """A value that is not there must be empty."""
    return pa.Array.from_buffers(kind, len(values), [_bits(is_there), _bounds(values), pa.py_buffer(b"".join(values))])


def of_texts(values: Sequence[str], is_there: np.ndarray | None = None) -> pa.Array:
    """Raises UnicodeEncodeError for a lone surrogate."""
    if not (joined := "".join(values)).isascii():
        return of_bytes([value.encode() for value in values], is_there, TEXT)
    return pa.Array.from_buffers(TEXT, len(values), [_bits(is_there), _bounds(values), pa.py_buffer(joined.encode())])


def of_lists(values: Sequence[Sequence[str]], is_there: np.ndarray | None = None) -> pa.Array:
    entries = of_texts([entry for value in values for entry in value])
    return pa.Array.from_buffers(TEXTS, len(values), [_bits(is_there), _bounds(values)], children=[entries])


def is_there(array: pa.Array) -> np.ndarray:
    return _flags(array.buffers()[0], array) if array.null_count else np.ones(len(array), bool)


def numbers(array: pa.Array) -> np.ndarray:
    """Of an array of numbers or of flags. Where it is null, the value may be anything."""
    data = array.buffers()[1] or b""
    if array.type == pa.bool_():
        return _flags(data, array)
    kind = np.dtype(_NUMBERS[array.type])
    return np.frombuffer(data, kind, len(array), kind.itemsize * array.offset)


def bounds(array: pa.Array) -> np.ndarray:
    """Where each value of TEXT, BYTES or TEXTS begins, and where the last one ends."""
    return np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)


def whole(column: pa.ChunkedArray) -> pa.Array:
    """In one piece, and with the types of this module, which Parquet gives back as their narrow forms."""
    if pa.types.is_list(column.type):
        column = column.cast(TEXTS)
    elif column.type in (pa.string(), pa.binary()):
        column = column.cast(TEXT if column.type == pa.string() else BYTES)
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
