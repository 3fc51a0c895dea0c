"""Tars. One that can be seeked is indexed by its headers; any other is streamed."""

import functools
import tempfile
from array import array
from collections.abc import Iterator

from wdsprep.errors import Corrupt, SourceError
from wdsprep.format import tar
from wdsprep.records import Sample, Skip, Unit
from wdsprep.sources import members
from wdsprep.sources.spec import Context, Listing
from wdsprep.sources.tar_index import read_at, read_indexed
from wdsprep.sources.tar_stream import read_stream
from wdsprep.storage.compression import Decompressed, is_compressed
from wdsprep.storage.files import File

SLICE_BYTES = 2**30
_FEW_FILES = 64  # more than these keep every worker busy without slicing
_TYPICAL_SAMPLE_BYTES = 100_000


def _slices(file: File) -> list[tuple[int, int] | None]:
    """Byte ranges that no sample reaches across."""
    starts, families = array("q"), array("q")
    with file.open() as handle:
        try:
            for entry in tar.entries(functools.partial(read_at, handle)):
                if entry.link:
                    return [None]
                if not members.is_junk(entry.name):
                    starts.append(entry.start)
                    families.append(hash(members.family(members.tidy(entry.name))))
        except SourceError:
            return [None]
    import numpy as np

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


def _read_spooled(plain: Decompressed, context: Context) -> Iterator[Sample | Skip]:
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
        yield from read_indexed(spool, None, context)
        if damage:
            raise damage


def read(unit: Unit, context: Context) -> Iterator[Sample | Skip]:
    file = File(**unit.access or {})
    with file.open(ahead=True) as handle:
        if file.is_local and not is_compressed(read_at(handle, 0, tar.BLOCK)):
            yield from read_indexed(handle, unit.span, context)
        elif context.random_access:
            yield from _read_spooled(Decompressed(handle, context.limits), context)
        else:
            yield from read_stream(Decompressed(handle, context.limits), file.size, context)
