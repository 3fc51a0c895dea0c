"""Members' bytes as Python values, one column of many samples at a time, and images and labels as bytes."""

import io
import json
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from wdsprep.dataset.codecs.arrays import dequantize, from_npy, npy_data_start, parse_npy_header
from wdsprep.dataset.columns import Column
from wdsprep.errors import UsageError


class UnreadArray(NamedTuple):
    """A large member whose values are still on the disk, so that they can be read straight into their batch."""

    header: bytes
    read_into: Callable[[np.ndarray], None]


Fetched = bytes | memoryview | UnreadArray


def _header(member: Fetched) -> bytes:
    if isinstance(member, UnreadArray):
        return member.header
    return bytes(member[: npy_data_start(member)])


def _large_arrays(members: Sequence[Fetched]) -> np.ndarray | list[np.ndarray]:
    kinds = [parse_npy_header(_header(member)) for member in members]
    arrays: np.ndarray | list[np.ndarray]
    if len(set(kinds)) == 1:
        dtype, shape = kinds[0]
        arrays = np.empty((len(members), *shape), dtype)
    else:
        arrays = [np.empty(shape, dtype) for dtype, shape in kinds]
    for member, array in zip(members, arrays, strict=True):
        if isinstance(member, UnreadArray):
            member.read_into(array)
        else:
            array[...] = from_npy(member)
    return arrays


def _arrays(members: Sequence[Any]) -> np.ndarray | list[np.ndarray]:
    """Stacked if their shapes agree."""
    if UnreadArray in map(type, members):
        return _large_arrays(members)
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
    """The members are bytes, or views of bytes. Those of an array may also be `UnreadArray`s."""
    if dtype == "text":
        return [member.decode() if type(member) is bytes else str(member, "utf-8") for member in members]
    if dtype == "json":
        return json.loads(b"[%b]" % b",".join(members))
    if dtype == "int":
        return np.array([int(bytes(member)) for member in members], np.int64)
    return _images(members) if dtype == "image" else _arrays(members)


def with_ranges(names: Sequence[str], columns: Mapping[str, Column]) -> list[str]:
    """The columns to read so that `names` can be decoded."""
    ranges = [name for name, column in columns.items() if column.range_of in names]
    return list(dict.fromkeys([*names, *ranges]))


def decode_columns(members: Mapping[str, Sequence[Fetched]], columns: Mapping[str, Column]) -> dict[str, Any]:
    """Latents stored as uint8 come back as float32, and their ranges are used up. An absent view is left out."""
    members = {name: column for name, column in members.items() if not columns[name].optional or any(column)}
    for name, column in members.items():
        if columns[name].dtype != "text" and not all(column):  # an empty member stands for a missing value
            raise UsageError(f"some samples have no value in the column {name}; leave it out of the columns to read")
    values = {name: decode_column(columns[name].dtype, column) for name, column in members.items()}
    for name in members:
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
