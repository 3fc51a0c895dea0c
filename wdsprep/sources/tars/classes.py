"""With `source.class_folders: always`, an image's folder, or else its tar, is its class."""

import dataclasses
import functools
import io
from collections.abc import Iterable, Iterator

from wdsprep.errors import SourceError, Unreachable
from wdsprep.records import Sample, Skip, Unit
from wdsprep.sources.arranging import companions
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.classes import own_folder
from wdsprep.sources.names import is_junk, tidy
from wdsprep.sources.tars.index import read_at
from wdsprep.storage import tar
from wdsprep.storage.files import File
from wdsprep.storage.streams.compression import Decompressed, is_compressed
from wdsprep.storage.streams.readers import ForwardReader


def _names(file: File, context: Context) -> Iterator[str]:
    """Of a damaged tar, those before the damage, which reading it will report."""
    with file.open() as handle:
        read = functools.partial(read_at, handle)
        if not file.is_local or is_compressed(read(0, tar.BLOCK)):
            read = functools.partial(ForwardReader(io.BufferedReader(Decompressed(handle, context.limits))).read_at)
        try:
            yield from (tidy(entry.name) for entry in tar.entries(read) if not is_junk(entry.name))
        except SourceError as error:
            if isinstance(error, Unreachable):
                raise


def add_classes(file: File, context: Context, listing: Listing) -> None:
    """The classes are numbered before any sample is encoded, so this reads the tar's headers, or all of a stream."""
    if context.spec.classes != "always":
        return
    listing.labels, listing.origins["labels"] = True, "the names of the folders or tars"
    planned = listing.planned.get(file.name)
    if planned and planned[0].version == file.version:  # the plan has its classes
        return
    groups = companions.pair(list(_names(file, context)), context)
    listing.classes += {own_folder(group.key, file.name) for group in groups if not group.problem}


def with_classes(samples: Iterable[Sample | Skip], unit: Unit, context: Context) -> Iterator[Sample | Skip]:
    for sample in samples:
        if context.spec.classes == "always" and isinstance(sample, Sample):
            sample = dataclasses.replace(sample, label=own_folder(sample.key, unit.source))
        yield sample
