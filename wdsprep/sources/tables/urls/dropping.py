"""Takes the pictures that were taken down out of a raw folder.

Zeros take a row's place in its tar, so all other pictures stay where their receipts say that they are.
"""

import contextlib
import hashlib
import itertools
import json
import re
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from pydantic import ValidationError

from wdsprep.dataset import layout
from wdsprep.dataset.takedowns import IN_DROP_LIST, Takedowns
from wdsprep.errors import SourceError, UsageError
from wdsprep.sources.tables.urls.raw import BLANK, Download, read_receipt
from wdsprep.storage import Folder, open_folder, tar
from wdsprep.storage.files import File
from wdsprep.storage.liveness import beat
from wdsprep.storage.streams.readers import ForwardReader

LISTS = f"{layout.STATE}/lists"  # copies and indexes of the lists, which a run makes again if they are gone
DROPPED = IN_DROP_LIST, ""  # such a row's entry among a receipt's failures
_OF_A_UNIT = re.compile(r"[0-9a-f]{8}-\d{9,}-\d{9,}[0-9a-f-]*\.(tar|json)")
_THREADS = 4

Spans = Mapping[str, range]  # by row: where its members lie in a tar


def downloads_in(raw: Folder) -> list[str]:
    """Its tars and their receipts. Any other file there is the user's own."""
    return list(filter(_OF_A_UNIT.fullmatch, raw.names()))


def takedowns_of(raw: Folder) -> Takedowns:
    """What no job may store in this raw folder. A dataset's own obeys the dataset, and any other has its own list."""
    location = raw.location("").rstrip("/")
    return Takedowns.in_folder(open_folder(location.removesuffix(f"/{layout.RAW}")))


def dropped_rows(file: BinaryIO, takedowns: Takedowns) -> Spans:
    """Reads through a tar, in which each row has its picture first and its JSON last."""
    stream, spans = ForwardReader(file), {}
    for row, entries in itertools.groupby(tar.entries(stream.read_at), lambda entry: entry.name.partition(".")[0]):
        start, is_dropped = None, False
        for entry in entries:
            data, is_the_picture = stream.read_at(entry.offset, entry.size), start is None
            if is_the_picture:
                start, is_dropped = entry.start, takedowns.has_file(hashlib.sha256(data).hexdigest())
            elif entry.name.endswith(".json"):
                is_dropped |= takedowns.has_row("", json.loads(data))
        if is_dropped:
            spans[row] = range(start or 0, entry.offset + entry.size + len(tar.padding(entry.size)))
        beat()
    return spans


def blank(file: BinaryIO, spans: Spans) -> None:
    for row, span in spans.items():
        file.seek(span.start)
        file.write(tar.header(f"{row}.{BLANK}".encode(), len(span) - tar.BLOCK) + bytes(len(span) - tar.BLOCK))


def _search(raw: Folder, name: str, takedowns: Takedowns) -> Spans:
    try:
        with File.at(raw.location(name)).open() as file:
            return dropped_rows(file, takedowns)
    except (SourceError, ValueError) as error:
        raise UsageError(
            f"{raw.url}/{name} may hold a dropped picture, and cannot be searched ({error}). Delete it if it is "
            "damaged, and run this command again"
        ) from None


def _stored_receipt(raw: Folder, name: str, found: Mapping[str, Spans]) -> Download | None:
    """An earlier release's does not list its pictures, so its tar is read only if that is to change."""
    if f"{name}.tar" in found:
        return read_receipt(raw, name)
    with contextlib.suppress(ValidationError):
        return Download.model_validate_json(raw.read(f"{name}.json") or b"")
    return None


def _amend_receipt(raw: Folder, name: str, found: Mapping[str, Spans], takedowns: Takedowns) -> None:
    if not (receipt := _stored_receipt(raw, name, found)):
        return
    rows = [row for row, x in receipt.pictures.items() if any(x.offset in at for at in found.get(x.tar, {}).values())]
    rows += [row for row, (_, detail) in receipt.failures.items() if takedowns.is_named_in(detail)]
    if rows and (receipt := read_receipt(raw, name)):
        receipt.pictures = {row: picture for row, picture in receipt.pictures.items() if row not in rows}
        receipt.failures |= dict.fromkeys(rows, DROPPED)
        raw.write(f"{name}.json", receipt.model_dump_json().encode())


def _blank_in(raw: Folder, name: str, spans: Spans) -> None:
    with raw.temporary() as temporary, File.at(raw.location(name)).open() as file:
        shutil.copyfileobj(file, temporary.file, 2**20)
        blank(temporary.file, spans)
        temporary.sync()
        raw.publish(temporary, name)


def purge_downloads(raw: Folder, takedowns: Takedowns) -> int:
    """Gives the number of pictures that it has removed. The tars go last, so a next call finds what a kill has left."""
    names = downloads_in(raw)
    tars = [name for name in names if name.endswith(".tar")]
    with ThreadPoolExecutor(_THREADS) as pool:
        spans = pool.map(lambda name: _search(raw, name, takedowns), tars)
        found = {name: own for name, own in zip(tars, spans, strict=True) if own}
    for name in (name.removesuffix(".json") for name in names if name.endswith(".json")):
        _amend_receipt(raw, name, found, takedowns)
    raw.remove(LISTS)
    for name, own in found.items():
        _blank_in(raw, name, own)
    return sum(map(len, found.values()))
