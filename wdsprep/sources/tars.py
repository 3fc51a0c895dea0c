"""Tars. One that can be seeked is indexed by its headers; any other is streamed."""

import dataclasses
import functools
import io
import os
import posixpath
import tempfile
from array import array
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from wdsprep.errors import ReadAgain, Rejected, SourceError
from wdsprep.format import tar
from wdsprep.records import Sample, Skip, Unit
from wdsprep.sources import members
from wdsprep.sources.spec import Context, Listing
from wdsprep.storage.compression import Decompressed, is_compressed
from wdsprep.storage.files import File

SLICE_BYTES = 2**30
_FEW_FILES = 64  # more than these keep every worker busy without slicing
_TYPICAL_SAMPLE_BYTES = 100_000
_MAX_FAMILY = 256


def _read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    return os.pread(file.fileno(), size, offset) if offset < 2**62 else b""


def _slices(file: File) -> list[tuple[int, int] | None]:
    """Byte ranges that no sample reaches across."""
    starts, families = array("q"), array("q")
    with file.open() as handle:
        try:
            for entry in tar.entries(functools.partial(_read_at, handle)):
                if entry.link:
                    return [None]
                if not members.is_junk(entry.name):
                    starts.append(entry.start)
                    families.append(hash(members.family(members.tidy(entry.name))))
        except SourceError:
            return [None]
    _, number = np.unique(families, return_inverse=True)
    positions, last = np.arange(len(number)), np.zeros(len(number), np.int64)
    np.maximum.at(last, number, positions)
    closed = np.maximum.accumulate(last[number]) == positions
    cuts = [0]
    for position in np.flatnonzero(closed[:-1]):
        if starts[position + 1] - cuts[-1] >= SLICE_BYTES:
            cuts.append(starts[position + 1])
    return list(zip(cuts, [*cuts[1:], file.size or 0], strict=True)) if len(cuts) > 1 else [None]


def add_units(file: File, context: Context, listing: Listing) -> None:
    size = file.size or 0
    planned = listing.planned.get(file.name, ())
    spans: list[tuple[int, int] | None] = [None]
    if planned and planned[0].identity == file.identity:
        spans = [unit.span for unit in planned]
    elif not planned and file.is_local and size > 4 * SLICE_BYTES and listing.files < _FEW_FILES:
        spans = [None] if is_compressed(file.head()) else _slices(file)
    for span in spans:
        estimate = 1 + (span[1] - span[0] if span else size or SLICE_BYTES) // _TYPICAL_SAMPLE_BYTES
        listing.units.append(Unit("tar", file.name, file.identity, span, estimate, access=file.as_json()))


def _cut_off(group: members.Group) -> members.Group:
    return dataclasses.replace(group, problem=("damaged", "the source ends before the sample does"))


class _Index:
    """The members of a tar on disk."""

    def __init__(self, file: BinaryIO, span: tuple[int, int] | None, context: Context) -> None:
        self._file, self._context = file, context
        self.names: list[str] = []
        self.offsets, self.sizes = array("q"), array("q")
        self.damage: SourceError | None = None
        links = {}
        try:
            for entry in tar.entries(functools.partial(_read_at, file), *span or ()):
                if not members.is_junk(entry.name):
                    if entry.link:
                        base = posixpath.dirname(entry.name) if entry.symbolic else ""
                        links[len(self.names)] = posixpath.normpath(posixpath.join(base, entry.link))
                    self.names.append(members.tidy(entry.name))
                    self.offsets.append(-1 if entry.link else entry.offset)
                    self.sizes.append(min(entry.size, 2**62))
        except SourceError as error:
            self.damage = error
        positions = {name: at for at, name in enumerate(self.names) if at not in links} if links else {}
        for at, target in links.items():
            if (real := positions.get(members.tidy(target))) is not None:
                self.offsets[at], self.sizes[at] = self.offsets[real], self.sizes[real]

    def read(self, position: int) -> bytes:
        name, offset, size = self.names[position], self.offsets[position], self.sizes[position]
        if offset < 0:
            raise Rejected("broken_link", f"{name} points outside the tar; pack it with tar --dereference")
        members.check_size(name, size, self._context)
        data = _read_at(self._file, offset, size)
        if len(data) < size:
            raise Rejected("damaged", f"the source ends inside {name}")
        return data

    def groups(self) -> list[members.Group]:
        groups = members.pair(self.names, self._context.spec.image)
        if not (self.damage and groups):
            return groups
        # A sample that lacks a member that the others have may have lost it with the rest of the tar.
        scattered = any(abs(at - g.first) > len(g.sidecars) for g in groups for at in g.sidecars.values())
        first = 0 if scattered else len(groups) - 1
        expected = max((g.sidecars.keys() for g in groups[: first or None][-1000 if first else 0 :]), key=len)
        return groups[:first] + [
            group if len(groups) > 1 and group.sidecars.keys() >= expected else _cut_off(group)
            for group in groups[first:]
        ]


def _read_indexed(file: BinaryIO, span: tuple[int, int] | None, context: Context) -> Iterator[Sample | Skip]:
    index = _Index(file, span, context)
    if index.damage and not context.accept_damaged:
        raise index.damage
    groups = index.groups()
    for number, group in enumerate(groups, 1):
        yield members.to_sample(group, index.read, context, number / len(groups))
    if index.damage:
        raise index.damage


class _Forward:
    """Reading at offsets, on a stream."""

    def __init__(self, stream: io.RawIOBase) -> None:
        self._stream, self._position = io.BufferedReader(stream, 2**16), 0

    def read_at(self, offset: int, size: int) -> bytes:
        while self._position < offset:
            skipped = len(self._stream.read(min(offset - self._position, 2**20)))
            if not skipped:
                return b""
            self._position += skipped
        data = self._stream.read(size)
        self._position += len(data)
        return data


class _Family:
    """The adjacent members of a stream that may belong together, held in memory."""

    def __init__(self, name: str) -> None:
        self.name, self.bytes = name, 0
        self.names: list[str] = []
        self.contents: list[bytes | Rejected] = []

    def add(self, name: str, entry: tar.Entry, stream: _Forward, context: Context) -> None:
        self.names.append(name)
        self.contents.append(Rejected("damaged", f"the source ends inside {name}"))
        try:
            members.check_size(name, entry.size, context)
        except Rejected as rejected:
            self.contents[-1] = rejected
            return
        self.bytes += entry.size
        if len(self.names) > _MAX_FAMILY or self.bytes > 2 * context.limits.member_bytes:
            raise ReadAgain
        if len(data := stream.read_at(entry.offset, entry.size)) == entry.size:
            self.contents[-1] = data

    def read(self, position: int) -> bytes:
        content = self.contents[position]
        if isinstance(content, Rejected):
            raise content
        return content


def _read_stream(plain: Decompressed, size: int | None, context: Context) -> Iterator[Sample | Skip]:
    stream, current, seen = _Forward(plain), _Family(""), set[int]()
    previous: members.Group | None = None
    damage = None
    try:
        for entry in tar.entries(stream.read_at):
            if members.is_junk(entry.name):
                continue
            name = members.tidy(entry.name)
            family = members.family(name)
            if entry.link or (family != current.name and hash(family) in seen):
                raise ReadAgain
            if family != current.name:
                seen.add(hash(family))
                for previous in members.pair(current.names, context.spec.image):
                    yield members.to_sample(previous, current.read, context, plain.consumed / size if size else 0)
                current = _Family(family)
            current.add(name, entry, stream, context)
    except SourceError as error:
        damage = error
    for group in members.pair(current.names, context.spec.image):
        whole = not damage or (previous is not None and group.sidecars.keys() >= previous.sidecars.keys())
        yield members.to_sample(group if whole else _cut_off(group), current.read, context, 1.0)
    if damage:
        raise damage


def _read_spooled(plain: Decompressed, context: Context) -> Iterator[Sample | Skip]:
    with tempfile.TemporaryFile() as spool:
        damage = None
        try:
            while chunk := plain.read(2**20):
                spool.write(chunk)
        except SourceError as error:
            if not context.accept_damaged:
                raise
            damage = error
        spool.flush()
        yield from _read_indexed(spool, None, context)
        if damage:
            raise damage


def read(unit: Unit, context: Context) -> Iterator[Sample | Skip]:
    file = File(**unit.access or {})
    with file.open(ahead=True) as handle:
        if file.is_local and not is_compressed(_read_at(handle, 0, tar.BLOCK)):
            yield from _read_indexed(handle, unit.span, context)
        elif context.random_access:
            yield from _read_spooled(Decompressed(handle, context.limits), context)
        else:
            yield from _read_stream(Decompressed(handle, context.limits), file.size, context)
