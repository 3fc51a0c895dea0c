"""Writes one shard and its index."""

import hashlib
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from wdsprep.dataset.codecs.arrays import ArrayView, Member
from wdsprep.dataset.columns import Column, name_in_tar
from wdsprep.dataset.counting import count_missing
from wdsprep.dataset.fields import columns_with_fields
from wdsprep.dataset.index import IndexRows, name_in
from wdsprep.dataset.manifest import Shard
from wdsprep.dataset.view_sizes import SIDES, count_buckets, count_showings, count_view_buckets
from wdsprep.records import Shape
from wdsprep.storage import tar


def stored_size(members: Sequence[Member]) -> int:
    return sum(tar.BLOCK + len(data) + -len(data) % tar.BLOCK for data in members)


class ShardWriter:
    """Appends samples to a tar, hashing it and noting each sample's row of the index."""

    def __init__(self, name: str, file: BinaryIO, columns: Sequence[Column]) -> None:
        self.name, self.size = name, 0
        self._file, self._columns = file, columns
        self._suffixes = [b"." + column.member.encode() for column in columns]
        self._suffixes_if_empty = [b"." + name_in_tar(column.member, 0).encode() for column in columns]
        self._hash = hashlib.sha256()
        self._rows = IndexRows(columns)
        # For the fields in the index: each such column's place among the members, and every sample's member.
        self._with_fields = [(x, list(columns).index(x), list[Any]()) for x in columns_with_fields(columns)]
        self._small: list[bytes] = []  # the headers, data and padding of members that are not yet written
        self._pending: list[tuple[int, int]] = []  # the offset and the size of each of those

    def _write(self, block: bytes | memoryview) -> None:
        """Hashing and writing let go of the GIL, so several shards can grow at once."""
        self._hash.update(block)
        self._file.write(block)

    def _write_small(self) -> None:
        block = memoryview(b"".join(self._small))
        base, fields = self.size - len(block), list[int]()
        for offset, size in self._pending:
            packed = block[offset - base - tar.BLOCK : offset - base + size + -size % tar.BLOCK]
            fields += offset, size, xxh3_64_intdigest(packed)
        self._rows.table.extend(fields)
        self._write(block)
        self._small, self._pending = [], []

    def _write_large(self, header: bytes, member: ArrayView, padding: bytes) -> None:
        """Each part gets both hashes at once, while it is in the processor's cache."""
        self._write_small()
        checksum = xxh3_64()
        for part in (header + member.header, member.data, padding):
            self._hash.update(part)
            checksum.update(part)
            self._file.write(part)
        self._rows.table.extend((self.size + tar.BLOCK, len(member), checksum.intdigest()))

    def add(self, key: str, shape: Shape, members: Sequence[Member]) -> None:
        """`shape` is the main view's, and empty in a group."""
        stem = key.encode()
        self._rows.add_sample(stem, shape, members)
        for _, at, kept in self._with_fields:
            kept.append(members[at])
        for suffix, if_empty, member in zip(self._suffixes, self._suffixes_if_empty, members, strict=True):
            length = len(member)
            header, padding = tar.header(stem + (suffix if length else if_empty), length), tar.padding(length)
            if isinstance(member, ArrayView):
                self._write_large(header, member, padding)
            else:
                self._small += (header, member, padding)
                self._pending.append((self.size + tar.BLOCK, length))
            self.size += tar.BLOCK + length + len(padding)

    def add_packed(self, data: memoryview, table: np.ndarray) -> None:
        """Appends samples in tar form. A row of `table` has a bucket's SIDES, and each member's offset and size."""
        self._write_small()
        shapes, places = table[:, : len(SIDES)].tolist(), table[:, len(SIDES) :].astype(np.int64)
        offsets, lengths = places[:, 0::2], places[:, 1::2]
        starts, stops = offsets - tar.BLOCK, offsets + lengths + -lengths % tar.BLOCK
        spans = zip(starts.ravel().tolist(), stops.ravel().tolist(), strict=True)
        checksums = np.array([xxh3_64_intdigest(data[start:stop]) for start, stop in spans], np.uint64)
        fields = (offsets + self.size).astype(np.uint64), lengths.astype(np.uint64), checksums.reshape(offsets.shape)
        self._rows.table.frombytes(np.stack(fields, -1).tobytes())
        cut = {}
        for at in {*self._rows.telling, *(at for _, at, _ in self._with_fields)}:
            spans = zip(offsets[:, at].tolist(), (offsets + lengths)[:, at].tolist(), strict=True)
            cut[at] = [data[start:stop].tobytes() for start, stop in spans]
        for _, at, kept in self._with_fields:
            kept += cut[at]
        members = [b""] * len(self._suffixes)
        for row, (start, shape) in enumerate(zip(starts[:, 0].tolist(), shapes, strict=True)):
            for at in self._rows.telling:
                members[at] = cut[at][row]
            self._rows.add_sample(name_in(data[start:]).partition(b".")[0], shape, members)
        self._write(data)
        self.size += len(data)

    def flush(self) -> None:
        """Small members are written together, since each write has its cost."""
        self._write_small()

    def finish(self) -> tuple[Shard, bytes]:
        """The shard's record, and the file of its index."""
        from wdsprep.dataset.field_columns import make_columns

        self.flush()
        self._write(tar.END)
        self.index = index = self._rows.finish(self._hash.hexdigest())
        shard = Shard(
            name=self.name,
            samples=len(index.keys),
            bytes=self.size + len(tar.END),
            sha256=index.tar_sha256,
            index_digest=index.digest,
            buckets=count_buckets(index.sizes),
            view_buckets=count_view_buckets(index.sizes),
            showings=count_showings(index.sizes, index.repeats),
            missing=count_missing(self._columns, [index]),
        )
        return shard, index.to_parquet(make_columns([(column, kept) for column, _, kept in self._with_fields]))
