"""The recipe's `views`: more pictures of a sample, beside its main one."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StringConstraints, ValidationError, model_validator

from wdsprep.media.images.spec import (
    ENLARGING_RULES,
    WHITE,
    WITHOUT_BUCKETS,
    Background,
    BucketSpec,
    CropName,
    ImageSpec,
    Resample,
    SizeField,
    View,
    parse_buckets,
)
from wdsprep.records import MAIN, Size, Spec, picture_name

USUAL_STRETCH = 0.05
_OWN_FIELDS = {"file", "aligned", "max_stretch", "optional", "store"}
_STEPS = 64, 32, 16, 8
_STEPS_IN_A_SIDE = 8


def _buckets_or_false(value: Any) -> Any:
    return value if value is False else parse_buckets(value)


def _usual_buckets(size: Size) -> BucketSpec | None:
    """Fine enough to follow a picture's shape, and coarse enough for any model that suits this size."""
    side = math.isqrt(math.prod(size))
    step = next((step for step in _STEPS if step * _STEPS_IN_A_SIDE <= side), _STEPS[-1])
    return BucketSpec(step=step) if step <= side else None


def follows_main_size(view: Mapping[str, Any]) -> bool:
    """Whether a view with these fields is a mask or another picture that may be cut just as the main image is."""
    is_another = view.get("file") or view.get("store") == "weights"
    return bool(is_another) and not view.get("size") and view.get("aligned") is not False


class ViewSpec(Spec):
    """A field of `image` that is None here is as it is there."""

    file: Annotated[str, StringConstraints(min_length=1)] | None = None
    aligned: bool | None = None  # None aligns each file that has the main image's shape
    max_stretch: float = Field(default=USUAL_STRETCH, ge=0, le=1)
    optional: bool | None = None  # None is true for a mask
    store: Literal["latent", "weights", "pixels"] = "latent"
    size: SizeField | None = None
    crop: CropName | None = None
    resample: Resample | None = None
    buckets: Annotated[BucketSpec | Literal[False] | None, BeforeValidator(_buckets_or_false)] = None
    upscale: bool | None = None
    flip: bool | None = None
    keep: Literal[False, True, "png", "jpg"] = False
    as_is: tuple[SizeField, ...] | None = None
    background: Background | None = None
    color: Literal["srgb", "ignore"] | None = None
    draft: bool | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "ViewSpec":
        if self.store == "weights" and (self.keep or self.aligned is False):
            raise ValueError("weights lie on the main latent, so leave `aligned` and `keep` out")
        if self.optional and not self.file:
            raise ValueError("only a view with a `file` can be `optional`, since every sample has the main image")
        return self

    @property
    def is_alpha_mask(self) -> bool:
        return self.store == "weights" and not self.file

    def _image_spec(self, main: ImageSpec, **changes: Any) -> ImageSpec:
        inherited = main.model_dump()
        if self.file and main.background == "keep":  # only the main image's alpha is a mask
            inherited["background"] = WHITE
        if changes.get("crop", self.crop) in ENLARGING_RULES:  # a control has the size that its pipeline gives it
            inherited["upscale"] = True
        own = self.model_dump(exclude=_OWN_FIELDS, exclude_none=True)
        if self.store == "pixels":
            own["keep"] = self.keep or True
        try:
            return ImageSpec.model_validate(inherited | own | changes)
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None

    def _on_its_own(self, main: ImageSpec) -> ImageSpec:
        """For a file that is not cut as the main image is. Unless `buckets` is false, it keeps its aspect ratio."""
        crop, buckets = self.crop or main.crop, self.buckets
        if buckets is None and crop == "wide" and not self.crop:
            crop = "center"
        if buckets is None and crop not in WITHOUT_BUCKETS:
            has_main_size = self.size in (None, main.size)
            buckets = main.buckets if main.buckets and has_main_size else _usual_buckets(self.size or main.size)
        return self._image_spec(main, crop=crop, buckets=buckets, as_is=self.as_is or ())

    def _as_the_main_image(self, main: ImageSpec) -> ImageSpec:
        changes: dict[str, Any] = {}
        if self._has_two_ways and self.crop not in (None, main.crop):  # that is for the files that are not aligned
            changes = {"crop": main.crop, "buckets": main.buckets}
        if self.size and (changes or self.buckets is None) and main.buckets and main.buckets.sizes:
            raise ValueError("image.buckets lists its sizes, so a view of another size needs `buckets` of its own")
        spec = self._image_spec(main, **changes)
        if self.file and (spec.crop, spec.flip) != (main.crop, main.flip):
            raise ValueError("an aligned view has the main image's `crop` and `flip`; set its `aligned` to false")
        return spec

    @property
    def _has_two_ways(self) -> bool:
        """Whether each file's shape decides if it is aligned."""
        return bool(self.file) and self.aligned is None and self.store != "weights"

    def as_view(self, name: str, main: ImageSpec) -> View:
        """Raises ValueError if it does not go with the main image's settings."""
        if not self.file:
            return View(name, MAIN, self._as_the_main_image(main), store=self.store)
        is_optional = self.store == "weights" if self.optional is None else self.optional
        image = picture_name(self.file)
        if self.aligned is False:
            return View(name, image, self._on_its_own(main), store=self.store, needs_file=not is_optional)
        return View(
            name,
            image,
            self._as_the_main_image(main),
            is_aligned=True,
            store=self.store,
            max_stretch=self.max_stretch,
            if_unaligned=self._on_its_own(main) if self._has_two_ways else None,
            needs_file=not is_optional,
        )
