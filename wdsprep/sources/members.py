"""Reads the files of a tar, a zip or a folder that have been paired into one sample."""

import functools
from collections.abc import Callable
from typing import Any

from wdsprep.errors import Rejected
from wdsprep.limits import exceeds
from wdsprep.records import MAIN, Sample, Skip, as_captions, picture_name
from wdsprep.sources import fields
from wdsprep.sources.base import Context
from wdsprep.sources.kinds import kind_by_name
from wdsprep.sources.names import CAPTION_SUFFIXES
from wdsprep.sources.pairing import SampleFiles
from wdsprep.text import Decoder, parse_json


def check_size(name: str, size: int, context: Context) -> None:
    if size > context.limits.member_bytes:
        raise Rejected("too_large", exceeds(f"{name} ({size:,} bytes)", context.limits, "member_bytes"))


class _Sidecars:
    """The small files beside one image."""

    def __init__(self, group: SampleFiles, read: Callable[[int], bytes], context: Context, decoder: Decoder) -> None:
        self._positions, self._read, self._context = group.sidecars, read, context
        self._key, self._decoder = group.key, decoder
        self.texts: dict[str, str] = {}
        self.origins: dict[str, str] = {}

    def _text(self, suffix: str) -> str | None:
        suffix = suffix.lower().lstrip(".")
        if suffix not in self._positions:
            return None
        return self._decoder.decode(self._read(self._positions[suffix]), f"{self._key}.{suffix}")

    def metadata(self) -> tuple[str, dict[str, Any]]:
        """The JSON member as text, and its fields."""
        text = self._text("json") or ""
        if not text.strip():
            return "{}", {}
        try:
            parsed = parse_json(text, self._context.limits.json_depth)
        except ValueError as error:
            raise Rejected("bad_metadata", str(error)) from None
        if isinstance(parsed, dict):
            return text, parsed
        return text, {}

    def label(self, parsed: dict[str, Any]) -> int | None:
        chosen = self._context.spec.label
        value, origin = self._text(chosen or "cls"), f".{chosen or 'cls'} files"
        if value is None and chosen:
            value, origin = fields.lookup(parsed, chosen), f"the field {chosen} of .json files"
        if value is not None:
            self.origins["labels"] = origin
        return fields.as_label(value)

    def caption(self, parsed: dict[str, Any]) -> str | None:
        """A file of its own stands before a field of the JSON member."""
        spec = self._context.spec
        for suffix in spec.caption_names:
            if (text := self._text(suffix)) is not None:
                self.texts[suffix] = text
        if spec.caption_names:
            return next(iter(self.texts.values()), None)
        for suffix in [spec.caption] if spec.caption else CAPTION_SUFFIXES:
            if (text := self._text(suffix)) is not None:
                self.texts[suffix], self.origins["captions"] = text, f".{suffix} files"
                return text
        text = fields.first_text(parsed, spec.caption, fields.CAPTION_NAMES)
        if text is not None:
            self.origins["captions"] = "a field of .json files"
        return text


def _skip(group: SampleFiles, reason: str, detail: str) -> Skip:
    if reason == "no_image" and kind_by_name(detail) in ("tar", "zip"):
        reason = "nested_archive"
    return Skip(group.key, reason, detail)


def to_sample(
    group: SampleFiles,
    read: Callable[[int], bytes],
    context: Context,
    decoder: Decoder,
    progress: float,
    label: int | str | None = None,
) -> Sample | Skip:
    """Reads a group's small files. `read` takes one of its positions. A given `label` stands before the files' own."""
    if group.problem:
        return _skip(group, *group.problem)
    sidecars = _Sidecars(group, read, context, decoder)
    try:
        meta, parsed = sidecars.metadata()
        caption = sidecars.caption(parsed)
        if label is None:
            label = sidecars.label(parsed)
    except Rejected as rejected:
        return Skip(group.key, rejected.reason, rejected.detail)
    pictures = [name for name in map(picture_name, context.view_files) if name in group.sidecars]
    positions = {MAIN: group.first} | {name: group.sidecars[name] for name in pictures}
    return Sample(
        key=group.key,
        images={name: functools.partial(read, position) for name, position in positions.items()},
        captions=as_captions(caption),
        label=label,
        url=fields.first_text(parsed, context.spec.url, fields.URL_NAMES) or "",
        meta=meta,
        fields=parsed,
        progress=progress,
        others=[suffix for suffix in group.sidecars if suffix not in pictures],
        has_namesake=group.has_namesake,
        texts=sidecars.texts,
        origins=sidecars.origins,
        remarks=group.remarks or {},
    )
