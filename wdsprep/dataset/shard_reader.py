"""The samples of one shard. Every byte is checked before it is given out, and groups of columns are joined in."""

import contextlib
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wdsprep.dataset import checked
from wdsprep.dataset.codecs.arrays import NPY_HEADER_BYTES, npy_header, parse_npy_header
from wdsprep.dataset.codecs.members import Fetched, UnreadArray
from wdsprep.dataset.codecs.state_types import stored_dtype, stored_shape
from wdsprep.dataset.columns import Column, sized_columns
from wdsprep.dataset.files import Files, Mismatch, damaged
from wdsprep.dataset.index import TarIndex, joined_sizes
from wdsprep.dataset.manifest import Shard, columns_by_tar
from wdsprep.dataset.tar_reader import TarReader
from wdsprep.storage.tar import BLOCK

RawSample = tuple[str, list[bytes]]  # a KEY, and the bytes of some members

# All that it takes to read a sample again with no index. `start` and `blocks` count the blocks of a tar.
ADDRESS = np.dtype([("row", "<u4"), ("start", "<u4"), ("blocks", "<u4"), ("checksum", "<u8")])

_SAMPLES_AT_ONCE = 64  # their tars are all open, and their bytes fit the processor's cache
_LARGE_ARRAY_BYTES = 2**16  # from here on, a second copy costs more than a second system call


class RawBatch(NamedTuple):
    keys: list[str]
    columns: list[list[Fetched]]  # for each name that was asked for: one member of each sample


@dataclass(frozen=True, slots=True, eq=False)
class _Part:
    """The wanted members that lie in one tar."""

    tar: TarReader
    table: np.ndarray  # of its index
    packed: np.ndarray  # the same memory with each row as one item, which is much faster to pick
    places: tuple[int, ...]  # in a row of that table
    first: int  # the lowest of them
    last: int
    positions: tuple[int, ...]  # among the wanted names
    is_small: bool  # in every sample they lie so close together that one read serves them all


class ShardReader:
    """`record` is a manifest's entry or a receipt's. `names` are always names of columns."""

    def __init__(
        self,
        files: Files,
        record: Shard,
        columns: Mapping[str, Column],
        groups: Mapping[str, Collection[str]] | None = None,
        is_finished: bool = True,
        classes: Sequence[str] = (),
    ) -> None:
        self.record, self.columns, self.classes = record, columns, classes
        self.tars = [
            TarReader(files, record.tar(group), own, is_finished)
            for group, own in columns_by_tar(columns, groups or {}).items()
        ]
        self._homes = {column.name: (tar, at) for tar in self.tars for at, column in enumerate(tar.columns)}
        self._parts: dict[tuple[str, ...], list[_Part]] = {}

    @property
    def index_bytes(self) -> int:
        return sum(tar.loaded_index.nbytes for tar in self.tars if tar.loaded_index)

    def tars_for(self, names: Collection[str]) -> list[TarReader]:
        """Those whose indexes it takes to read these columns. The KEYs come from the shard's own."""
        return list(dict.fromkeys([self.tars[0], *(self._homes[name][0] for name in names)]))

    def _index_of(self, tar: TarReader) -> TarIndex:
        if tar is not self.tars[0] and not np.array_equal(tar.index.keys, self._keys):
            raise damaged(tar.name, f"does not have the KEYs of {self.record.name}")
        return tar.index

    @functools.cached_property
    def _keys(self) -> np.ndarray:
        return self.tars[0].index.keys

    @property
    def keys(self) -> list[str]:
        return [key.decode() for key in self._keys.tolist()]

    @property
    def sizes(self) -> np.ndarray:
        """`[sample, view, side]`: the width, height and frames of the main view, and of each of the `sized_columns`."""
        sized = sized_columns(self.columns.values())
        return joined_sizes(sized, [self._index_of(tar) for tar in self.tars_for([x.name for x in sized])])

    @property
    def repeats(self) -> np.ndarray | None:
        """How often an epoch shows each sample. None if it shows them all once."""
        return self.tars[0].index.repeats

    def member_sizes(self, name: str) -> np.ndarray:
        tar, at = self._homes[name]
        return self._index_of(tar).table[:, 3 * at + 1].astype(np.int64)

    def _find_parts(self, names: tuple[str, ...]) -> list[_Part]:
        parts = []
        for tar in dict.fromkeys(self._homes[name][0] for name in names):
            own = {position: name for position, name in enumerate(names) if self._homes[name][0] is tar}
            places = tuple(3 * self._homes[name][1] for name in own.values())
            table, first, last = self._index_of(tar).table, min(places), max(places)
            is_small = (table[:, last] + table[:, last + 1] - table[:, first]).max() <= checked.ONE_READ_BYTES
            packed = table.view(f"V{table.itemsize * table.shape[1]}").ravel()
            parts.append(_Part(tar, table, packed, places, first, last, tuple(own), bool(is_small)))
        self._parts[names] = parts
        return parts

    def _parts_for(self, names: Sequence[str]) -> list[_Part]:
        return self._parts.get(tuple(names)) or self._find_parts(tuple(names))

    def _joined(self, row: int, parts: Sequence[_Part], members: Sequence[Sequence[bytes]]) -> RawSample:
        """The sample, from what was read of each part."""
        found = {
            at: x for part, own in zip(parts, members, strict=True) for at, x in zip(part.positions, own, strict=True)
        }
        return self._keys[row].decode(), [found[at] for at in range(len(found))]

    def read(self, row: int, names: Sequence[str]) -> RawSample:
        parts = self._parts_for(names)
        members = [x.tar.read(checked.read_members, x.table[row].tolist(), x.places, x.first, x.last) for x in parts]
        if len(parts) == 1:
            return self._keys[row].decode(), members[0]
        return self._joined(row, parts, members)

    def scan(self, names: Sequence[str] | None = None) -> Iterator[RawSample]:
        """Each sample in turn, by default with all its columns."""
        wanted = tuple(self.columns if names is None else names)
        return (self.read(row, wanted) for row in range(self.record.samples))

    def read_by_range(self, row: int, names: Sequence[str]) -> RawSample | None:
        """Like `read`, but straight from the server, and None if that fails. With loaded indexes, any thread may."""
        parts, members = self._parts_for(names), []
        for part in parts:
            own = part.tar.read_by_range(part.table[row].tolist(), part.places)
            if own is None:
                return None
            members.append(own)
        return self._joined(row, parts, members)

    def addresses(self) -> np.ndarray:
        """An ADDRESS for each sample."""
        indexes = [self._index_of(tar) for tar in self.tars]
        addresses = np.zeros(self.record.samples, ADDRESS)
        addresses["row"], addresses["start"] = np.arange(len(addresses)), indexes[0].offsets[:, 0] // BLOCK - 1
        addresses["blocks"] = sum((1 + -(-index.lengths // BLOCK)).sum(1) for index in indexes)
        addresses["checksum"] = np.bitwise_xor.reduce(np.hstack([index.checksums for index in indexes]), 1)
        return addresses

    def _packed_from_groups(self, row: int) -> bytes:
        pieces = []
        for name in self.columns:
            (part,) = self._parts_for((name,))
            fields = part.table[row].tolist()
            start, stop = checked.span_of(fields, part.first, part.last)
            pieces += part.tar.read(checked.read_packed, [(start, stop - start, fields[part.first + 2])])
        return b"".join(pieces)

    def read_packed(self, addresses: np.ndarray) -> list[bytes]:
        """Each sample as one piece of a tar, with all columns in their order. Only groups need their indexes."""
        if len(self.tars) > 1:
            return [self._packed_from_groups(row) for row in addresses["row"].tolist()]
        fields = zip(*(addresses[name].tolist() for name in ("start", "blocks", "checksum")), strict=True)
        spans = [(start * BLOCK, blocks * BLOCK, checksum) for start, blocks, checksum in fields]
        return self.tars[0].read(checked.read_packed, spans)


def _likely_header(column: Column, size: int) -> bytes | None:
    """The .npy header that wdsprep gives a member of this size. None if the column leaves more than one side open."""
    dtype, shape = np.dtype(stored_dtype(column)), stored_shape(column)
    step = dtype.itemsize * math.prod(side for side in shape if side is not None)
    if shape.count(None) > 1 or not step:
        return None
    length = (size - NPY_HEADER_BYTES) // step
    header = npy_header(dtype, tuple(length if side is None else side for side in shape))
    return header if len(header) + step * (length if None in shape else 1) == size else None


def _read_one_by_one(parts: Sequence[_Part], rows: Sequence[list[int]], place: int) -> list[Fetched]:
    """One column. A large array is not read yet, and its header is proved only when it is."""
    column, members = parts[0].tar.columns[place // 3], list[Fetched]()
    sizes = {row[place + 1] for row in rows if row[place + 1] >= _LARGE_ARRAY_BYTES and column.is_array}
    headers = {size: _likely_header(column, size) for size in sizes}
    for part, row in zip(parts, rows, strict=True):
        if row[place + 1] in headers:
            header = headers[row[place + 1]] or part.tar.read(checked.peek_at_array, row, place)
            read_into = functools.partial(part.tar.read, checked.read_array, row, place, header)
            members.append(UnreadArray(*parse_npy_header(header), read_into))
        else:
            members += part.tar.read(checked.read_members, row, (place,), place, place)
    return members


def _read_together(
    files: Files, parts: Sequence[_Part], fields: np.ndarray, places: Sequence[int]
) -> Sequence[Sequence[Fetched]]:
    """Columns that take one small read for each sample."""
    with contextlib.suppress(Mismatch, OSError):  # the slower way tells which tar it is, and why
        opened = {part: files.opened(part.tar.record) for part in set(parts)}
        return checked.read_many([opened[part].descriptor for part in parts], fields, places)
    return [_read_one_by_one(parts, fields.tolist(), place) for place in places]


def _read_part(files: Files, parts: Sequence[_Part], rows: Sequence[int]) -> Sequence[Sequence[Fetched]]:
    """The columns that lie in one tar of each sample's shard. They have the same places in all of those tars."""
    packed = b"".join([part.packed.item(row) for part, row in zip(parts, rows, strict=True)])
    fields, places = np.frombuffer(packed, np.uint64).reshape(len(rows), -1), parts[0].places
    if all(part.is_small for part in set(parts)):
        return _read_together(files, parts, fields, places)
    listed, columns = fields.tolist(), list[Sequence[Fetched]]()
    for place in places:
        if max(row[place + 1] for row in listed) < _LARGE_ARRAY_BYTES:
            columns += _read_together(files, parts, fields, [place])
        else:
            columns.append(_read_one_by_one(parts, listed, place))
    return columns


def _read_alike(
    files: Files, shards: Sequence[ShardReader], rows: Sequence[int], names: tuple[str, ...]
) -> list[list[Fetched]]:
    """The same columns of all samples."""
    columns: list[list[Fetched]] = [[] for _ in names]
    parts_of = {shard: shard._parts_for(names) for shard in set(shards)}
    for tar, example in enumerate(parts_of[shards[0]]):
        parts = [parts_of[shard][tar] for shard in shards]
        for start in range(0, len(rows), _SAMPLES_AT_ONCE):
            some = slice(start, start + _SAMPLES_AT_ONCE)
            for position, members in zip(example.positions, _read_part(files, parts[some], rows[some]), strict=True):
                columns[position] += members
    return columns


def read_batch(
    files: Files, shards: Sequence[ShardReader], rows: Sequence[int], names: Sequence[tuple[str, ...]]
) -> RawBatch:
    """Like `shard.read(row, names)` for each, but faster. Large arrays are read later, straight into their batch."""
    keys = [shard._keys.item(row).decode() for shard, row in zip(shards, rows, strict=True)]
    if names.count(names[0]) == len(names):
        return RawBatch(keys, _read_alike(files, shards, rows, names[0]))
    columns: list[list[Fetched]] = [[b""] * len(keys) for _ in names[0]]
    for wanted in set(names):  # such as the plain members, and those of the mirror images
        samples = [at for at, own in enumerate(names) if own == wanted]
        found = _read_alike(files, [shards[at] for at in samples], [rows[at] for at in samples], wanted)
        for column, members in zip(columns, found, strict=True):
            for at, member in zip(samples, members, strict=True):
                column[at] = member
    return RawBatch(keys, columns)
