"""A tar of tars, as ImageNet is shipped. Each inner tar is a unit, and is read where it lies."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from wdsprep.errors import SourceError
from wdsprep.records import Sample, Skip, Unit
from wdsprep.sources.base import Context, Listing, Source
from wdsprep.sources.classes import is_a_shards_name, own_folder
from wdsprep.sources.kinds import NESTED
from wdsprep.sources.names import is_image, is_junk, tidy
from wdsprep.sources.tars.index import read_at, read_indexed
from wdsprep.storage import tar
from wdsprep.storage.files import File

_TYPICAL_SAMPLE_BYTES = 100_000
_MOST_OTHER_FILES = 16  # such as a README


def inner_tars(file: File) -> list[tar.Entry]:
    """Empty unless the file is a plain tar on disk that holds tars and no images."""
    if not file.is_local:
        return []
    inner, others = list[tar.Entry](), 0
    with file.open() as handle:
        try:
            for entry in tar.entries(functools.partial(read_at, handle)):
                if is_junk(entry.name):
                    continue
                if entry.name.lower().endswith(".tar") and not entry.link:
                    inner.append(entry)
                    continue
                others += 1
                if is_image(entry.name) or others > _MOST_OTHER_FILES:
                    return []
        except SourceError:
            if inner:
                raise
    return inner


@dataclass(frozen=True, slots=True)
class NestedAccess:
    file: File
    inner: str  # the inner tar's path, less its suffix
    is_a_class: bool


class NestedTars(Source[NestedAccess]):
    access_type = NestedAccess

    def list_units(self, found: File, context: Context, listing: Listing) -> None:
        entries, mode = inner_tars(found), context.spec.classes
        paths = [tidy(entry.name)[: -len(".tar")] for entry in entries]
        classes = [own_folder(f"{path}/", "") for path in paths]
        seem_classes = len(classes) > 1 and not all(map(is_a_shards_name, classes)) and not context.spec.label
        are_classes = mode == "always" or (bool(mode) and seem_classes)
        if are_classes:
            listing.classes, listing.labels, listing.origins["labels"] = classes, True, "the inner tars' names"
        for entry, path in zip(entries, paths, strict=True):
            span, access = (entry.offset, entry.offset + entry.size), NestedAccess(found, path, are_classes)
            estimate = 1 + entry.size // _TYPICAL_SAMPLE_BYTES
            listing.units.append(Unit(NESTED, found.name, found.version, span, estimate, access=access))

    def file_of(self, access: NestedAccess) -> File:
        return access.file

    def read(self, unit: Unit, access: NestedAccess, context: Context) -> Iterator[Sample | Skip]:
        with access.file.open() as handle:
            for sample in read_indexed(handle, unit.span, unit.source, context):
                if access.is_a_class and isinstance(sample, Sample):
                    sample = dataclasses.replace(sample, label=own_folder(f"{access.inner}/", ""))
                yield dataclasses.replace(sample, key=f"{access.inner}/{sample.key}")
