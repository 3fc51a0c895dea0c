"""COCO's captions JSON, alone or in the annotations zip, with local images or their `coco_url`."""

import dataclasses
import functools
import io
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from wdsprep.errors import NotDamage, Rejected, UsageError
from wdsprep.records import MAIN, Sample, SampleFile, Skip, Unit
from wdsprep.sources import fields
from wdsprep.sources.base import Context, Listing, Source
from wdsprep.sources.choosing import choose
from wdsprep.sources.confined import LocalFiles
from wdsprep.sources.names import is_junk
from wdsprep.sources.packing import Piece, even_pieces, packed_units, unpack
from wdsprep.sources.tables import coco_format
from wdsprep.sources.tables.urls.outages import check_downloads
from wdsprep.storage.files import File
from wdsprep.storage.http.fetch import Fetcher
from wdsprep.storage.streams.archives import open_zip
from wdsprep.storage.streams.compression import read_whole
from wdsprep.storage.streams.prefetch import ahead


def _choose_member(file: File, names: list[str], chosen: str | None) -> str:
    candidates = [name for name in names if name.endswith(".json") and not is_junk(name)]
    captions = [name for name in candidates if "caption" in name.lower()] or candidates
    matches = captions
    if chosen:
        matches = [name for name in candidates if chosen in (name, name.rpartition("/")[2])]
    if len(matches) != 1:
        raise UsageError(
            f"{file.name} holds {', '.join(captions) or 'no JSON'}; choose one with --set source.coco.member=NAME"
        )
    return matches[0]


def _load(file: File, context: Context) -> tuple[str, bytes]:
    if file.head().startswith(b"PK"):
        with open_zip(file) as archive:
            member = _choose_member(file, archive.namelist(), context.spec.coco.member)
            name = f"{file.name}/{member}"
            return name, read_whole(io.BufferedReader(archive.open(member)), name, context.limits)  # type: ignore[type-var]
    with file.open() as handle:
        return file.name, read_whole(handle, file.name, context.limits)


def _image_folder(file: File, json_name: str, examples: list[dict[str, Any]], context: Context) -> str | None:
    """The chosen folder, or the one in COCO's usual place beside the annotations."""
    names = [str(image["file_name"]) for image in examples if "file_name" in image]
    if chosen := context.spec.coco.folder:
        if not any(os.path.exists(f"{chosen}/{name}") for name in names):
            raise UsageError(f"{chosen} does not hold {', '.join(names[:2])}; check source.coco.folder")
        return chosen
    if not file.is_local:
        return None
    beside = os.path.dirname(file.location)
    split = os.path.basename(json_name).partition(".")[0].rpartition("_")[2]
    roots = os.path.dirname(beside), beside
    usual = [f"{root}/{inner}" for root in roots for inner in (split, f"images/{split}", "images")]
    return next((folder for folder in usual if any(os.path.exists(f"{folder}/{name}") for name in names)), None)


def _read_local(folder: str, name: str, context: Context) -> bytes:
    if file := LocalFiles([folder], context).find(name):
        return file.read()
    if not os.path.isdir(folder):
        raise NotDamage(f"{folder} was moved or deleted while the job was running")
    raise Rejected("no_image", f"{name} is not in {folder}")


@dataclass(frozen=True, slots=True)
class CocoAccess:
    folder: str | None  # of the images; without one, they are fetched
    rows: str  # packed


def _samples(record: coco_format.Record, progress: float, files: LocalFiles, context: Context) -> list[Sample]:
    """One image's samples, still without the image. It has none if no annotation names it."""
    image, captions = record
    meta = image | {"captions": captions}
    url = "" if context.spec.url else str(image.get("coco_url") or "")
    row = Sample(key=_key(image), url=url, meta=fields.as_json(meta), fields=meta, progress=progress, find=files.find)
    cells: list[dict[str, Any]]
    if context.spec.coco.captions == "all":
        cells = [{"caption": caption} for caption in captions]
    else:
        cells = [{"captions": captions if context.spec.captions else captions[0]}] if captions else []
    return [choose(row, context, own, finds_views=True) for own in cells]


def _key(image: dict[str, Any]) -> str:
    return os.path.splitext(str(image.get("file_name", image["id"])))[0]


def _repeats(
    records: Sequence[tuple[dict[str, Any], list[str]]], pieces: Sequence[Piece], only_first: bool
) -> list[int]:
    """For each image, how many samples of its name the earlier units have."""
    earlier, repeats = Counter[str](), list[int]()
    for piece in pieces:
        own = [records[number] for number in piece.numbers]
        repeats += (earlier[_key(image)] for image, _ in own)
        for image, captions in own:
            earlier[_key(image)] += 1 if only_first else max(1, len(captions))
    return repeats


class Coco(Source[CocoAccess]):
    access_type = CocoAccess

    def list_units(self, found: File, context: Context, listing: Listing) -> None:
        name, data = _load(found, context)
        records = coco_format.records(name, data, context)
        folder = _image_folder(found, name, [image for image, _ in records[:100]], context)
        access = functools.partial(CocoAccess, folder)
        listing.captions, listing.origins["captions"] = True, "its annotations"
        pieces = even_pieces(len(records), context.spec)
        repeats = _repeats(records, pieces, context.spec.coco.captions == "first")
        listing.units += packed_units("coco", name, pieces, lambda n: (records[n], repeats[n]), access)

    def holds_its_pictures(self, access: CocoAccess) -> bool:
        return access.folder is not None

    def is_local(self, access: CocoAccess) -> bool:
        return access.folder is not None

    def read(self, unit: Unit, access: CocoAccess, context: Context) -> Iterator[Sample | Skip]:
        settings, folder = context.spec.download, access.folder
        if not (folder or context.may_download):
            raise NotDamage("its images were not kept, and a URL may give another image today; encode it anew")
        download = Fetcher(settings.timeout, settings.retries + 1, context.limits.member_bytes, settings.private_hosts)
        records, repeats = zip(*unpack(access.rows), strict=True)
        outcomes: list[Rejected | None] = []  # of each image that was wanted: why it failed, or None

        files = LocalFiles([folder, os.path.dirname(folder)] if folder else [], context)

        def samples_of(number: int) -> list[Sample]:
            try:
                return _samples(records[number], (number + 1) / len(records), files, context)
            except Rejected as rejected:
                raise UsageError(f"{unit.source}: {rejected.detail}; check source.label") from None

        def load(number: int) -> bytes | None:
            samples = samples_of(number)
            if not any(map(context.is_wanted, samples)):
                return None
            if folder:
                return _read_local(folder, str(samples[0].fields.get("file_name")), context)
            return download(samples[0].url)

        threads = 2 if folder else min(settings.thread_count, 32)
        for number, call in ahead(load, range(len(records)), threads):
            samples = samples_of(number)
            if not samples:
                yield Skip(_key(records[number][0]), "no_caption", "no annotation names this image")
            elif call.exception() or call.result() is not None:
                outcomes.append(error if isinstance(error := call.exception(), Rejected) else None)
            images = {MAIN: SampleFile(functools.partial(lambda done: done.result() or b"", call))}
            yield from (
                dataclasses.replace(x, images={**images, **x.images}, occurrences=repeats[number]) for x in samples
            )
        tried_all = len(outcomes) == sum(bool(captions) for _, captions in records)
        is_first = not unit.span or unit.span[0] == 0
        if not folder and (accepted := check_downloads(outcomes, tried_all, is_first, context)):
            raise accepted  # which the pipeline records as the unit's damage
