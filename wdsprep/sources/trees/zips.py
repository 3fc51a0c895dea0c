"""Zips of images. Each unit carries its members' places, so no worker reads the whole directory."""

import contextlib
import dataclasses
import functools
import io
import struct
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from wdsprep.errors import Rejected, UsageError, describe
from wdsprep.records import Sample, SampleFile, Skip, Unit
from wdsprep.sources.arranging import companions
from wdsprep.sources.arranging.files import Files, finder
from wdsprep.sources.base import Context, Listing, Source
from wdsprep.sources.finding import patterns
from wdsprep.sources.finding.cards import as_its_card_says
from wdsprep.sources.finding.detect import has_pictures, refuse_only_videos
from wdsprep.sources.names import is_junk, tidy
from wdsprep.sources.packing import unpack
from wdsprep.sources.references import fields_in
from wdsprep.sources.streamed import CHUNK, Recent, StreamedFile
from wdsprep.sources.trees import catalog
from wdsprep.storage.files import File
from wdsprep.storage.streams.archives import ZIP_DAMAGE, open_zip
from wdsprep.storage.streams.windows import Descriptor, open_window

_SMALL_VIDEO = 2**22  # fetching it with its neighbours costs less than a request of its own


def _name(info: zipfile.ZipInfo, encoding: str | None) -> str:
    name = info.filename
    if not info.flag_bits & 0x800 and not name.isascii():  # many tools write UTF-8, or a code page, without saying so
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode(encoding or "utf-8")
    return tidy(name.replace("\\", "/"))


@dataclass(frozen=True, slots=True)
class ZipAccess:
    file: File
    outer: str  # the folder that holds all its files, which their names leave out
    rows: str  # packed


def _files(archive: zipfile.ZipFile, name: str, encoding: str | None) -> dict[str, zipfile.ZipInfo]:
    infos = {_name(info, encoding): info for info in archive.infolist()}
    for info in archive.infolist():
        if infos[_name(info, encoding)].CRC != info.CRC:
            raise UsageError(f"{name} holds two different files named {info.filename}; pack it again")
    return {path: info for path, info in infos.items() if path[-1:] not in "/" and not is_junk(path)}


def _refuse_misread_names(archive: zipfile.ZipFile, source: str, context: Context, listing: Listing) -> None:
    """A zip does not say which code page its names are in. That matters only if they become classes or captions."""
    spec = context.spec
    in_captions = {"name", "folder", "class"}.intersection(fields_in([spec.caption, spec.caption_template]))
    if spec.encoding or spec.samples == "pictures" or not (context.asks and (in_captions or listing.classes)):
        return
    for info in archive.infolist():
        name = info.filename if in_captions else info.filename.rpartition("/")[0]
        if not (info.flag_bits & 0x800 or name.isascii()) and _name(info, None) == tidy(info.filename):
            raise UsageError(
                f"the names in {source} are not UTF-8, and may not read {name!r}. Name their encoding, as in "
                "--set source.encoding=gbk, or unpack the zip"
            )


def _holds_coco_annotations(paths: Collection[str], has_images: bool, context: Context) -> bool:
    member = context.spec.coco.member
    if member and any(member in (path, path.rpartition("/")[2]) for path in paths):
        return True
    return not has_images and any(path.endswith(".json") for path in paths)


def _outer_folder(paths: Collection[str]) -> str:
    """`zip -r data.zip data` puts everything in one folder, which is no class. With its slash, or else empty."""
    starts = {"".join(path.partition("/")[:2]) for path in paths}
    return starts.pop() if len(starts) == 1 and all("/" in path for path in paths) else ""


def _describe(path: str, info: zipfile.ZipInfo) -> tuple[Any, Any]:
    return [path, info.file_size, info.CRC], [info.header_offset, info.compress_type, info.compress_size]


def _data_offset(handle: BinaryIO, header_offset: int) -> int:
    handle.seek(header_offset)
    return header_offset + 30 + sum(struct.unpack("<26xHH", handle.read(30)))


def _open_member(handle: BinaryIO, content: Any, place: Any) -> zipfile.ZipExtFile:
    """Reaching its end makes it check the CRC."""
    info = zipfile.ZipInfo()
    _, info.file_size, info.CRC = content
    offset, info.compress_type, info.compress_size = place
    handle.seek(_data_offset(handle, offset))
    return zipfile.ZipExtFile(handle, "r", info)


def _read_member(handle: BinaryIO, content: Any, place: Any) -> bytes:
    try:
        return _open_member(handle, content, place).read(content[1] + 1)
    except ZIP_DAMAGE as error:
        raise Rejected("damaged", f"{content[0]}: {describe(error)}") from None


def _video(file: File, handle: BinaryIO, content: Any, place: Any, context: Context) -> SampleFile:
    """`handle` is the zip's, which spares a remote one a request for as long as it is open."""
    name, size, _ = content

    def chunks() -> Iterator[bytes]:
        with file.open() if handle.closed else contextlib.nullcontext(handle) as archive:
            try:
                yield from iter(functools.partial(_open_member(archive, content, place).read, CHUNK), b"")
            except ZIP_DAMAGE as error:
                raise Rejected("damaged", f"{name}: {describe(error)}") from None

    def in_place() -> BinaryIO:
        with file.open() as archive:
            return open_window(Descriptor(archive), _data_offset(archive, place[0]), size, file.check_unchanged)

    can_be_sought = file.is_local and place[1] == zipfile.ZIP_STORED
    return StreamedFile(name, size, context, in_place if can_be_sought else None, chunks)


class Zips(Source[ZipAccess]):
    access_type = ZipAccess

    def list_units(self, found: File, context: Context, listing: Listing) -> str | None:
        with open_zip(found) as archive:
            infos = _files(archive, found.name, context.spec.encoding)
            has_images = has_pictures(infos, context)
            if not has_images:
                refuse_only_videos(infos, found.name, context)
            if not context.spec.kind and _holds_coco_annotations(infos, has_images, context):
                return "coco"
            if not has_images:
                raise UsageError(f"{found.name} holds no images; found {patterns.summarize(infos)}")
            outer = _outer_folder(infos)
            if any(pattern.folder.startswith(outer) for pattern in companions.all_patterns(context)):
                outer = ""  # a reference speaks of it
            if found.name in listing.planned_class_sources and outer.rstrip("/") in listing.planned_classes:
                outer = ""  # it is the only class that is left
            infos = {path.removeprefix(outer): info for path, info in infos.items()}

            def open_member(path: str) -> Any:
                return io.BufferedReader(archive.open(infos[path]))

            names = sorted(as_its_card_says(infos, open_member, found.name, context))
            files = Files(found.name, names, open_member, folder=outer.rstrip("/"), beside=listing.beside)
            contents = catalog.Catalog(files, context, listing)
            # The numbered folders of a zip with a dataset.json are no classes either.
            class_folders = context.spec.class_folders in (True, "sorted") and not contents.has_list_of_labels
            access = functools.partial(ZipAccess, found, outer)
            contents.add_units("zip", lambda path: _describe(path, infos[path]), access, class_folders)
            _refuse_misread_names(archive, found.name, context, listing)
        return None

    def file_of(self, access: ZipAccess) -> File:
        return access.file

    def read(self, unit: Unit, access: ZipAccess, context: Context) -> Iterator[Sample | Skip]:
        fetched: dict[int, bytes] = {}  # the current sample's members, by offset
        videos = Recent()

        def read_member(content: Any, place: Any) -> bytes:
            context.check_size(content[0], content[1])
            if place[0] in fetched:
                return fetched[place[0]]
            return _read_member(handle, content, place)

        def fetch_in_order(entry: catalog.Listed, places: list[Any]) -> None:
            """Each step back in a remote file would be a new request."""
            fetched.clear()
            for place, content in sorted(zip(places, entry.files, strict=True)):
                with contextlib.suppress(Rejected):
                    if not context.is_video(content[0]):
                        fetched[place[0]] = read_member(content, place)
                    elif content[1] <= _SMALL_VIDEO:  # a larger one waits, since a filter may drop its sample
                        member(content, place).xxh3()

        @functools.cache
        def directory() -> tuple[Files, list[zipfile.ZipInfo]]:
            with open_zip(access.file) as archive:
                infos = _files(archive, access.file.name, context.spec.encoding)
            names = [name.removeprefix(access.outer) for name in infos]
            return Files(unit.source, names, folder=access.outer[:-1], takes_videos=context.takes_videos), list(
                infos.values()
            )

        def member(content: Any, place: Any) -> SampleFile:
            if context.video and context.is_video(content[0]):
                return videos.get(place[0], functools.partial(_video, access.file, handle, content, place, context))
            return SampleFile(functools.partial(read_member, content, place))

        def member_at(position: int) -> SampleFile:
            files, infos = directory()
            return member(*_describe(files.names[position], infos[position]))

        find = finder(lambda: directory()[0], member_at, context)
        rows = catalog.UnitRows(unpack(access.rows), member, find, context)
        with access.file.open() as handle:
            for number, row in enumerate(rows.rows):
                if not access.file.is_local:
                    fetch_in_order(catalog.Listed(*row[0]), row[1])
                sample = rows.sample(number)
                if context.is_joined and access.outer and isinstance(sample, Sample):
                    sample = dataclasses.replace(sample, earlier_keys=[access.outer + sample.key])
                yield sample
