"""Columns and samples as MosaicML's MDS format encodes them."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from wdsprep.dataset.codecs.arrays import dequantize, from_npy
from wdsprep.dataset.codecs.state_types import stored_dtype
from wdsprep.dataset.codecs.states import unpack
from wdsprep.dataset.columns import RECORD, Column
from wdsprep.dataset.files import damaged
from wdsprep.dataset.meaning import batch_dtype
from wdsprep.export.privacy import record_without_credentials

KEY = "key"
_SIDES_ARE_UINT32 = 2  # in the low bits of an array's first byte


@dataclass(frozen=True)
class Field:
    """One column of an MDS shard."""

    name: str
    encoding: str  # as MosaicML streaming calls it
    serializer: str  # as LitData calls it
    size: int | None = None  # None where samples differ


def _ranges(columns: Mapping[str, Column]) -> dict[str, str]:
    """For each column of uint8 codes, the column that says what they stand for."""
    return {column.range_of: name for name, column in columns.items() if column.range_of}


def _field(column: Column, may_be_empty: bool) -> Field:
    if column.dtype == "text":
        return Field(column.name, "str", "str")
    if column.dtype == "json":
        return Field(column.name, "json", "json")
    if column.dtype == "int":
        return Field(column.name, "int", "int", size=8)
    if column.dtype == "image" and may_be_empty:  # the readers could not decode an empty picture
        return Field(column.name, "bytes", "bytes")
    if column.dtype == "image":
        encoding = "png" if column.member.endswith("png") else "jpeg"
        return Field(column.name, encoding, "image")
    dtype = batch_dtype(column)
    if dtype == "bool":  # MDS has no such type
        dtype = "uint8"
    return Field(column.name, f"ndarray:{dtype}", f"ndarray:{dtype}")


def _encode_array(array: np.ndarray) -> bytes:
    """The number of axes, the length of each, and the values."""
    return struct.pack(f"<B{array.ndim}I", array.ndim << 2 | _SIDES_ARE_UINT32, *array.shape) + array.tobytes()


class SampleEncoder:
    """Gives each sample the columns and values that `wdsprep.Dataset` gives it."""

    def __init__(self, columns: Mapping[str, Column], may_lack: Callable[[Column], bool]) -> None:
        self._columns, self._ranges = columns, _ranges(columns)
        fields = [_field(x, may_lack(x)) for x in columns.values() if not x.range_of]
        self.fields = sorted([Field(KEY, "str", "str"), *fields], key=lambda field: field.name)

    def _array(self, name: str, members: dict[str, bytes]) -> np.ndarray:
        array = from_npy(members[name])
        if array.dtype != stored_dtype(self._columns[name]):  # its bytes would be read as the manifest's type
            raise damaged(f"the column {name}", f"holds {array.dtype}, which is not what the manifest says")
        return array

    def _value(self, name: str, members: dict[str, bytes]) -> bytes:
        if name == KEY:
            return members[KEY]
        column = self._columns[name]
        if column.dtype == "int":
            return struct.pack("<q", int(members[name] or -1))
        if column == RECORD:
            return record_without_credentials(members[name])
        if column.dtype == "json" and not members[name]:
            return b"null"
        if not column.is_array:  # text, JSON and images are the same bytes in both formats
            return members[name]
        if not members[name]:  # MDS has no missing values, so it is an array with none
            return _encode_array(np.empty((0,) * max(1, len(column.shape))))
        array = self._array(name, members)
        if name in self._ranges:
            array = dequantize(array, self._array(self._ranges[name], members))
        return _encode_array(unpack(column, array))

    def encode(self, key: str, stored: Sequence[bytes]) -> bytes:
        """From the members of all columns: the length of each value whose size varies, and then all the values."""
        members = dict(zip(self._columns, stored, strict=True)) | {KEY: key.encode()}
        values = [self._value(field.name, members) for field in self.fields]
        lengths = [len(value) for field, value in zip(self.fields, values, strict=True) if field.size is None]
        return b"".join([struct.pack(f"<{len(lengths)}I", *lengths), *values])
