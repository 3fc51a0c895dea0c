"""The columns of an index that repeat what a tar's small members say. docs/format.md lists them.

Each is named after its member, and a value inside JSON adds its keys, as in `json/meta/aesthetic`. Its type is the
narrowest that holds all of this tar's values exactly. Values that fit no type are kept as JSON, in bytes.
"""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from types import NoneType
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64

from wdsprep.dataset import arrow
from wdsprep.dataset.columns import MEASURES, RECORD, Column
from wdsprep.dataset.fields import as_numbers, metadata_in, parse_quickly
from wdsprep.dataset.files import Mismatch
from wdsprep.dataset.index_file import IndexFile
from wdsprep.media.images.likeness import MOTION
from wdsprep.records import CLIP

Columns = dict[str, pa.Array]

METADATA = f"{RECORD.member}/meta"
OBJECT = pa.int32()  # of a column of objects. It numbers each sample's list of keys, and their values have own columns.
KEY_LISTS = "#keys"  # after the name of such a column: the column whose first rows have those lists
EXACT_IN_A_FLOAT = 2**53

_OF_A_RECORD = (
    *("source", "source_key", "url", "sha256", "picture", "first_key"),
    *("width", "height", "replaced_caption", "source_captions", CLIP),
)
_OF_MEASURES = ("sha256", "phash", "sharpness", "contrast", MOTION)
_MOST_COLUMNS = 300  # for metadata, whose keys may be anything, such as tags
_MOST_INNER_KEYS = 32
_RECORDS_AT_ONCE = 256  # only a little of each is kept


def inside(name: str, key: str) -> str:
    """The name of the column that holds this key's values."""
    return f"{name}/{quote(key, ' ', errors='surrogatepass')}"


def _filled(values: Sequence[Any], is_there: np.ndarray | None, filler: Any) -> Sequence[Any]:
    return values if is_there is None else [filler if value is None else value for value in values]


def _typed(values: Sequence[Any], kinds: set[type], is_there: np.ndarray | None) -> pa.Array | None:
    if kinds == {str}:
        return arrow.of_texts(_filled(values, is_there, ""), is_there)
    if kinds in ({bool}, {int}, {float}):
        return arrow.of_numbers(np.array(_filled(values, is_there, 0), *kinds), is_there)
    if kinds == {int, float} and all(abs(x) <= EXACT_IN_A_FLOAT for x in values if type(x) is int):
        return arrow.of_numbers(np.array(_filled(values, is_there, 0), float), is_there)
    if kinds == {list} and set(map(type, itertools.chain.from_iterable(filter(None, values)))) <= {str}:
        return arrow.of_lists(_filled(values, is_there, ()), is_there)
    return None


def as_array(values: Sequence[Any]) -> pa.Array:
    """Of values as JSON has them, where None is null."""
    kinds = set(map(type, values))
    is_there = np.array([value is not None for value in values], bool) if NoneType in kinds else None
    try:
        if (typed := _typed(values, kinds - {NoneType}, is_there)) is not None:
            return typed
    except (OverflowError, UnicodeEncodeError):
        pass
    return arrow.of_bytes([b"" if value is None else json.dumps(value).encode() for value in values], is_there)


def as_values(array: pa.Array) -> list[Any]:
    """The reverse of `as_array`."""
    if array.type == arrow.BYTES:
        return json.loads(b"[%b]" % b",".join(text or b"null" for text in array.to_pylist()))
    return array.to_pylist()


def _add_objects(columns: Columns, name: str, values: Sequence[dict[str, Any] | None], most_keys: int) -> bool:
    """False if they have too many keys."""
    objects, numbers = [value or {} for value in values], dict[tuple[str, ...], int]()
    codes = [numbers.setdefault(keys, len(numbers)) for keys in map(tuple, objects)]
    keys = dict.fromkeys(itertools.chain.from_iterable(numbers))
    if len(keys) > min(most_keys, _MOST_COLUMNS - len(columns)):
        return False
    columns[name] = arrow.of_numbers(np.array(codes, np.int32), np.array([x is not None for x in values], bool))
    columns[name + KEY_LISTS] = as_array([*map(json.dumps, numbers), *[None] * (len(values) - len(numbers))])
    for key in keys:
        _add(columns, inside(name, key), [own.get(key) for own in objects])
    return True


def _add(columns: Columns, name: str, values: Sequence[Any], most_keys: int = _MOST_INNER_KEYS) -> None:
    """A field that is null in all samples gets no column."""
    first = next((value for value in values if value is not None), None)
    are_objects = type(first) is dict and set(map(type, values)) <= {dict, NoneType}
    if first is not None and not (are_objects and _add_objects(columns, name, values, most_keys)):
        columns[name] = as_array(values)


def _parsed(members: Sequence[bytes]) -> Iterator[list[dict[str, Any]]]:
    for start in range(0, len(members), _RECORDS_AT_ONCE):
        some = [member or b"{}" for member in members[start : start + _RECORDS_AT_ONCE]]
        yield parse_quickly(b"[%b]" % b",".join(some))


def _scale(record: Mapping[str, Any]) -> float | None:
    """How many of the stored picture's pixels stand for one of the original's, along the side that grew more."""
    left, top, right, bottom = record.get("crop") or (0, 0, 0, 0)
    if right <= left or bottom <= top:
        return None
    return max(record["size"][0] / (right - left), record["size"][1] / (bottom - top))


def _add_json(columns: Columns, member: str, members: Sequence[bytes]) -> None:
    is_record, metadata, scales = member == RECORD.member, list[Any](), list[Any]()
    values: dict[str, list[Any]] = {key: [] for key in (_OF_A_RECORD if is_record else _OF_MEASURES)}
    for objects in _parsed(members):
        for key, found in values.items():
            found += [own.get(key) for own in objects]
        if is_record:
            metadata += [metadata_in(own.get("meta", "{}")) or None for own in objects]
            scales += map(_scale, objects)
    for key, found in (values | {"scale": scales}).items():
        _add(columns, inside(member, key), found)
    _add(columns, METADATA, metadata, _MOST_COLUMNS)


def make_columns(members: Sequence[tuple[Column, Sequence[bytes]]]) -> Columns:
    """From each sample's member in each of a tar's `columns_with_fields`."""
    columns: Columns = {}
    for column, own in members:
        if column.dtype == "text":
            columns[column.member] = arrow.of_bytes(own, kind=arrow.TEXT)
        elif column.member in (RECORD.member, MEASURES.member):
            _add_json(columns, column.member, own)
        else:
            _add(columns, column.member, as_numbers(own) if column.is_array else [int(x) if x else None for x in own])
    return columns


def _parts(array: pa.Array) -> Iterator[Any]:
    """All that the values are made of, however Arrow has laid them out."""
    is_there = arrow.is_there(array)
    yield from (b"%d" % array.type.id, is_there)
    if array.type not in (arrow.TEXT, arrow.BYTES, arrow.TEXTS):
        yield arrow.numbers(array)[is_there]
        return
    bounds = arrow.bounds(array)
    yield np.diff(bounds)
    if array.type == arrow.TEXTS:
        yield from _parts(array.values[int(bounds[0]) : int(bounds[-1])])
    elif bounds[-1] > bounds[0]:
        yield memoryview(array.buffers()[2])[bounds[0] : bounds[-1]]


def _checksum(array: pa.Array) -> str:
    checksum = xxh3_64()
    for part in _parts(array):
        checksum.update(part)
    return checksum.hexdigest()


def _digest(checksums: str, tar_sha256: str) -> str:
    return hashlib.sha256(f"{tar_sha256} {checksums}".encode()).hexdigest()[:32]


def seal(columns: Mapping[str, pa.Array], tar_sha256: str) -> dict[str, str]:
    """For the file's metadata. Each column has a checksum of its own, since a condition reads only few of them."""
    checksums = json.dumps({name: _checksum(values) for name, values in columns.items()}, separators=(",", ":"))
    return {"fields": checksums, "fields_digest": _digest(checksums, tar_sha256)}


class IndexedColumns(Mapping[str, pa.Array]):
    """Each column is read and checked when it is asked for. Raises Mismatch unless it is that of this tar."""

    def __init__(self, file: IndexFile, tar_sha256: str) -> None:
        checksums = file.metadata.get("fields", "")
        if file.metadata.get("fields_digest") != _digest(checksums, tar_sha256):
            raise Mismatch
        self._file, self._checksums = file, json.loads(checksums)

    def __iter__(self) -> Iterator[str]:
        return iter(self._checksums)

    def __len__(self) -> int:
        return len(self._checksums)

    def __getitem__(self, name: str) -> pa.Array:
        expected, table = self._checksums[name], self._file.columns([name])
        try:
            values = arrow.whole(table[name])
            if _checksum(values) == expected:
                return values
        except (pa.ArrowException, ValueError, LookupError, TypeError):
            pass
        raise Mismatch
