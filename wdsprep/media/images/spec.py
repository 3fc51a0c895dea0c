"""The recipe's `image` section, the choice of an output size, and views."""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from wdsprep.errors import Rejected
from wdsprep.media.images import references
from wdsprep.media.video.spec import VideoSpec
from wdsprep.records import MAIN, Size, Spec


def _parse_size(value: Any) -> Any:
    if isinstance(value, str) and (match := re.fullmatch(r"\s*(\d+)\s*(?:[xX]\s*(\d+))?\s*", value)):
        return int(match[1]), int(match[2] or match[1])
    if isinstance(value, int) and not isinstance(value, bool):
        return value, value
    if isinstance(value, list | tuple) and len(value) == 2:
        return value
    raise ValueError("give a side such as 256, or a width and height such as 640x384")


_Side = Annotated[int, Field(gt=0, le=16384)]
_Level = Annotated[int, Field(ge=0, le=255)]
SizeField = Annotated[tuple[_Side, _Side], BeforeValidator(_parse_size)]
Background = tuple[_Level, _Level, _Level] | Literal["keep"]  # with `keep`, transparent pixels keep their colours
WHITE = 255, 255, 255
CropName = Literal["center", "resize-center", "random", "stretch", "wide", "adm", "none", "qwen", "kontext", "flux2"]
WITHOUT_BUCKETS = ("none", "wide", *references.RULES)  # these crops choose their own sizes
ENLARGING_RULES = "qwen", "kontext"
Frame = Literal["first", "middle"]
Resample = Literal["bicubic", "bilinear", "lanczos", "box"]


def parse_buckets(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return {"sizes": value}
    if value is True:
        return {}
    if value is False:
        return None
    return value


class BucketSpec(Spec):
    step: _Side = 64
    max_aspect: float = Field(default=4.0, ge=1)
    sizes: tuple[SizeField, ...] | None = Field(default=None, min_length=1)


class ImageSpec(Spec):
    size: SizeField = (256, 256)
    crop: CropName = "center"
    resample: Resample = "bicubic"
    buckets: Annotated[BucketSpec | None, BeforeValidator(parse_buckets)] = None
    upscale: bool = True
    flip: bool = False
    keep: Literal[False, True, "png", "jpg"] = False
    as_is: tuple[SizeField, ...] = ()
    background: Background = WHITE
    color: Literal["srgb", "ignore"] = "srgb"
    draft: bool = False

    @model_validator(mode="before")
    @classmethod
    def _small_photos_get_buckets(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("upscale") is False and fields.get("crop") not in WITHOUT_BUCKETS:
            return {"buckets": {}} | fields
        return fields

    @model_validator(mode="after")
    def _consistent(self) -> "ImageSpec":
        if not self.upscale and self.crop in ENLARGING_RULES:
            raise ValueError(f"crop {self.crop} enlarges as its pipeline does; use another crop, or leave upscale out")
        if self.buckets and self.crop in WITHOUT_BUCKETS:
            raise ValueError(f"crop {self.crop} does not go with buckets; use center or random")
        if self.crop == "wide" and self.size[0] < self.size[1]:
            raise ValueError("crop wide needs a size that is at least as wide as it is high, such as 512x384")
        if self.buckets and not self.buckets.sizes and not _bucket_sizes(self.size, self.buckets):
            raise ValueError(f"no bucket with sides in steps of {self.buckets.step} fits; lower buckets.step")
        return self

    @property
    def sizes(self) -> tuple[Size, ...]:
        """Every size that can come out; empty if any can."""
        if self.crop == "none" or self.crop in references.RULES:
            return ()
        if self.buckets:
            smaller = () if self.upscale else _smaller_sizes(self.size, self.buckets)
            return tuple(dict.fromkeys(_bucket_sizes(self.size, self.buckets) + smaller + self.as_is))
        own = self.size
        if self.crop == "wide":  # a band on a square
            own = (self.size[0], self.size[0])
        return tuple(dict.fromkeys((own, *self.as_is)))

    def output_size(self, source: Size) -> Size:
        """Raises Rejected."""
        if self.crop == "none" or source in self.as_is:
            return source
        if self.crop in references.RULES:
            return references.fit(self.crop, source, self.size).size
        sizes = _bucket_sizes(self.size, self.buckets) if self.buckets else self.sizes[:1]
        if self.upscale or self.crop == "wide":  # which never enlarges
            return _nearest(sizes, source)
        if self.buckets and not self.buckets.sizes:
            sizes = (_shrunk(_nearest(sizes, source), source, self.buckets),)
        fitting = [size for size in sizes if 0 < size[0] <= source[0] and 0 < size[1] <= source[1]]
        if not fitting:
            raise Rejected("too_small", f"{source[0]}x{source[1]} fills none of the sizes, and upscale is false")
        return _nearest(fitting, source)


def _nearest(sizes: Sequence[Size], source: Size) -> Size:
    """In its shape, and then in its area."""
    if len(sizes) == 1:
        return sizes[0]
    aspect = source[0] / source[1]
    return min(
        sizes,
        key=lambda size: (
            round(abs(math.log(size[0] / size[1] / aspect)), 9),
            abs(math.log(size[0] * size[1] / (source[0] * source[1]))),
        ),
    )


def _shrunk(bucket: Size, source: Size, spec: BucketSpec) -> Size:
    """The bucket, with each side cut down to the whole steps that the source has."""
    width, height = (min(side, own // spec.step * spec.step) for side, own in zip(bucket, source, strict=True))
    longest = int(min(width, height) * spec.max_aspect) // spec.step * spec.step
    return min(width, longest), min(height, longest)


def pixels_tensor(view: str) -> str:
    """The name of a view's pixels among a batch's tensors."""
    return "pixels" if view == MAIN else f"{view}/pixels"


@dataclass(frozen=True, slots=True)
class View:
    """How one of a sample's images becomes pixels."""

    name: str
    image: str  # which of the sample's images
    spec: ImageSpec
    is_aligned: bool = False  # its file is cut as if it were the main image
    store: str = "latent"
    max_stretch: float = 0.0  # how far an aligned file's aspect ratio may be from the main image's
    if_unaligned: ImageSpec | None = None  # how a file that differs more is cut. Without it, the sample is skipped.
    needs_file: bool = True  # a sample that lacks its file is skipped
    video: VideoSpec | None = None  # in a video dataset
    frame: Frame | None = None  # it shows only this one of a clip's frames

    @property
    def has_time(self) -> bool:
        """Whether a batch's pixels are [B, T, H, W, 3], and not [B, H, W, 3]."""
        return bool(self.video) and not self.frame

    def at(self, frame: Frame | None) -> "View":
        """For an encoder that sees only that frame of a clip."""
        return dataclasses.replace(self, frame=frame) if self.video else self

    def place_in(self, frames: int) -> int:
        """Of the one frame that it shows, in a clip of that length."""
        return 0 if self.frame == "first" else frames // 2

    def samples_for(self, batch_size: int, frames: int) -> int:
        """A batch size counts clips of the longest length. This many shorter ones have as many voxels."""
        return batch_size * max(1, self.video.longest // frames) if self.video else batch_size

    @property
    def is_optional(self) -> bool:
        """Whether a stored sample may be without it. One that has no mask gets weights of 1."""
        return not self.needs_file and self.store != "weights"

    @property
    def sizes(self) -> tuple[Size, ...]:
        """Every size that can come out; empty if any can."""
        if not self.if_unaligned:
            return self.spec.sizes
        aligned, own = self.spec.sizes, self.if_unaligned.sizes
        return tuple(dict.fromkeys(aligned + own)) if aligned and own else ()

    @property
    def section(self) -> str:
        """Its path in the recipe."""
        return "image" if self.name == MAIN else f"views.{self.name}"

    @property
    def tensor(self) -> str:
        return pixels_tensor(self.name) + (f"/{self.frame}" if self.frame else "")


@functools.cache
def _bucket_sizes(size: Size, spec: BucketSpec) -> tuple[Size, ...]:
    """For each short side, the longest long side within the area; both ways round."""
    if spec.sizes:
        return spec.sizes
    area = size[0] * size[1]
    shorts = range(spec.step, math.isqrt(area) + 1, spec.step)
    pairs = [(short, area // short // spec.step * spec.step) for short in shorts]
    pairs = [(short, long) for short, long in pairs if long / short <= spec.max_aspect]
    if shorts:
        pairs.append((shorts[-1], shorts[-1]))
    return tuple(sorted({*pairs, *((long, short) for short, long in pairs)}))


@functools.cache
def _smaller_sizes(size: Size, spec: BucketSpec) -> tuple[Size, ...]:
    """Those that a bucket can be shrunk to. A list of sizes is never added to."""
    if spec.sizes:
        return ()
    buckets = _bucket_sizes(size, spec)
    sources = {
        (width, height)
        for bucket in buckets
        for width in range(spec.step, bucket[0] + 1, spec.step)
        for height in range(spec.step, bucket[1] + 1, spec.step)
    }
    return tuple(sorted({_shrunk(source, source, spec) for source in sources}))
