"""The recipe's `source` section."""

import codecs
import functools
import os
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from wdsprep.records import Spec, picture_name
from wdsprep.sources.conventions import CAPTION_SUFFIXES
from wdsprep.sources.kinds import nameable_kinds
from wdsprep.sources.references import check_template, fields_in, picture_pattern, text_pattern
from wdsprep.sources.tags import TagSpec, parse_tags

_Filter = Literal["nearest", "linear", "bilinear", "cubic", "bicubic", "area", "lanczos", "lanczos4"]
_Hash = Literal["md5", "sha256", "sha512"]


class DownloadSpec(Spec):
    """img2dataset's own options, under its names. With no `resize_mode`, files are kept byte for byte."""

    resize_mode: Literal["no", "keep_ratio", "center_crop", "border", "keep_ratio_largest"] | None = None
    image_size: PositiveInt = 256
    resize_only_if_bigger: bool = False
    upscale_interpolation: _Filter = "lanczos"
    downscale_interpolation: _Filter = "area"
    encode_format: Literal["jpg", "png", "webp"] = "jpg"
    encode_quality: int = Field(default=95, ge=0, le=100)
    skip_reencode: bool = False
    min_image_size: NonNegativeInt = 0
    max_image_area: PositiveFloat | None = None
    max_aspect_ratio: PositiveFloat | None = None
    bbox_col: str | None = None
    extract_exif: bool = False
    compute_hash: _Hash | None = None
    verify_hash: tuple[str, _Hash] | None = None
    user_agent_token: str | None = None
    disallowed_header_directives: tuple[str, ...] = ("noai", "noimageai", "noindex", "noimageindex")
    thread_count: PositiveInt = 64
    timeout: PositiveFloat = 10
    retries: NonNegativeInt = 2
    private_hosts: bool = False  # wdsprep's own: lets a list lead to private and loopback addresses

    @model_validator(mode="after")
    def _consistent(self) -> "DownloadSpec":
        needs_decoding = ("image_size", "min_image_size", "max_image_area", "max_aspect_ratio", "bbox_col")
        for name in needs_decoding:
            is_set = getattr(self, name) != type(self).model_fields[name].default
            if is_set and self.resize_mode is None:
                raise ValueError(f"{name} does nothing without resize_mode; set that too, to keep_ratio or 'no'")
        if self.bbox_col and self.skip_reencode:
            raise ValueError("with skip_reencode, img2dataset stores images unblurred; leave it out with bbox_col")
        if self.encode_format == "png" and self.encode_quality > 9:
            raise ValueError("for png, encode_quality is the compression level, 0 to 9")
        return self


PACING = {"thread_count", "timeout", "retries", "private_hosts"}  # download options that a later run may change


def _as_names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value or ()


Names = Annotated[tuple[str, ...], BeforeValidator(_as_names)]
Reference = Annotated[str, Field(min_length=1), BeforeValidator(check_template)]
_LocalFolder = Annotated[str, AfterValidator(lambda path: os.path.abspath(os.path.expanduser(path)))]


class CocoSpec(Spec):
    member: str | None = None
    folder: _LocalFolder | None = None
    captions: Literal["first", "all"] = "first"
    shuffle: NonNegativeInt | None = None


def _known_kind(kind: str) -> str:
    if kind not in nameable_kinds():
        raise ValueError(f"choose one of {', '.join(nameable_kinds())}")
    return kind


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("name an encoding that Python knows, such as gbk, cp932, euc-kr or cp1251") from None
    return codecs.lookup(name).name


_MOST_CAPTIONS = 64
_CaptionNames = tuple[str, ...]
_CaptionCount = int


def _names_or_count(value: Any) -> Any:
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",")]
    is_count = type(value) is int and 0 < value <= _MOST_CAPTIONS
    are_names = isinstance(value, list | tuple) and all(name and isinstance(name, str) for name in value)
    if value is None or is_count or (are_names and 0 < len(value) <= _MOST_CAPTIONS):
        return value
    raise ValueError(f"give the captions' fields, such as [short, long], or a number from 1 to {_MOST_CAPTIONS}")


def _usual_unit_size(samples: int) -> int:
    """Small enough to keep many workers busy, and no smaller."""
    if samples <= 25_000:
        return 250
    if samples <= 1_000_000:
        return 1000
    return 10_000


@functools.lru_cache(16)
def _files_of(references: tuple[str | None, ...]) -> tuple[str, ...]:
    """A field's name may be a file's suffix too."""
    patterns = [x for x in references if x and text_pattern(x)]
    suffixes = [name.lower().lstrip(".") for name in fields_in(x for x in references if x not in patterns)]
    return (*map(picture_name, patterns), *suffixes)


class SourceSpec(Spec):
    kind: Annotated[str, AfterValidator(_known_kind)] | None = None
    image: Reference | None = None
    caption: Reference | None = None
    url: Reference | None = None
    label: Reference | None = None
    table: str | None = None
    samples: Literal["rows", "pictures"] = "rows"
    splits: Names = ()
    ignore: Names = ()
    folders: Annotated[tuple[_LocalFolder, ...], BeforeValidator(_as_names)] = ()
    repeats: bool | None = None
    strip: bool = True
    store_captions: bool | None = None
    store_labels: bool | None = None
    class_folders: Literal[True, False, "unless-zip", "always", "numbers", "sorted"] = True
    masks_are_samples: bool = False
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    captions: Annotated[_CaptionNames | _CaptionCount | None, BeforeValidator(_names_or_count)] = None
    caption_template: Annotated[str, BeforeValidator(check_template)] | None = None
    tags: Annotated[TagSpec | None, BeforeValidator(parse_tags)] = None
    unit_size: PositiveInt | None = None
    rows: PositiveInt | None = None
    download: DownloadSpec = DownloadSpec()
    coco: CocoSpec = CocoSpec()
    _further: tuple[str, ...] = PrivateAttr(())  # references that are resolved after a source has been read

    @model_validator(mode="after")
    def _one_way_to_captions(self) -> "SourceSpec":
        if self.caption and self.caption_names:
            raise ValueError("`caption` and `captions` both name fields; keep one")
        if self.captions and self.coco.captions == "all":
            raise ValueError(
                "`captions` gives one sample several captions, and coco.captions=all several samples; keep one"
            )
        if self.captions and self.store_captions is False:
            raise ValueError("the stored captions tell which ones are missing, so `captions` needs store_captions")
        if self.tags and self.store_captions is False:
            raise ValueError("the variants of `tags` are stored captions, so it needs store_captions")
        if self.caption_count > _MOST_CAPTIONS:
            raise ValueError(f"a sample can have up to {_MOST_CAPTIONS} captions; lower tags.variants")
        return self

    def deferring(self, references: Sequence[str], is_caption_deferred: bool) -> "SourceSpec":
        """A source then only reads what the references name. In place of a deferred caption, it gives its usual one."""
        spec = self.model_copy(update={"caption": None, "captions": None} if is_caption_deferred else {})
        spec._further = tuple(references)
        return spec

    @property
    def caption_names(self) -> tuple[str, ...]:
        return self.captions if isinstance(self.captions, tuple) else ()

    @property
    def own_caption_count(self) -> int:
        """How many of a sample's captions are read from its source."""
        return self.captions if isinstance(self.captions, int) else max(1, len(self.caption_names))

    @property
    def caption_count(self) -> int:
        """How many are stored. The first caption's variants follow the sample's own."""
        return self.own_caption_count + (self.tags.variants - 1 if self.tags else 0)

    @property
    def stored_captions(self) -> dict[str, Any]:
        """The fields that say which captions a sample has, without those that say where they were found."""
        fields: dict[str, Any] = {"tags": self.tags.model_dump()} if self.tags else {}
        return fields | ({"captions": self.own_caption_count} if self.own_caption_count > 1 else {})

    @property
    def classes(self) -> bool | str:
        """Which folders are classes."""
        return "always" if self.label == "{folder}" else self.class_folders

    @property
    def text_references(self) -> list[str]:
        return list(filter(None, (self.caption, *self.caption_names, self.label, self.url, *self._further)))

    @property
    def caption_files(self) -> tuple[str, ...]:
        """What the files that may hold captions are called in a sample."""
        return _files_of((self.caption, *self.caption_names)) or CAPTION_SUFFIXES

    @property
    def text_files(self) -> tuple[str, ...]:
        """The same for all files that a reference names."""
        captions = self.caption, *self.caption_names, self.caption_template
        return _files_of((*captions, self.label or "cls", self.url, *self._further))

    def ignores(self, path: str, videos: bool) -> bool:
        patterns = filter(None, (picture_pattern(x, videos) for x in self.ignore))
        in_a_folder = any(f"/{x}" in f"/{path}" for x in self.ignore if x.endswith("/"))
        return in_a_folder or path in self.ignore or any(pattern.stem(path) for pattern in patterns)

    def samples_per_unit(self, count: int) -> int:
        return self.unit_size or _usual_unit_size(count)

    def spans(self, count: int) -> list[tuple[int, int]]:
        """`count` samples, cut into units."""
        size = self.samples_per_unit(count)
        return [(start, min(start + size, count)) for start in range(0, count, size)]
