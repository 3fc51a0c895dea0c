"""All that a worker needs to know, and the members that it writes itself."""

import io
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from wdsprep.encoders.base import Encoder
from wdsprep.images.geometry import Crop
from wdsprep.recipe import Recipe
from wdsprep.records import Column, Sample, Size
from wdsprep.sources.join import Join
from wdsprep.sources.spec import Context
from wdsprep.text import storable


def _one() -> int:
    return 1


@dataclass(frozen=True)
class Work:
    recipe: Recipe
    encoders: Sequence[Encoder]
    context: Context
    batch_size: int
    captions: bool = True  # whether the dataset stores them
    labels: bool = True
    classes: Mapping[str, int] = field(default_factory=dict)
    copied: Sequence[str] = ()  # the members that are taken from a prepared dataset
    join: Join | None = None
    decode_threads: Callable[[], int] = _one  # asked before each batch
    exact_resize: bool = False

    @property
    def uses_pixels(self) -> bool:
        return bool(self.recipe.image.keep) or any(encoder.needs_pixels for encoder in self.encoders)


def image_member(recipe: Recipe) -> str | None:
    keep = recipe.image.keep
    return "png" if keep is True else keep or None


def all_columns(
    recipe: Recipe, encoders: Sequence[Encoder], copied: Sequence[Column] | None, captions: bool, labels: bool
) -> list[Column]:
    columns = list(copied or ())
    columns += [replace(c, info={"encoder": encoder.name, **c.info}) for encoder in encoders for c in encoder.columns()]
    columns += [Column(member, "image")] if copied is None and (member := image_member(recipe)) else []
    columns += [Column("txt", "text")] if captions else []
    columns += [Column("cls", "int")] if labels else []
    return [*columns, Column("json", "json")]


def json_member(source: str, sample: Sample, original: Size, crop: Crop) -> bytes:
    record = {
        "source": source,
        "source_key": storable(sample.key),
        "url": storable(sample.url),
        "width": original[0],
        "height": original[1],
        "crop": crop.source_box,
        "crop_top_left": crop.top_left,
        "size": crop.size,
        "meta": storable(sample.meta),
    }
    return json.dumps(record).encode()


def encode_image(pixels: np.ndarray, member: str) -> bytes:
    buffer = io.BytesIO()
    if member == "png":
        Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    else:
        Image.fromarray(pixels).save(buffer, "JPEG", quality=95, subsampling=0)
    return buffer.getvalue()
