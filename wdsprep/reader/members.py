"""Members' bytes as Python values, one column of many samples at a time."""

import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wdsprep.format.arrays import dequantize, from_npy, npy_data_start, parse_npy_header
from wdsprep.format.columns import Column


def _arrays(members: Sequence[bytes]) -> np.ndarray | list[np.ndarray]:
    """Stacked if their shapes agree."""
    start = npy_data_start(members[0])
    head = members[0][:start]
    if not all(member.startswith(head) for member in members):
        return [from_npy(member).copy() for member in members]
    dtype, shape = parse_npy_header(head)
    data = bytearray().join([memoryview(member)[start:] for member in members])
    return np.frombuffer(data, dtype).reshape(len(members), *shape)


def _images(members: Sequence[bytes]) -> np.ndarray:
    from PIL import Image

    return np.stack(
        [np.asarray(Image.open(io.BytesIO(x), formats=("PNG", "JPEG"))).transpose(2, 0, 1) for x in members]
    )


def decode_column(dtype: str, members: Sequence[bytes]) -> Any:
    if dtype == "text":
        return [member.decode() for member in members]
    if dtype == "json":
        return json.loads(b"[%b]" % b",".join(members))
    if dtype == "int":
        return np.array([int(member) for member in members], np.int64)
    return _images(members) if dtype == "image" else _arrays(members)


def with_ranges(names: Sequence[str], columns: Mapping[str, Column]) -> list[str]:
    """The columns to read so that `names` can be decoded."""
    ranges = [name for name, column in columns.items() if column.range_of in names]
    return list(dict.fromkeys([*names, *ranges]))


def decode_columns(members: Mapping[str, Sequence[bytes]], columns: Mapping[str, Column]) -> dict[str, Any]:
    """Latents stored as uint8 come back as float32, and their ranges are used up."""
    values = {name: decode_column(columns[name].dtype, column) for name, column in members.items()}
    for name in members:
        codes = columns[name].range_of
        if codes and codes in values:
            values[codes] = dequantize(values[codes], values.pop(name))
    return values


def decode_sample(members: Mapping[str, bytes], columns: Mapping[str, Column]) -> dict[str, Any]:
    values = decode_columns({name: [member] for name, member in members.items()}, columns)
    return {name: column[0] for name, column in values.items()}
