"""Decides about a sample from its metadata and its image's header, before any pixel is decoded."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np

from wdsprep.errors import Rejected
from wdsprep.images.decode import Header, read_header
from wdsprep.images.geometry import Crop, choose_crop
from wdsprep.limits import exceeds
from wdsprep.pipeline.work import Work
from wdsprep.records import Sample
from wdsprep.sources.spec import Context
from wdsprep.text import storable

_CROP_STREAM = 2  # 0 and 1 are the noise of a latent and of its mirror image


@dataclass(frozen=True, slots=True)
class Chosen:
    """A sample that waits for its batch to fill, with its image still compressed."""

    position: int
    sample: Sample
    data: bytes
    header: Header
    crop: Crop


def _caption(sample: Sample, work: Work) -> str | None:
    caption, recipe = sample.caption, work.recipe
    if caption is not None:
        if len(caption) > recipe.limits.caption_chars:
            raise Rejected("caption_too_long", exceeds(f"{len(caption):,}", recipe.limits, "caption_chars"))
        caption = storable(caption.strip() if recipe.source.strip else caption)
    if recipe.filter.need_caption and not (caption and caption.strip()):
        raise Rejected("no_caption", f"found {', '.join([*sample.others, *sample.fields][:20]) or 'only the image'}")
    return caption


def _admit(sample: Sample, work: Work) -> Sample:
    """All that can be decided without the image."""
    if work.join:
        sample = work.join.apply(sample)
    work.recipe.filter.check_fields(sample.fields)
    return dataclasses.replace(sample, caption=_caption(sample, work), fields={})


def _is_wanted(work: Work, sample: Sample) -> bool:
    try:
        _admit(sample, work)
    except Rejected:
        return False
    return True


def reading_context(work: Work) -> Context:
    return dataclasses.replace(work.context, wanted=functools.partial(_is_wanted, work))


def select(sample: Sample, unit: int, position: int, work: Work) -> Chosen:
    """Raises Rejected."""
    recipe, sample = work.recipe, _admit(sample, work)
    if sample.copied is not None:
        original, size = sample.sizes
        recipe.filter.check_size(original)
        return Chosen(
            position, sample, b"", Header(original, 1, False, "", None), Crop((0, 0, *original), size, (0, 0, *size))
        )
    data = sample.image()
    header = read_header(data, recipe.limits)
    recipe.filter.check_size(header.size)
    chance = 0.5
    if recipe.image.crop == "random":
        chance = np.random.default_rng([recipe.seed, unit, position, _CROP_STREAM]).random()
    crop = choose_crop(recipe.image, header.size, chance)
    for encoder in work.encoders:
        if crop.size[0] % encoder.multiple or crop.size[1] % encoder.multiple:
            raise Rejected("indivisible_size", f"{encoder.name} needs sides that divide by {encoder.multiple}")
    return Chosen(position, sample, data, header, crop)
