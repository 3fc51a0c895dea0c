"""Tars as a source: how one is cut into units, and which way a unit is read."""

import contextlib
import functools
import tempfile
from array import array
from collections.abc import Iterator, Sequence

from wdsprep.errors import Corrupt, SourceError
from wdsprep.records import Sample, Skip, Unit
from wdsprep.sources.arranging import companions, seems_simple
from wdsprep.sources.arranging.table_choice import how_to_join
from wdsprep.sources.arranging.tables import base_name
from wdsprep.sources.base import Context, Listing, Source
from wdsprep.sources.conventions import ABOUT_CAPTIONS
from wdsprep.sources.kinds import NESTED
from wdsprep.sources.names import is_junk, tidy
from wdsprep.sources.tars.classes import add_classes, with_classes
from wdsprep.sources.tars.index import read_at, read_indexed
from wdsprep.sources.tars.nested import inner_tars
from wdsprep.sources.tars.stream import needs_all_names, read_stream, unless_scattered
from wdsprep.sources.unit_sizes import videos_per_unit
from wdsprep.storage import tar
from wdsprep.storage.files import File
from wdsprep.storage.streams.compression import Decompressed, is_compressed

SLICE_BYTES = 2**30
_FEW_FILES = 64  # more than these keep every worker busy without slicing
_TYPICAL_SAMPLE_BYTES = 100_000
_TYPICAL_VIDEO_BYTES = 2_000_000


def _slices(file: File, context: Context, listing: Listing) -> list[tuple[int, int] | None]:
    """Byte ranges that no sample reaches across."""
    starts, families = array("q"), array("q")
    names: list[str] = []  # only in a dataset of clips
    patterns = companions.all_patterns(context)
    with file.open() as handle:
        try:
            for entry in tar.entries(functools.partial(read_at, handle)):
                name = tidy(entry.name)
                if entry.link or needs_all_names(name, file.name, patterns, context):
                    return [None]
                if not is_junk(name):
                    starts.append(entry.start)
                    families.append(hash(companions.sample_family(name, patterns)))
                    names += [name] if context.video else []
        except SourceError:
            return [None]
    if names and not seems_simple(companions.pair(names, context), names, context):
        return [None]
    import numpy as np

    _, number = np.unique(families, return_inverse=True)
    positions, last = np.arange(len(number)), np.zeros(len(number), np.int64)
    np.maximum.at(last, number, positions)
    closed = np.maximum.accumulate(last[number]) == positions
    videos = np.cumsum([context.is_video(name) for name in names]) if names else np.zeros(len(number), np.int64)
    cuts, videos_before, size = [0], 0, videos_per_unit(int(videos[-1]) if names else 0, context, listing)
    for position in np.flatnonzero(closed[:-1]):
        if starts[position + 1] - cuts[-1] >= SLICE_BYTES or videos[position] - videos_before >= size:
            cuts.append(starts[position + 1])
            videos_before = videos[position]
    if len(cuts) == 1:
        return [None]
    return list(zip(cuts, [*cuts[1:], file.size or 0], strict=True))


def _spans(file: File, context: Context, listing: Listing) -> Sequence[tuple[int, int] | None]:
    """A local tar that is large, or may hold videos, is sliced if there are few others. Planned slices stay."""
    planned = listing.planned.get(file.name)
    if planned and planned[0].version == file.version:
        return [unit.span for unit in planned]
    is_large = file.is_local and ((file.size or 0) > 4 * SLICE_BYTES or context.takes_videos)
    if not planned and is_large and len(listing.named) < _FEW_FILES and not is_compressed(file.head()):
        return _slices(file, context, listing)
    return [None]


def unsliceable_bytes(unit: Unit) -> int:
    """The size of a large tar that can only be read from its start. 0 for any other."""
    file: File | None = unit.access
    if not (file and file.size and file.size > SLICE_BYTES):
        return 0
    with contextlib.suppress(SourceError, OSError):  # reading the unit will report this
        if not file.is_local or is_compressed(file.head()):
            return file.size
    return 0


def _read_spooled(plain: Decompressed, source: str, context: Context) -> Iterator[Sample | Skip]:
    with tempfile.TemporaryFile() as spool:
        damage = None
        try:
            while chunk := plain.read(2**20):
                spool.write(chunk)
        except SourceError as error:
            if isinstance(error, Corrupt) or not context.accepts(error):
                raise
            damage = error
        spool.flush()
        yield from read_indexed(spool, None, source, context)
        if damage:
            raise damage


def _may_hold_captions(table: str) -> bool:
    return bool(ABOUT_CAPTIONS.search(base_name(table))) or table.lower().endswith((".jsonl", ".csv", ".tsv"))


class Tars(Source[File]):
    access_type = File
    is_opened_to_list = False
    may_be_scattered = True

    def list_units(self, found: File, context: Context, listing: Listing) -> str | None:
        is_planned_whole = any(unit.kind == "tar" for unit in listing.planned.get(found.name, ()))
        if len(listing.named) < _FEW_FILES and not is_planned_whole and inner_tars(found):
            return NESTED
        for table in (x.name for x in listing.beside if _may_hold_captions(x.name)):
            listing.account.unread = f"{table} lies beside the tars. {how_to_join(table)}"
        add_classes(found, context, listing)
        for span in _spans(found, context, listing):
            start, stop = span or (0, found.size or SLICE_BYTES)
            estimate = 1 + (stop - start) // (_TYPICAL_VIDEO_BYTES if context.video else _TYPICAL_SAMPLE_BYTES)
            listing.units.append(Unit("tar", found.name, found.version, span, estimate, access=found))
        return None

    def file_of(self, access: File) -> File:
        return access

    def read(self, unit: Unit, access: File, context: Context) -> Iterator[Sample | Skip]:
        with access.open(ahead=True) as handle:
            is_worth_indexing = access.is_local and bool(unit.span or not context.wants_only_the_start)
            if is_worth_indexing and not is_compressed(read_at(handle, 0, tar.BLOCK)):
                yield from with_classes(read_indexed(handle, unit.span, unit.source, context), unit, context)
            else:
                samples = read_stream(Decompressed(handle, context.limits), access.size, unit.source, context)
                yield from unless_scattered(with_classes(samples, unit, context), context)

    def read_again(self, unit: Unit, access: File, context: Context) -> Iterator[Sample | Skip]:
        """A stream whose samples are scattered is unpacked into a temporary file, and indexed there."""
        with access.open(ahead=True) as handle:
            samples = _read_spooled(Decompressed(handle, context.limits), unit.source, context)
            yield from with_classes(samples, unit, context)
