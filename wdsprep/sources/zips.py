"""Zips of images. Each unit carries its members' places, so no worker reads the whole directory."""

import contextlib
import io
import struct
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from wdsprep.errors import Rejected, UsageError, describe
from wdsprep.records import Sample, Skip, Unit
from wdsprep.sources import catalog, coco, members, patterns
from wdsprep.sources.packing import unpack
from wdsprep.sources.spec import Context, Listing
from wdsprep.storage.archives import ZIP_DAMAGE, open_zip
from wdsprep.storage.files import File


def _name(info: zipfile.ZipInfo) -> str:
    name = info.filename
    if not info.flag_bits & 0x800 and not name.isascii():  # many tools write UTF-8 without saying so
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return members.tidy(name.replace("\\", "/"))


def add_units(file: File, context: Context, listing: Listing) -> None:
    with open_zip(file) as archive:
        infos = {_name(info): info for info in archive.infolist()}
        if twice := next((x for x in archive.infolist() if infos[_name(x)].CRC != x.CRC), None):
            raise UsageError(f"{file.name} holds two different files named {twice.filename}; pack it again")
        infos = {name: info for name, info in infos.items() if name[-1:] not in "/" and not members.is_junk(name)}
        has_images = any(members.is_image(name, context.spec.image) for name in infos)
        member = context.spec.coco.member
        named = any(member in (name, name.rpartition("/")[2]) for name in infos) if member else False
        if not context.spec.kind and (named or (not has_images and any(name.endswith(".json") for name in infos))):
            return coco.add_units(file, context, listing)
        if not has_images:
            raise UsageError(f"{file.name} holds no images; found {patterns.summarize(infos)}")
        # `zip -r data.zip data` puts everything in one folder, which is no class.
        if len({name.partition("/")[0] for name in infos}) == 1 and all("/" in name for name in infos):
            infos = {name.partition("/")[2]: info for name, info in infos.items()}

        def place(name: str) -> tuple[Any, Any]:
            info = infos[name]
            return [name, info.file_size, info.CRC], [info.header_offset, info.compress_type, info.compress_size]

        # The numbered folders of a zip with a dataset.json are no classes either.
        class_folders = context.spec.class_folders is True and "dataset.json" not in infos
        contents = catalog.Catalog(file.name, infos, lambda name: io.BufferedReader(archive.open(infos[name])), context)  # type: ignore[type-var]
        contents.add_units("zip", place, {"file": file.as_json()}, class_folders, listing)


def _read_member(handle: BinaryIO, content: Any, place: Any) -> bytes:
    info = zipfile.ZipInfo()
    name, info.file_size, info.CRC = content
    offset, info.compress_type, info.compress_size = place
    try:
        handle.seek(offset)
        handle.seek(offset + 30 + sum(struct.unpack("<26xHH", handle.read(30))))
        member = zipfile.ZipExtFile(handle, "r", info)
        data = member.read(info.file_size + 1)  # reaching the end makes it check the CRC
    except ZIP_DAMAGE as error:
        raise Rejected("damaged", f"{name}: {describe(error)}") from None
    return data


def read(unit: Unit, context: Context) -> Iterator[Sample | Skip]:
    rows, file = unpack(unit), File(**(unit.access or {})["file"])
    with file.open() as handle:
        fetched: dict[int, bytes] = {}

        def read_member(content: Any, place: Any) -> bytes:
            members.check_size(content[0], content[1], context)
            return fetched[place[0]] if place[0] in fetched else _read_member(handle, content, place)

        for number, row in enumerate(rows, 1):
            entry, places = catalog.Entry(*row[0]), row[1]
            fetched.clear()
            # In the zip's own order: each step back in a remote file is a new request.
            for place, content in () if file.is_local else sorted(zip(places, entry.files, strict=True)):
                with contextlib.suppress(Rejected):
                    fetched[place[0]] = read_member(content, place)
            yield catalog.to_sample(row, read_member, context, number / len(rows))
