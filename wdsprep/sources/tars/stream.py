"""A tar that is read once, from front to back. It raises ReadAgain if its samples are scattered."""

import functools
import io
from collections.abc import Iterator, Sequence

from wdsprep.errors import Corrupt, ReadAgain, Rejected, SourceError
from wdsprep.records import Sample, SampleFile, Skip, refusing
from wdsprep.sources.arranging import companions, members, repeats, seems_simple
from wdsprep.sources.arranging.line_lists import is_a_list_of_videos
from wdsprep.sources.arranging.pairing import SampleFiles
from wdsprep.sources.arranging.tables import base_name
from wdsprep.sources.base import Context
from wdsprep.sources.conventions import CAPTION_TABLES, METADATA_TABLES, TARGET, role_of
from wdsprep.sources.names import is_junk, tidy
from wdsprep.sources.references import Pattern
from wdsprep.sources.streamed import CHUNK, StreamedFile
from wdsprep.sources.tars.index import cut_off
from wdsprep.storage import tar
from wdsprep.storage.streams.compression import Decompressed
from wdsprep.storage.streams.readers import ForwardReader
from wdsprep.text import Decoder

_MAX_FAMILY = 256
_INCOMPLETE_AT_THE_START = 16  # so many samples in a row suggest that their captions come after all images
_NAMES_TO_CHECK = 50_000
_CHECKS = frozenset((1, 2, 3, 4, 8, 16, 256))  # after so many families, and at the end


def needs_all_names(name: str, source: str, patterns: Sequence[Pattern], context: Context) -> bool:
    """Whether this member shows that the tar cannot be read in pieces."""
    is_a_table = name.endswith((".csv", ".tsv", ".jsonl")) or base_name(name) in (*METADATA_TABLES, *CAPTION_TABLES)
    is_a_table |= is_a_list_of_videos(name, context)
    may_repeat = context.spec.repeats is not False and repeats.may_repeat(name.rpartition("/")[0], source)
    return is_a_table or may_repeat or companions.lies_apart(name, patterns, context) or name == context.spec.table


def _read_again(path: str) -> None:
    raise ReadAgain


def _copied(name: str, entry: tar.Entry, stream: ForwardReader, context: Context) -> SampleFile:
    """Raises Rejected."""

    def chunks() -> Iterator[bytes]:
        for done in range(0, entry.size, CHUNK):
            yield stream.read_at(entry.offset + done, min(CHUNK, entry.size - done))

    video = StreamedFile(name, entry.size, context, chunks=chunks)
    video.xxh3()  # before the stream moves on
    return video


class _Family:
    """The adjacent members of a stream that may belong together, held in memory. Videos are copied to TMPDIR."""

    def __init__(self, name: str) -> None:
        self.name, self.bytes = name, 0
        self.names: list[str] = []
        self.contents: list[bytes | SampleFile | Rejected] = []

    def add(self, name: str, entry: tar.Entry, stream: ForwardReader, context: Context) -> None:
        self.names.append(name)
        self.contents.append(Rejected("damaged", f"the source ends inside {name}"))
        if len(self.names) > _MAX_FAMILY:
            raise ReadAgain
        try:
            if context.video and context.is_video(name):
                self.contents[-1] = _copied(name, entry, stream, context)
                return
            context.check_size(name, entry.size)
        except Rejected as rejected:
            self.contents[-1] = rejected
            return
        self.bytes += entry.size
        if self.bytes > 2 * context.limits.member_bytes:
            raise ReadAgain
        if len(data := stream.read_at(entry.offset, entry.size)) == entry.size:
            self.contents[-1] = data

    def file(self, position: int) -> SampleFile:
        content = self.contents[position]
        if isinstance(content, Rejected):
            return refusing(content.reason, content.detail)
        return SampleFile.of(content) if isinstance(content, bytes) else content


class _Watch:
    """Holds the pairing of adjacent members against that of all names so far. It raises ReadAgain if they differ."""

    def __init__(self, context: Context) -> None:
        self._context, self._families, self._paired = context, 0, 0
        self._names: list[str] = []

    def pair(self, names: list[str], is_last: bool = False) -> list[SampleFiles]:
        groups = companions.pair(names, self._context)
        if len(self._names) < _NAMES_TO_CHECK:
            self._names += names
            self._paired += sum(len(group.sidecars) for group in groups)
        self._families += bool(names)
        if self._names and (is_last or self._families in _CHECKS) and not self._seems_simple():
            raise ReadAgain
        return groups

    def _seems_simple(self) -> bool:
        """A folder of targets promises one of controls, which may come much later."""
        context, groups = self._context, companions.pair(self._names, self._context)
        if not context.view_files and role_of(self._names[0].rpartition("/")[0]) == TARGET:
            return False
        return sum(len(x.sidecars) for x in groups) == self._paired and seems_simple(groups, self._names, context)


def read_stream(plain: Decompressed, size: int | None, source: str, context: Context) -> Iterator[Sample | Skip]:
    stream, current, seen = ForwardReader(io.BufferedReader(plain, 2**16)), _Family(""), set[int]()
    previous: SampleFiles | None = None
    damage, decoder = None, Decoder(context.spec.encoding)
    patterns, watch = companions.all_patterns(context), _Watch(context)
    sample_of = functools.partial(members.to_sample, context=context, decoder=decoder, find=_read_again)
    try:
        for entry in tar.entries(stream.read_at):
            if is_junk(entry.name):
                continue
            name = tidy(entry.name)
            family = companions.sample_family(name, patterns)
            if entry.link or needs_all_names(name, source, patterns, context):
                raise ReadAgain
            if family != current.name:
                # A join may find an image by its name alone, so it must know of namesakes in other folders.
                mark = hash(family.rpartition("/")[2] if context.is_joined else family)
                if mark in seen:
                    raise ReadAgain
                seen.add(mark)
                for previous in watch.pair(current.names):
                    yield sample_of(previous, current.file, progress=plain.consumed / size if size else 0)
                current = _Family(family)
            current.add(name, entry, stream, context)
    except SourceError as error:
        damage = error
        if context.accepts(error) and not isinstance(error, Corrupt):
            plain.check_rest()
        if isinstance(error, tar.Zeroed) and current.names:
            current.contents[-1] = Rejected("damaged", f"the source ends inside {current.names[-1]}")
    for group in watch.pair(current.names, is_last=not damage):
        whole = not damage or (previous is not None and group.sidecars.keys() >= previous.sidecars.keys())
        if not whole:
            group = cut_off(group)
        yield sample_of(group, current.file, progress=1.0)
    if damage:
        raise damage


def unless_scattered(samples: Iterator[Sample | Skip], context: Context) -> Iterator[Sample | Skip]:
    """Holds the first samples back while they seem incomplete, so that none is encoded before ReadAgain is raised."""
    held: list[Sample | Skip] = []
    try:
        for sample in samples:
            held.append(sample)
            if isinstance(sample, Sample) and not context.seems_incomplete(sample):
                break
            if len(held) == _INCOMPLETE_AT_THE_START:
                if any(isinstance(each, Sample) for each in held):
                    raise ReadAgain
                break
    except (SourceError, OSError):
        yield from held
        raise
    yield from held
    yield from samples
