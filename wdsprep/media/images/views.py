"""The recipe's `views`: more pictures of a sample, beside its main one."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, StringConstraints, ValidationError, model_validator

from wdsprep.media.images.spec import (
    Background,
    BucketSpec,
    CropName,
    ImageSpec,
    Resample,
    SizeField,
    View,
    parse_buckets,
)
from wdsprep.records import MAIN, Spec, picture_name

_OWN_FIELDS = {"file", "aligned", "store"}


def _buckets_or_false(value: Any) -> Any:
    return value if value is False else parse_buckets(value)


class ViewSpec(Spec):
    """A field of `image` that is None here is as it is there."""

    file: Annotated[str, StringConstraints(min_length=1)] | None = None
    aligned: bool = True
    store: Literal["latent", "weights", "pixels"] = "latent"
    size: SizeField | None = None
    crop: CropName | None = None
    resample: Resample | None = None
    buckets: Annotated[BucketSpec | Literal[False] | None, BeforeValidator(_buckets_or_false)] = None
    flip: bool | None = None
    keep: Literal[False, True, "png", "jpg"] = False
    as_is: tuple[SizeField, ...] | None = None
    background: Background | None = None
    color: Literal["srgb", "ignore"] | None = None
    draft: bool | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "ViewSpec":
        if self.store == "weights" and (self.keep or not self.aligned):
            raise ValueError("weights lie on the main latent, so leave `aligned` and `keep` out")
        return self

    def _image_spec(self, main: ImageSpec) -> ImageSpec:
        inherited = main.model_dump()
        if self.file and not self.aligned:  # it has one size, unless it asks for buckets
            inherited |= {"buckets": None, "as_is": ()}
        elif self.size and self.buckets is None and main.buckets and main.buckets.sizes:
            raise ValueError("image.buckets lists its sizes, so a view of another size needs `buckets` of its own")
        own = self.model_dump(exclude=_OWN_FIELDS, exclude_none=True)
        if self.store == "pixels":
            own["keep"] = self.keep or True
        try:
            return ImageSpec.model_validate(inherited | own)
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None

    def as_view(self, name: str, main: ImageSpec) -> View:
        """Raises ValueError if it does not go with the main image's settings."""
        spec, is_aligned = self._image_spec(main), bool(self.file) and self.aligned
        if is_aligned and (spec.crop, spec.flip) != (main.crop, main.flip):
            raise ValueError("an aligned view has the main image's `crop` and `flip`; set its `aligned` to false")
        image = picture_name(self.file) if self.file else MAIN
        return View(name, image, spec, is_aligned, self.store)
