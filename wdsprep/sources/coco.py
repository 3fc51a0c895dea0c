"""COCO's captions JSON, alone or in the annotations zip, with local images or their `coco_url`."""

import functools
import io
import os
import random
from collections.abc import Iterator
from typing import Any

from wdsprep.errors import Passing, Rejected, UsageError
from wdsprep.records import Sample, Skip, Unit
from wdsprep.sources import fields, members
from wdsprep.sources.packing import packed_units, unpack
from wdsprep.sources.spec import Context, Listing
from wdsprep.storage.archives import open_zip
from wdsprep.storage.compression import read_whole
from wdsprep.storage.fetch import Fetcher, is_outage
from wdsprep.storage.files import File
from wdsprep.storage.prefetch import ahead
from wdsprep.text import decode_text, parse_json


def _choose_member(file: File, names: list[str], chosen: str | None) -> str:
    candidates = [name for name in names if name.endswith(".json") and not members.is_junk(name)]
    captions = [name for name in candidates if "caption" in name.lower()] or candidates
    matches = [name for name in candidates if chosen in (name, name.rpartition("/")[2])] if chosen else captions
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


def _records(name: str, data: bytes, context: Context) -> list[tuple[dict[str, Any], list[str]]]:
    """Each image with its captions, in the order in which the annotations first name it."""
    try:
        document = parse_json(decode_text(data), context.limits.json_depth)
        images = {str(image["id"]): image for image in document["images"]}
        captions: dict[str, list[str]] = {}
        for annotation in document["annotations"]:
            caption = annotation["caption"]
            captions.setdefault(str(annotation["image_id"]), []).append("" if caption is None else str(caption))
    except ValueError as error:
        raise UsageError(f"{name} is not valid JSON: {error}") from None
    except (KeyError, TypeError) as error:
        raise UsageError(
            f"{name} is not a COCO captions file ({error!r}): it needs `images` with an id each, "
            "and `annotations` with image_id and caption"
        ) from None
    records = [(images.get(number, {"id": number}), texts) for number, texts in captions.items()]
    if context.spec.coco.shuffle is not None:
        random.Random(context.spec.coco.shuffle).shuffle(records)
    return records + [(image, []) for number, image in images.items() if number not in captions]


def _image_folder(file: File, json_name: str, examples: list[dict[str, Any]], context: Context) -> str | None:
    """The chosen folder, or the one in COCO's usual place beside the annotations."""
    names = [str(image["file_name"]) for image in examples if "file_name" in image]
    if chosen := context.spec.coco.folder:
        if not any(os.path.exists(f"{chosen}/{name}") for name in names):
            raise UsageError(f"{chosen} does not hold {', '.join(names[:2])}; check source.coco.folder")
        return chosen
    beside = os.path.dirname(file.location)
    split = os.path.basename(json_name).partition(".")[0].rpartition("_")[2]
    roots = [os.path.dirname(beside), beside] if file.is_local else []
    usual = [f"{root}/{inner}" for root in roots for inner in (split, f"images/{split}", "images")]
    return next((folder for folder in usual if any(os.path.exists(f"{folder}/{name}") for name in names)), None)


def add_units(file: File, context: Context, listing: Listing) -> None:
    name, data = _load(file, context)
    records = _records(name, data, context)
    folder = _image_folder(file, name, [image for image, _ in records[:100]], context)
    listing.captions = True
    listing.units += packed_units(
        "coco", name, len(records), lambda n: (records[n], None), context.spec, {"folder": folder}
    )


def _read_local(folder: str, name: str, context: Context) -> bytes:
    path = os.path.normpath(os.path.join(folder, name))
    if not path.startswith(os.path.join(folder, "")) or not os.path.isfile(path):
        raise Rejected("no_image", f"{name} is not in {folder}")
    members.check_size(name, os.path.getsize(path), context)
    with open(path, "rb") as file:
        return file.read()


def read(unit: Unit, context: Context) -> Iterator[Sample | Skip]:
    folder, settings = (unit.access or {})["folder"], context.spec.download
    download = Fetcher(settings.timeout, settings.retries + 1, context.limits.member_bytes)
    records, outcomes = [record for record, _ in unpack(unit)], list[str | None]()

    def samples(number: int, image: Any) -> list[Sample]:
        record, captions = records[number]
        meta = record | {"captions": captions}
        key = os.path.splitext(str(record.get("file_name", record["id"])))[0]
        url = fields.first_text(record, context.spec.url, ["coco_url", "url"]) or ""
        texts = captions if context.spec.coco.captions == "all" else captions[:1]
        progress = (number + 1) / len(records)
        return [Sample(key, image, text, None, url, fields.as_json(meta), meta, progress) for text in texts or [""]]

    def load(number: int) -> bytes | None:
        sample, *_ = candidates = samples(number, bytes)
        if not records[number][1] or (context.wanted and not any(map(context.wanted, candidates))):
            return None
        return _read_local(folder, str(sample.fields.get("file_name")), context) if folder else download(sample.url)

    for number, call in ahead(load, range(len(records)), 2 if folder else min(settings.thread_count, 32)):
        if not records[number][1]:
            yield Skip(samples(number, bytes)[0].key, "no_caption", "no annotation names this image")
            continue
        if (error := call.exception()) or call.result() is not None:
            outcomes.append(getattr(error, "reason", None))
        yield from samples(number, functools.partial(lambda done: done.result() or b"", call))
    if not folder and is_outage(outcomes, len(outcomes) == sum(bool(captions) for _, captions in records)):
        raise Passing("its downloads fail as in an outage")
