"""The samples of one shard. Every byte is checked before it is given out, and groups of columns are joined in."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wdsprep.dataset import checked, small_reads
from wdsprep.dataset.codecs.arrays import NPY_HEADER_BYTES, npy_header, parse_npy_header
from wdsprep.dataset.codecs.members import Fetched, Members, UnreadArray, one_by_one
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

_LARGE_ARRAY_BYTES = small_reads.MOST_BYTES  # from here on, a second copy costs more than a second system call


class RawBatch(NamedTuple):
    keys: list[str]
    columns: Sequence[Members]  # for each name that was asked for: one member of each sample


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

    def _parts_for(self, names: tuple[str, ...]) -> list[_Part]:
        return self._parts.get(names) or self._find_parts(names)

    def _joined(self, row: int, parts: Sequence[_Part], members: Sequence[Sequence[bytes]]) -> RawSample:
        """The sample, from what was read of each part."""
        found = {
            at: x for part, own in zip(parts, members, strict=True) for at, x in zip(part.positions, own, strict=True)
        }
        return self._keys[row].decode(), [found[at] for at in range(len(found))]

    def read(self, row: int, names: Sequence[str]) -> RawSample:
        parts = self._parts_for(tuple(names))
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
        parts, members = self._parts_for(tuple(names)), []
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
    files: Files, parts: Mapping[int, _Part], numbers: Sequence[int], fields: np.ndarray, places: tuple[int, ...]
) -> Sequence[Members]:
    """Columns that take one small read for each sample."""
    try:
        opened = {number: files.opened(part.tar.record) for number, part in parts.items()}
        descriptors = [opened[number].descriptor for number in numbers]
        return small_reads.read_many(descriptors, fields, places, parts[numbers[0]].tar.columns)
    except (Mismatch, OSError):
        pass  # the slower way tells which tar it is, and why
    return [_read_one_by_one([parts[number] for number in numbers], fields.tolist(), place) for place in places]


def _read_part(
    files: Files, parts: Mapping[int, _Part], numbers: Sequence[int], rows: Sequence[int]
) -> Sequence[Members]:
    """The columns that lie in one tar of each sample's shard. They have the same places in all of those tars."""
    tables, example = {number: part.packed for number, part in parts.items()}, parts[numbers[0]]
    packed = b"".join(map(np.ndarray.item, map(tables.__getitem__, numbers), rows))
    fields = np.ndarray((len(rows), example.table.shape[1]), np.uint64, packed)
    if all(part.is_small for part in parts.values()):
        return _read_together(files, parts, numbers, fields, example.places)
    listed, columns = fields.tolist(), list[Members]()
    for place in example.places:
        if max(row[place + 1] for row in listed) < _LARGE_ARRAY_BYTES:
            columns += _read_together(files, parts, numbers, fields, (place,))
        else:
            columns.append(_read_one_by_one([parts[number] for number in numbers], listed, place))
    return columns


def _read_alike(
    files: Files, shards: Mapping[int, ShardReader], numbers: Sequence[int], rows: Sequence[int], names: tuple[str, ...]
) -> list[Members]:
    """The same columns of a few samples."""
    columns: list[Members] = [()] * len(names)
    for same_group in zip(*[shard._parts_for(names) for shard in shards.values()], strict=True):
        found = _read_part(files, dict(zip(shards, same_group, strict=True)), numbers, rows)
        for position, members in zip(same_group[0].positions, found, strict=True):
            columns[position] = members
    return columns


def _in_lots(names: Sequence[tuple[str, ...]]) -> list[list[int]]:
    """The samples that can be read together: few enough, and all with the same members, such as the mirrored ones."""
    lots, most = [], small_reads.MOST_SAMPLES
    for wanted in set(names):
        samples = [at for at, own in enumerate(names) if own == wanted]
        lots += [samples[start : start + most] for start in range(0, len(samples), most)]
    return lots


def _merged(lots: Sequence[list[int]], pieces: Sequence[Members]) -> Members:
    """One column, from each lot's piece of it."""
    count, stacks = sum(map(len, lots)), [piece for piece in pieces if isinstance(piece, np.ndarray)]
    if len(stacks) == len(pieces) and len({(stack.dtype, stack.shape[1:]) for stack in stacks}) == 1:
        whole = np.empty((count, *stacks[0].shape[1:]), stacks[0].dtype)
        for lot, stack in zip(lots, stacks, strict=True):
            whole[lot] = stack
        return whole
    members: list[Fetched] = [b""] * count
    for lot, piece in zip(lots, pieces, strict=True):
        for at, member in zip(lot, one_by_one(piece), strict=True):
            members[at] = member
    return members


def read_batch(
    files: Files,
    shards: Mapping[int, ShardReader],
    numbers: Sequence[int],
    rows: Sequence[int],
    names: Sequence[tuple[str, ...]],
) -> RawBatch:
    """Like `shards[number].read(row, names)` for each, but faster. Large arrays are read later, into their batch."""
    all_keys = {number: shard._keys for number, shard in shards.items()}
    keys = list(map(bytes.decode, map(np.ndarray.item, map(all_keys.__getitem__, numbers), rows)))
    if names.count(names[0]) == len(names) <= small_reads.MOST_SAMPLES:
        return RawBatch(keys, _read_alike(files, shards, numbers, rows, names[0]))
    lots, found = _in_lots(names), []
    for lot in lots:
        own_numbers, own_rows = [numbers[at] for at in lot], [rows[at] for at in lot]
        own_shards = {number: shards[number] for number in set(own_numbers)}
        found.append(_read_alike(files, own_shards, own_numbers, own_rows, names[lot[0]]))
    return RawBatch(keys, [_merged(lots, pieces) for pieces in zip(*found, strict=True)])
