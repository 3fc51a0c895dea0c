"""What the raw folder holds: tars of pictures, and for each unit a receipt that says where its rows' pictures are.

A tar is named after its content, and no picture ever moves in it. So the receipt for a new version of a list can point
into the tars of earlier versions, and two jobs that download one unit need no lock.
"""

import contextlib
import json
import re
from typing import BinaryIO, NamedTuple

import xxhash
from pydantic import BaseModel, ValidationError

from wdsprep.dataset.migrations.downloads import vouches_for_its_own_tar
from wdsprep.errors import NotDamage
from wdsprep.records import Size
from wdsprep.storage import Folder, tar
from wdsprep.storage.addresses import fingerprint
from wdsprep.storage.files import File
from wdsprep.storage.liveness import beat
from wdsprep.storage.streams.readers import ForwardReader

ORIGINAL_SIZE = "wdsprep_original_size"  # in the JSON of an image that was resized
BLANK = "dropped"  # the suffix of the zeros that stand in the place of a row that was taken down


class Picture(NamedTuple):
    tar: str
    offset: int
    size: int
    checksum: str
    original_size: Size | None
    url_mark: str  # by these two, a row of a later version finds it; see reuse.py
    row_mark: str = ""


class Download(BaseModel):
    """A unit's receipt. As with a shard, only this makes it done. Both mappings are by row."""

    pictures: dict[str, Picture] = {}
    failures: dict[str, tuple[str, str]] = {}  # reason and detail
    outage: bool = False

    @property
    def images(self) -> int:
        return len(self.pictures)


def url_mark(address: str) -> str:
    """Leaves out a password, which could be guessed from its digest."""
    return fingerprint(re.sub(r"(://[^/:]*):[^/]*@", r"\1@", address, count=1), 24)


def pictures_in(file: BinaryIO, name: str) -> dict[str, Picture]:
    """Reads through a tar, in which each row has its picture first and its JSON last."""
    stream, pictures = ForwardReader(file), dict[str, Picture]()
    for entry in tar.entries(stream.read_at):
        row, _, suffix = entry.name.partition(".")
        data = stream.read_at(entry.offset, entry.size)
        beat()
        if suffix == BLANK:
            continue
        if row not in pictures:
            pictures[row] = Picture(name, entry.offset, entry.size, xxhash.xxh3_64_hexdigest(data), None, "")
        elif suffix == "json" and len(data) == entry.size:
            about = json.loads(data)
            size = about.get(ORIGINAL_SIZE)
            pictures[row] = pictures[row]._replace(original_size=size and tuple(size), url_mark=url_mark(about["url"]))
    return pictures


def read_receipt(raw: Folder, name: str) -> Download | None:
    """It may name tars that have been deleted."""
    text = raw.read(f"{name}.json") or b""
    try:
        receipt = Download.model_validate_json(text)
    except ValidationError:
        return None
    if vouches_for_its_own_tar(json.loads(text)):
        if not raw.exists(f"{name}.tar"):
            return None
        with File.at(raw.location(f"{name}.tar")).open() as file:
            receipt.pictures = pictures_in(file, f"{name}.tar")
    return receipt


def still_there(raw: Folder, pictures: dict[str, Picture]) -> dict[str, Picture]:
    tars = set(filter(raw.exists, {picture.tar for picture in pictures.values()}))
    return {row: picture for row, picture in pictures.items() if picture.tar in tars}


class PictureReader(contextlib.ExitStack):
    """Keeps the tar open that it last read from."""

    def __init__(self, raw: Folder) -> None:
        super().__init__()
        self._raw, self._tar = raw, ""

    def read(self, picture: Picture) -> bytes:
        if picture.tar != self._tar:
            self.close()
            self._tar, self._file = picture.tar, self.enter_context(File.at(self._raw.location(picture.tar)).open())
        self._file.seek(picture.offset)
        data = self._file.read(picture.size)
        if xxhash.xxh3_64_hexdigest(data) != picture.checksum:
            raise NotDamage(f"{self._raw.url}/{picture.tar} is damaged; delete it to download its images again")
        return data
