"""A tar on disk, indexed by its headers, so that its members may stand in any order."""

import dataclasses
import functools
import os
import posixpath
from array import array
from collections.abc import Iterator
from typing import BinaryIO

from wdsprep.errors import Rejected, SourceError
from wdsprep.format import tar
from wdsprep.records import Sample, Skip
from wdsprep.sources import members
from wdsprep.sources.spec import Context

_NOWHERE = 2**62


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    return os.pread(file.fileno(), size, offset) if offset < _NOWHERE else b""


def cut_off(group: members.Group) -> members.Group:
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
            for entry in tar.entries(functools.partial(read_at, file), *span or ()):
                if not members.is_junk(entry.name):
                    if entry.link:
                        base = posixpath.dirname(entry.name) if entry.symbolic else ""
                        links[len(self.names)] = posixpath.normpath(posixpath.join(base, entry.link))
                    self.names.append(members.tidy(entry.name))
                    self.offsets.append(-1 if entry.link else entry.offset)
                    self.sizes.append(min(entry.size, _NOWHERE))
        except SourceError as error:
            self.damage = error
            if isinstance(error, tar.Zeroed) and self.names:
                self.offsets[-1] = _NOWHERE
        positions = {name: at for at, name in enumerate(self.names) if at not in links} if links else {}
        for at, target in links.items():
            if (real := positions.get(members.tidy(target))) is not None:
                self.offsets[at], self.sizes[at] = self.offsets[real], self.sizes[real]

    def read(self, position: int) -> bytes:
        name, offset, size = self.names[position], self.offsets[position], self.sizes[position]
        if offset < 0:
            raise Rejected("broken_link", f"{name} points outside the tar; pack it with tar --dereference")
        members.check_size(name, size, self._context)
        data = read_at(self._file, offset, size)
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
            group if len(groups) > 1 and group.sidecars.keys() >= expected else cut_off(group)
            for group in groups[first:]
        ]


def read_indexed(file: BinaryIO, span: tuple[int, int] | None, context: Context) -> Iterator[Sample | Skip]:
    index = _Index(file, span, context)
    if index.damage and not context.accept_damaged:
        raise index.damage
    groups = index.groups()
    for number, group in enumerate(groups, 1):
        yield members.to_sample(group, index.read, context, number / len(groups))
    if index.damage:
        raise index.damage
