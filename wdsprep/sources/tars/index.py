"""A tar on disk, indexed by its headers, so that its members may stand in any order."""

import dataclasses
import functools
import io
import os
import posixpath
from array import array
from collections.abc import Iterator
from typing import BinaryIO

from wdsprep.errors import Rejected, SourceError
from wdsprep.records import Sample, SampleFile, Skip
from wdsprep.sources import fields
from wdsprep.sources.arranging import arrange, members
from wdsprep.sources.arranging.files import Files, finder
from wdsprep.sources.arranging.pairing import SampleFiles
from wdsprep.sources.base import Context
from wdsprep.sources.names import is_junk, tidy
from wdsprep.sources.streamed import Recent, StreamedFile
from wdsprep.storage import tar
from wdsprep.storage.liveness import beat
from wdsprep.storage.streams.windows import Descriptor, open_window
from wdsprep.text import Decoder

_NOWHERE = 2**62
_WINDOW_BYTES = 2**13
_UNRESOLVED = -1  # the offset of a link whose target is not in the tar


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    if offset >= _NOWHERE:
        return b""
    beat()
    return os.pread(file.fileno(), size, offset)


class _Window:
    """Reads a little ahead, since the headers of a sample's small members lie close together."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._start, self._data = file, 0, b""

    def read_at(self, offset: int, size: int) -> bytes:
        if not self._start <= offset <= self._start + len(self._data) - size:
            self._start, self._data = offset, read_at(self._file, offset, max(size, _WINDOW_BYTES))
        return self._data[offset - self._start : offset - self._start + size]


def cut_off(group: SampleFiles) -> SampleFiles:
    return dataclasses.replace(group, problem=("damaged", "the source ends before the sample does"))


def _target(link: tar.Entry) -> str:
    """A symbolic link is relative to its own folder, and a hard link to the tar's root."""
    base = posixpath.dirname(link.name) if link.symbolic else ""
    return tidy(posixpath.normpath(posixpath.join(base, link.link)))


class _Index:
    """The members of a tar on disk."""

    def __init__(self, file: BinaryIO, span: tuple[int, int] | None, context: Context) -> None:
        self._file, self._context, self._videos = file, context, Recent()
        self._descriptor = Descriptor(file) if context.video else None  # for videos, which may outlive the reading
        self.names: list[str] = []
        self.offsets, self.sizes = array("q"), array("q")
        self.damage: SourceError | None = None
        links: dict[int, str] = {}
        try:
            for entry in tar.entries(_Window(file).read_at, *span or ()):
                if is_junk(entry.name):
                    continue
                if span and entry.offset + entry.size > span[1]:
                    raise SourceError(f"the tar is cut off inside {entry.name}")
                if entry.link:
                    links[len(self.names)] = _target(entry)
                self.names.append(tidy(entry.name))
                self.offsets.append(_UNRESOLVED if entry.link else entry.offset)
                self.sizes.append(min(entry.size, _NOWHERE))
        except SourceError as error:
            self.damage = error
            if isinstance(error, tar.Zeroed) and self.names:
                self.offsets[-1] = _NOWHERE
        if links:
            self._resolve(links)

    def _resolve(self, links: dict[int, str]) -> None:
        files = {name: at for at, name in enumerate(self.names) if at not in links}
        for at, target in links.items():
            if target in files:
                self.offsets[at], self.sizes[at] = self.offsets[files[target]], self.sizes[files[target]]

    def read(self, position: int) -> bytes:
        name, offset, size = self.names[position], self.offsets[position], self.sizes[position]
        if offset == _UNRESOLVED:
            raise Rejected("broken_link", f"{name} points outside the tar; pack it with tar --dereference")
        self._context.check_size(name, size)
        data = read_at(self._file, offset, size)
        if len(data) < size:
            raise Rejected("damaged", f"the source ends inside {name}")
        return data

    def file(self, position: int) -> SampleFile:
        name, offset, size = self.names[position], self.offsets[position], self.sizes[position]
        if self._descriptor and self._context.is_video(name) and offset != _UNRESOLVED:
            in_place = functools.partial(open_window, self._descriptor, offset, size if offset < _NOWHERE else 0)
            return self._videos.get(position, functools.partial(StreamedFile, name, size, self._context, in_place))
        return SampleFile(functools.partial(self.read, position))

    def open(self, name: str) -> BinaryIO:
        return io.BufferedReader(io.BytesIO(self.read(self._positions[name])), 2**14)

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {name: at for at, name in enumerate(self.names)}

    def unless_cut_off(self, groups: list[SampleFiles]) -> list[SampleFiles]:
        if not (self.damage and groups):
            return groups
        if len(groups) == 1:  # nothing says which members it should have
            return [cut_off(groups[0])]
        # A sample that lacks a member that the others have may have lost it with the rest of the tar.
        is_scattered = any(abs(at - g.first) > len(g.sidecars) for g in groups for at in g.sidecars.values())
        safe, doubtful, examples = groups[:-1], groups[-1:], groups[-1001:-1]
        if is_scattered:
            safe, doubtful, examples = [], groups, groups
        expected = max((group.sidecars.keys() for group in examples), key=len)
        for group in doubtful:
            has_all_sidecars = group.sidecars.keys() >= expected
            safe.append(group if has_all_sidecars else cut_off(group))
        return safe


def read_indexed(
    file: BinaryIO, span: tuple[int, int] | None, source: str, context: Context
) -> Iterator[Sample | Skip]:
    index = _Index(file, span, context)
    if index.damage and not context.damage:
        raise index.damage
    files = Files(source, index.names, index.open, is_a_shard=True, takes_videos=context.takes_videos)
    decoder = Decoder(context.spec.encoding)
    arranged, find = arrange(files, context), finder(lambda: files, index.file, context)
    groups = [*index.unless_cut_off(arranged.groups), *arranged.absent]
    for number, group in enumerate(groups, 1):
        label = fields.whole_number(group.row.label) if group.row else None  # only a listing could number names
        given = {"progress": number / len(groups), "label": label, "account": arranged.account, "find": find}
        origins = {} if label is None else {"labels": "the metadata table"}
        yield members.to_sample(group, index.file, context, decoder, origins=origins, **given)
    if index.damage:
        raise index.damage
