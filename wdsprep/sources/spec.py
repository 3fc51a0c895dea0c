"""The recipe's `source` section, and what every kind of source is given and gives back."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from wdsprep.errors import OUR_OWN_FAULTS, NotDamage, Unreachable
from wdsprep.limits import Limits
from wdsprep.records import Sample, Spec, Unit
from wdsprep.storage.files import File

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

    @model_validator(mode="after")
    def _consistent(self) -> "DownloadSpec":
        needs_decoding = ("image_size", "min_image_size", "max_image_area", "max_aspect_ratio", "bbox_col")
        for name in needs_decoding if self.resize_mode is None else ():
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} does nothing without resize_mode; set that too, to keep_ratio or 'no'")
        if self.bbox_col and self.skip_reencode:
            raise ValueError("with skip_reencode, img2dataset stores images unblurred; leave it out with bbox_col")
        if self.encode_format == "png" and self.encode_quality > 9:
            raise ValueError("for png, encode_quality is the compression level, 0 to 9")
        return self


PACING = {"thread_count", "timeout", "retries"}  # download options that a later run may change


class CocoSpec(Spec):
    member: str | None = None
    folder: Annotated[str, AfterValidator(lambda path: os.path.abspath(os.path.expanduser(path)))] | None = None
    captions: Literal["first", "all"] = "first"
    shuffle: NonNegativeInt | None = None


class SourceSpec(Spec):
    kind: Literal["tar", "shards", "folder", "zip", "parquet", "urls", "coco"] | None = None
    image: str | None = None
    caption: str | None = None
    url: str | None = None
    label: str | None = None
    strip: bool = True
    store_captions: bool | None = None
    store_labels: bool | None = None
    class_folders: Literal[True, False, "unless-zip"] = True
    unit_size: PositiveInt | None = None
    rows: PositiveInt | None = None
    download: DownloadSpec = DownloadSpec()
    coco: CocoSpec = CocoSpec()

    def spans(self, count: int) -> list[tuple[int, int]]:
        """`count` samples, cut into units: enough to keep many workers busy, and no more."""
        size = self.unit_size or (250 if count <= 25_000 else 1000 if count <= 1_000_000 else 10_000)
        return [(start, min(start + size, count)) for start in range(0, count, size)]


@dataclass(frozen=True, slots=True)
class Context:
    spec: SourceSpec
    limits: Limits
    out: str = ""
    raw: str = ""
    accept_damaged: bool = False
    failed_before: bool = False  # the unit has, in an earlier run
    looking: bool = False  # only at a few samples, so nothing is given up for good
    prepared: bool = False  # the sources are datasets of wdsprep's own
    random_access: bool = False  # set when a unit is read again after `ReadAgain`
    wanted: Callable[[Sample], bool] | None = None  # lets a source spare the download of a sample to be skipped

    def accepts(self, error: Exception) -> bool:
        """Whether the rest of a unit is given up for this. One bad hour of a network or a disk is not enough."""
        if isinstance(error, NotDamage) or getattr(error, "errno", None) in OUR_OWN_FAULTS:
            return False
        may_pass = isinstance(error, Unreachable | OSError)
        return self.accept_damaged and (self.failed_before or self.looking or not may_pass)


@dataclass(frozen=True, slots=True)
class Tree:
    """The files under a folder, by relative name. Local ones are only looked at when they are needed."""

    root: File
    files: Mapping[str, File | None]

    def file(self, name: str) -> File:
        return self.files[name] or File.local(f"{self.root.location}/{name}")


@dataclass(slots=True)
class Listing:
    """What the sources of one call hold."""

    warn: Callable[[str], None]
    planned: Mapping[str, Sequence[Unit]] = field(default_factory=dict)  # by source, from an earlier run
    files: int = 1  # how many were named
    rows: int | None = None  # how many more rows of URL lists are wanted
    units: list[Unit] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    numbered: bool = False  # whether a source gives its classes an order; else they are sorted
    captions: bool = False  # known to be there, without reading a sample
    labels: bool = False
