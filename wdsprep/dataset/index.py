"""A tar's index: for each sample its KEY, its sizes, and where each member lies and what its checksum is.

A member's checksum is the XXH3-64 of its header, its data and its padding, so the checksums cover every byte of a
sample. The index's own digest covers its rows and the tar's SHA-256, so it fits no other tar. It is not a digest of the
Parquet file, whose bytes differ between versions of pyarrow.

The same file has the samples' fields, for conditions. field_columns.py makes and checks those.
"""

import functools
import hashlib
import json
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from xxhash import xxh3_64_intdigest

from wdsprep.dataset.codecs.arrays import Member
from wdsprep.dataset.columns import RECORD, REPEATS, Column, name_in_tar, sized_columns
from wdsprep.dataset.files import Mismatch
from wdsprep.dataset.view_sizes import SIDES, sides_of, size_of
from wdsprep.records import MAIN, Shape, shape_in
from wdsprep.storage import tar

if TYPE_CHECKING:
    from wdsprep.dataset.index_file import IndexFile

MEMBER_FIELDS = ("offset", "size", "checksum")
FOOTER_BYTES = 2**13  # of the file, as a rule
_REPEATS_FIELD = json.dumps(REPEATS).encode()
_NUMBER = np.dtype("<u8")
_NAME_FIELD, _SIZE_FIELD = slice(0, 100), slice(124, 135)  # of a tar header


def name_in(header: bytes | memoryview) -> bytes:
    return bytes(header[_NAME_FIELD]).rstrip(b"\0")


def length_in(data: bytes, start: int = 0) -> int:
    """Of the member whose header begins at `start`, with that header and the padding."""
    size = int(data[start + _SIZE_FIELD.start : start + _SIZE_FIELD.stop], 8)
    if size < 0:
        raise ValueError("a member has a negative size")
    return tar.BLOCK + size + -size % tar.BLOCK


def repeats_in(record: bytes) -> int:
    return json.loads(record).get(REPEATS, 1) if _REPEATS_FIELD in record else 1


def _views(columns: Sequence[Column]) -> tuple[str, ...]:
    """Those whose sizes the index of a tar with these columns has. The main view's size is in a sample's record."""
    main = [MAIN] if any(column.member == RECORD.member for column in columns) else []
    return (*main, *(str(column.view) for column in sized_columns(columns)))


def _field_names(members: Sequence[str], views: Sequence[str], sides: Sequence[str]) -> list[str]:
    sizes = [side if view == MAIN else f"{view}.{side}" for view in views for side in sides]
    return [*sizes, *(f"{member}.{field}" for member in members for field in MEMBER_FIELDS)]


def _stored_sides(has_clips: bool) -> tuple[str, ...]:
    """The file of an index has frames only if its tar has a clip."""
    return SIDES if has_clips else SIDES[:2]


@dataclass(frozen=True, eq=False)
class TarIndex:
    tar_sha256: str
    members: tuple[str, ...]
    views: tuple[str, ...]
    keys: np.ndarray  # of bytes
    sizes: np.ndarray  # [sample, view, side]
    table: np.ndarray  # a row for each sample, with the MEMBER_FIELDS of one member after another
    repeats: np.ndarray | None = None  # of each sample, unless all have 1

    @property
    def offsets(self) -> np.ndarray:
        """`[sample, member]`: where the data begins, after the header."""
        return self.table[:, 0::3].astype(np.int64)

    @property
    def lengths(self) -> np.ndarray:
        return self.table[:, 1::3].astype(np.int64)

    @property
    def checksums(self) -> np.ndarray:
        return self.table[:, 2::3]

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.sizes.nbytes + self.table.nbytes

    @functools.cached_property
    def _sides(self) -> tuple[str, ...]:
        return _stored_sides(bool((self.sizes[..., 2] > 1).any()))

    @property
    def _stored_sizes(self) -> np.ndarray:
        """A row for each sample."""
        return self.sizes[..., : len(self._sides)].reshape(len(self.keys), len(self._sides) * len(self.views))

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(json.dumps([self.tar_sha256, self.members, self.views, len(self.keys)]).encode())
        for values in (self.keys, self._stored_sizes.astype("<u4"), self.table.astype(_NUMBER, copy=False)):
            digest.update(np.ascontiguousarray(values).view(np.uint8).data)
        if self.repeats is not None:
            digest.update(self.repeats.astype(_NUMBER).tobytes())
        return digest.hexdigest()[:32]

    def to_parquet(self, fields: Mapping[str, Any] | None = None) -> bytes:
        """`fields` are those of field_columns.py. An index that is only kept in a cache may do without."""
        import pyarrow as pa

        from wdsprep.dataset import arrow, field_columns, index_file

        numbers = (*self._stored_sizes.T, *self.table.T)
        named = dict(zip(_field_names(self.members, self.views, self._sides), numbers, strict=True))
        if self.repeats is not None:
            named[REPEATS] = self.repeats
        places = {"key": arrow.of_bytes(self.keys.tolist(), kind=pa.large_string())}
        places |= {name: arrow.of_numbers(values.astype(np.uint64)) for name, values in named.items()}
        metadata = {"tar_sha256": self.tar_sha256, "digest": self.digest}
        if fields is not None:
            metadata |= field_columns.seal(fields, self.tar_sha256)
        return index_file.write_index(fields or {}, places, metadata)

    @classmethod
    def from_file(cls, file: "IndexFile", tar_sha256: str, columns: Sequence[Column]) -> "TarIndex":
        """Raises Mismatch unless it is a sound index of the tar with that SHA-256 and these columns."""
        members, views = tuple(column.member for column in columns), _views(columns)
        sides = _stored_sides(any(name in file.names for name in _field_names((), views, SIDES[2:])))
        names = _field_names(members, views, sides)
        stored = file.columns(["key", *names, *[REPEATS] * (REPEATS in file.names)])
        try:
            rows, split = (
                np.stack([np.concatenate(list(_numbers(stored[x]))) for x in names], 1),
                len(sides) * len(views),
            )
            sizes = np.ones((len(rows), len(views), len(SIDES)), np.int32)
            sizes[..., : len(sides)] = rows[:, :split].reshape(len(rows), len(views), len(sides))
            keys = np.concatenate(list(_texts(stored["key"])))
            repeats = None
            if REPEATS in file.names:
                repeats = np.concatenate(list(_numbers(stored[REPEATS]))).astype(np.int64)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Mismatch from None
        index = cls(tar_sha256, members, views, keys, sizes, rows[:, split:].copy(), repeats)
        if file.metadata.get("digest") != index.digest:
            raise Mismatch
        return index

    @classmethod
    def from_parquet(cls, data: bytes, tar_sha256: str, columns: Sequence[Column]) -> "TarIndex | None":
        """The same for a whole file, with None in place of the error."""
        from wdsprep.dataset.index_file import IndexFile

        try:
            return cls.from_file(IndexFile(data), tar_sha256, columns)
        except Mismatch:
            return None


def end_bytes(samples: int, columns: Sequence[Column]) -> int:
    """A little more than an index's file usually has after the samples' fields."""
    return FOOTER_BYTES + 1000 * len(columns) + samples * (34 + 11 * len(columns))


def _numbers(column: Any) -> Iterator[np.ndarray]:
    for chunk in column.chunks:
        yield np.frombuffer(chunk.buffers()[1], np.uint64, len(chunk), 8 * chunk.offset)


def _texts(column: Any) -> Iterator[np.ndarray]:
    for chunk in column.chunks:
        _, bounds, text = chunk.buffers()
        starts = np.frombuffer(bounds, np.int32, len(chunk) + 1, 4 * chunk.offset)
        lengths = np.diff(starts)
        if (lengths == lengths[0]).all():  # as nearly always, and then nothing need be done for each KEY
            yield np.frombuffer(text, f"S{lengths[0]}", len(chunk), int(starts[0]))
        else:
            yield np.array([key.encode() for key in chunk.to_pylist()])


class IndexRows:
    """An index in the making. For each sample, call `add_sample` and extend `table` by its members' fields."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = list(columns)
        self._sized = [(self._columns.index(column), column) for column in sized_columns(columns)]
        self._records = [at for at, column in enumerate(columns) if column.member == RECORD.member]  # none in a group
        self.telling = [*(at for at, _ in self._sized), *self._records]  # the only members that `add_sample` looks at
        self.keys: list[bytes] = []
        self.sizes, self.table, self._repeats = array("i"), array("Q"), array("q")

    def add_sample(self, key: bytes, shape: Shape, members: Sequence[Member]) -> None:
        """`shape` is the main view's, and empty in a group."""
        self.keys.append(key)
        if shape:
            self.sizes.extend(sides_of(shape))
        for at, column in self._sized:
            self.sizes.extend(sides_of(size_of(column, members[at])))
        for at in self._records:
            self._repeats.append(repeats_in(cast(bytes, members[at])))

    def finish(self, tar_sha256: str) -> TarIndex:
        members, views, count = tuple(column.member for column in self._columns), _views(self._columns), len(self.keys)
        sizes = np.array(self.sizes, np.int32).reshape(count, len(views), len(SIDES))
        table = np.array(self.table, np.uint64).reshape(count, 3 * len(members))
        repeats = np.array(self._repeats) if set(self._repeats) - {1} else None
        return TarIndex(tar_sha256, members, views, np.array(self.keys, bytes), sizes, table, repeats)


def joined_sizes(columns: Iterable[Column], indexes: Sequence[TarIndex]) -> np.ndarray:
    """Of the main view, and then of each of the `sized_columns`. The first index is that of the shard itself."""
    homes = {member: index for index in indexes for member in index.members}
    sizes = [indexes[0].sizes[:, 0]]
    for column in sized_columns(columns):
        index = homes[column.member]
        sizes.append(index.sizes[:, index.views.index(str(column.view))])
    return np.stack(sizes, 1).astype(np.int64)


def index_from_tar(pread: Callable[[int, int], bytes], columns: Sequence[Column]) -> TarIndex:
    """Reads the tar once. The caller must compare the index's `tar_sha256` with the one that it expects."""
    rows, digest, position = IndexRows(columns), hashlib.sha256(), 0
    while (header := pread(tar.BLOCK, position)).strip(b"\0"):
        key, members = name_in(header).partition(b".")[0], dict[str, bytes]()
        for column in columns:
            packed = pread(length_in(pread(tar.BLOCK, position)), position)
            size = int(packed[_SIZE_FIELD], 8)
            if name_in(packed) != b"%b.%b" % (key, name_in_tar(column.member, size).encode()):
                raise ValueError(f"{name_in(packed).decode()} stands where {key.decode()}.{column.member} should")
            members[column.member] = packed[tar.BLOCK : tar.BLOCK + size]
            rows.table.extend((position + tar.BLOCK, size, xxh3_64_intdigest(packed)))
            digest.update(packed)
            position += len(packed)
        shape = shape_in(json.loads(members[RECORD.member])) if RECORD.member in members else ()
        rows.add_sample(key, shape, list(members.values()))
    digest.update(pread(len(tar.END) + 1, position))
    return rows.finish(digest.hexdigest())
