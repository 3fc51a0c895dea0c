"""A tar that is read once, from front to back. It raises ReadAgain if its samples are scattered."""

import io
from collections.abc import Iterator

from wdsprep.errors import Corrupt, ReadAgain, Rejected, SourceError
from wdsprep.records import Sample, Skip
from wdsprep.sources import companions, members
from wdsprep.sources.base import Context
from wdsprep.sources.names import is_junk, tidy
from wdsprep.sources.pairing import SampleFiles
from wdsprep.sources.tars.index import cut_off
from wdsprep.sources.tars.tables import may_describe_images
from wdsprep.storage import tar
from wdsprep.storage.streams.compression import Decompressed
from wdsprep.storage.streams.readers import ForwardReader
from wdsprep.text import Decoder

_MAX_FAMILY = 256
_INCOMPLETE_AT_THE_START = 16  # so many samples in a row suggest that their captions come after all images


class _Family:
    """The adjacent members of a stream that may belong together, held in memory."""

    def __init__(self, name: str) -> None:
        self.name, self.bytes = name, 0
        self.names: list[str] = []
        self.contents: list[bytes | Rejected] = []

    def add(self, name: str, entry: tar.Entry, stream: ForwardReader, context: Context) -> None:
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


def read_stream(plain: Decompressed, size: int | None, context: Context) -> Iterator[Sample | Skip]:
    stream, current, seen = ForwardReader(io.BufferedReader(plain, 2**16)), _Family(""), set[int]()
    previous: SampleFiles | None = None
    damage, decoder = None, Decoder(context.spec.encoding)
    try:
        for entry in tar.entries(stream.read_at):
            if is_junk(entry.name):
                continue
            name = tidy(entry.name)
            family = companions.sample_family(name, context)
            if entry.link or companions.lies_apart(name, context):
                raise ReadAgain
            if family != current.name:
                # A join may find an image by its name alone, so it must know of namesakes in other folders.
                mark = hash(family.rpartition("/")[2] if context.is_joined else family)
                if mark in seen or may_describe_images(name):
                    raise ReadAgain
                seen.add(mark)
                for previous in companions.pair(current.names, context):
                    progress = plain.consumed / size if size else 0
                    yield members.to_sample(previous, current.read, context, decoder, progress)
                current = _Family(family)
            current.add(name, entry, stream, context)
    except SourceError as error:
        damage = error
        if context.accepts(error) and not isinstance(error, Corrupt):
            plain.check_rest()
        if isinstance(error, tar.Zeroed) and current.names:
            current.contents[-1] = Rejected("damaged", f"the source ends inside {current.names[-1]}")
    for group in companions.pair(current.names, context):
        whole = not damage or (previous is not None and group.sidecars.keys() >= previous.sidecars.keys())
        if not whole:
            group = cut_off(group)
        yield members.to_sample(group, current.read, context, decoder, 1.0)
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
