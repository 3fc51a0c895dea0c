"""Reads the small files of a tar, a zip or a folder that have been paired into one row."""

import json
from collections.abc import Callable
from typing import Any

from wdsprep.errors import Rejected
from wdsprep.records import MAIN, Sample, SampleFile, Skip, picture_name, refusing
from wdsprep.sources import fields
from wdsprep.sources.arranging.pairing import SampleFiles
from wdsprep.sources.base import Context
from wdsprep.sources.choosing import choose
from wdsprep.sources.conventions import CAPTION_SUFFIXES
from wdsprep.sources.kinds import kind_by_name
from wdsprep.text import Decoder, parse_json, storable


def _metadata(text: str, context: Context) -> tuple[str, dict[str, Any]]:
    """The JSON file as text, and its fields."""
    if not text.strip():
        return "{}", {}
    try:
        parsed = parse_json(text, context.limits.json_depth)
    except ValueError as error:
        raise Rejected("bad_metadata", str(error)) from None
    return text, parsed if isinstance(parsed, dict) else {}


def _text_files(group: SampleFiles, context: Context) -> list[str]:
    """Those that a reference names. Of the usual caption files, only the first is read."""
    present = [suffix for suffix in ("json", *context.spec.text_files) if suffix in group.sidecars]
    usual = [x for x in CAPTION_SUFFIXES if x in group.sidecars and x in context.spec.caption_files]
    return present + usual[:1]


def to_sample(
    group: SampleFiles, file_at: Callable[[int], SampleFile], context: Context, decoder: Decoder, **given: Any
) -> Sample | Skip:
    """`file_at` takes one of the group's positions. `given` are fields of the Sample that only the source knows."""
    if group.problem:
        reason, detail = group.problem
        is_nested = reason == "no_image" and kind_by_name(detail) in ("tar", "zip")
        return Skip(group.key, "nested_archive" if is_nested else reason, detail)
    pictures = [name for name in map(picture_name, context.view_files) if name in group.sidecars]
    positions = {MAIN: group.first} | {name: group.sidecars[name] for name in pictures}
    images = {name: file_at(position) for name, position in positions.items()}
    images |= {name: refusing(*problem) for name, problem in (group.lacking or {}).items()}
    if group.repeats:
        given |= {"repeats": group.repeats[0], "captions": [storable(group.repeats[1])]}
        given["origins"] = {"captions": "the folders' names", **given.get("origins", {})}
    try:
        texts = {
            x: decoder.decode(file_at(group.sidecars[x]).read(), f"{group.key}.{x}")
            for x in _text_files(group, context)
        }
        meta, parsed = _metadata(texts.pop("json", ""), context)
        cells = json.loads(group.row.meta) if group.row else {}
        if group.row:
            meta = fields.as_json(parsed := parsed | cells)
        others = [suffix for suffix in group.sidecars if suffix not in pictures]
        row = Sample(
            key=group.key,
            images=images,
            meta=meta,
            fields=parsed,
            texts=texts,
            others=others,
            has_namesake=group.has_namesake,
            **given,
        )
        return choose(row, context, cells)
    except Rejected as rejected:
        return Skip(group.key, rejected.reason, rejected.detail)
