"""Members' bytes as Python values, one column of many samples at a time, and images and labels as bytes."""

import functools
import io
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from wdsprep.dataset.codecs.arrays import dequantize, from_npy, npy_data_start, parse_npy_header, to_npy
from wdsprep.dataset.codecs.state_types import is_packed, unpacked_dtype, unpacked_shape
from wdsprep.dataset.codecs.states import unpack
from wdsprep.dataset.columns import Column
from wdsprep.errors import UsageError


class UnreadArray(NamedTuple):
    """A large array that is not in memory yet, so that it can be read or unpacked straight into its batch."""

    dtype: np.dtype
    shape: tuple[int, ...]
    read_into: Callable[[np.ndarray], object]

    def read(self) -> np.ndarray:
        self.read_into(array := np.empty(self.shape, self.dtype))
        return array


Fetched = bytes | memoryview | UnreadArray
Members = (
    Sequence[Fetched] | np.ndarray
)  # of one column. Arrays of one shape may be stacked already, as they are stored


def one_by_one(members: Members) -> list[Fetched]:
    if isinstance(members, np.ndarray):
        return list(map(to_npy, members))
    return list(members)


def as_unread(column: Column, member: Fetched) -> UnreadArray:
    """The values that an array's member stands for."""
    stored = member if isinstance(member, UnreadArray) else from_npy(member)
    if not is_packed(column):
        if isinstance(stored, UnreadArray):
            return stored
        return UnreadArray(stored.dtype, stored.shape, functools.partial(np.copyto, src=stored))

    def read_into(values: np.ndarray) -> None:
        unpack(column, stored.read() if isinstance(stored, UnreadArray) else stored, values)

    return UnreadArray(np.dtype(unpacked_dtype(column)), unpacked_shape(column, stored.shape), read_into)


def _read_and_stack(column: Column, members: Sequence[Fetched]) -> np.ndarray | list[np.ndarray]:
    rows = [as_unread(column, member) for member in members]
    if len({row[:2] for row in rows}) > 1:
        return [row.read() for row in rows]
    arrays = np.empty((len(rows), *rows[0].shape), rows[0].dtype)
    for at, row in enumerate(rows):
        row.read_into(arrays[at, ...])
    return arrays


def _arrays(members: Sequence[Any]) -> np.ndarray | list[np.ndarray]:
    """Stacked if their shapes agree."""
    start = npy_data_start(members[0])
    head = bytes(members[0][:start])
    if b"".join(map(itemgetter(slice(start)), members)) != head * len(members):
        return [from_npy(member).copy() for member in members]
    dtype, shape = parse_npy_header(head)
    views = members if type(members[0]) is memoryview else [memoryview(member) for member in members]
    data = bytearray().join(map(itemgetter(slice(start, None)), views))
    return np.frombuffer(data, dtype).reshape(len(members), *shape)


def _images(members: Sequence[bytes]) -> np.ndarray:
    from PIL import Image

    return np.stack(
        [np.asarray(Image.open(io.BytesIO(x), formats=("PNG", "JPEG"))).transpose(2, 0, 1) for x in members]
    )


def encode_image(pixels: np.ndarray, member: str) -> bytes:
    from PIL import Image

    buffer = io.BytesIO()
    if member.endswith("png"):
        Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    else:
        Image.fromarray(pixels).save(buffer, "JPEG", quality=95, subsampling=0)
    return buffer.getvalue()


def encode_label(label: int | None) -> bytes:
    return b"-1" if label is None else b"%d" % label


def decode_column(dtype: str, members: Sequence[Any]) -> Any:
    """The members are bytes, or views of bytes. Arrays come as they are stored, so states may still be packed."""
    if dtype == "text":
        return [member.decode() if type(member) is bytes else str(member, "utf-8") for member in members]
    if dtype == "json":
        return json.loads(b"[%b]" % b",".join(members))
    if dtype == "int":
        return np.array([int(bytes(member)) for member in members], np.int64)
    return _images(members) if dtype == "image" else _arrays(members)


def decode_values(column: Column, members: Members) -> Any:
    """The same with states unpacked. Large arrays may be `UnreadArray`s."""
    if isinstance(members, np.ndarray):
        return unpack(column, members)
    if UnreadArray in map(type, members):
        return _read_and_stack(column, members)
    stored = decode_column(column.dtype, members)
    if not is_packed(column):
        return stored
    return [unpack(column, row) for row in stored] if isinstance(stored, list) else unpack(column, stored)


def with_ranges(names: Sequence[str], columns: Mapping[str, Column]) -> list[str]:
    """The columns to read so that `names` can be decoded."""
    ranges = [name for name, column in columns.items() if column.range_of in names]
    return list(dict.fromkeys([*names, *ranges]))


def decode_columns(
    members: Mapping[str, Members], columns: Mapping[str, Column], unread: Collection[str] = ()
) -> dict[str, Any]:
    """Each array comes in its `batch_dtype`, and a latent's ranges are used up. An absent view is left out.

    The columns in `unread` come as lists of `UnreadArray`s.
    """
    values: dict[str, Any] = {}
    for name, own in members.items():
        column = columns[name]
        if not isinstance(own, np.ndarray):
            if column.optional and not any(own):
                continue
            if column.dtype != "text" and not all(own):  # an empty member stands for a missing value
                raise UsageError(
                    f"some samples have no value in the column {name}; leave it out of the columns to read"
                )
        values[name] = [as_unread(column, x) for x in one_by_one(own)] if name in unread else decode_values(column, own)
    for name in list(values):
        codes = columns[name].range_of
        if codes and codes in values:
            values[codes] = dequantize(values[codes], values.pop(name))
    return values


def decode_sample(members: Mapping[str, bytes], columns: Mapping[str, Column]) -> dict[str, Any]:
    """A missing value is None."""
    missing = [x for x, member in members.items() if not (member or columns[x].optional or columns[x].dtype == "text")]
    values = decode_columns({name: [member] for name, member in members.items() if name not in missing}, columns)
    nones = dict.fromkeys(name for name in missing if not columns[name].range_of)
    return {name: column[0] for name, column in values.items()} | nones
