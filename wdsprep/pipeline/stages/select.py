"""Decides about each sample from its metadata and its images' headers, before the pixels are decoded."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator

import numpy as np

from wdsprep.errors import Rejected
from wdsprep.format.columns import Role
from wdsprep.images.decode import read_header
from wdsprep.images.geometry import choose_crop
from wdsprep.images.spec import View
from wdsprep.limits import exceeds
from wdsprep.pipeline.stages.items import Cut, Selected
from wdsprep.pipeline.stages.user_filters import check_user_filters
from wdsprep.pipeline.work import Work
from wdsprep.records import MAIN, Sample, Skip, Task, Unit
from wdsprep.sources.base import Context
from wdsprep.text import storable

_CROP_STREAM = 2  # 0 and 1 are the noise of a latent and of its mirror image


def _clean_caption(caption: str, work: Work) -> str:
    limits = work.recipe.limits
    if len(caption) > limits.caption_chars:
        raise Rejected("caption_too_long", exceeds(f"{len(caption):,}", limits, "caption_chars"))
    return storable(caption.strip() if work.recipe.source.strip else caption)


def _admit(sample: Sample, work: Work) -> Sample:
    """Applies all that can be decided without an image. Raises Rejected."""
    if work.join:
        sample = work.join.apply(sample)
    work.recipe.filter.check_fields(sample.fields)
    captions = [_clean_caption(caption, work) for caption in sample.captions]
    if work.recipe.filter.need_caption and not any(map(str.strip, captions)):
        raise Rejected("no_caption", f"found {', '.join([*sample.others, *sample.fields][:20]) or 'only the image'}")
    return dataclasses.replace(sample, captions=captions)


def _is_wanted(work: Work, sample: Sample) -> bool:
    try:
        _admit(sample, work)
    except Rejected:
        return False
    return True


def _lacks_what_is_stored(work: Work, sample: Sample) -> bool:
    """Whether it has no caption, or no label, although the dataset stores them."""
    has_joined_captions = bool(work.join and work.join.spec.caption)
    if work.stores(Role.CAPTION) and not has_joined_captions:
        return not sample.captions
    return work.stores(Role.LABEL) and sample.label is None


def reading_context(work: Work) -> Context:
    context = dataclasses.replace(work.context, is_wanted=functools.partial(_is_wanted, work))
    if work.is_a_look:  # its columns may be only candidates
        return context
    return dataclasses.replace(context, seems_incomplete=functools.partial(_lacks_what_is_stored, work))


def _cut(sample: Sample, view: View, unit: Unit, position: int, work: Work) -> Cut:
    if view.image not in sample.images:
        raise Rejected("no_image", f"it has no image for the view {view.name}")
    data = sample.images[view.image]()
    with work.handling(position):
        header = read_header(data, work.recipe.limits)
    if view.name == MAIN:
        work.recipe.filter.check_size(header.size)
    chance = 0.5
    if view.spec.crop == "random":
        chance = np.random.default_rng([*work.seed(unit, position), _CROP_STREAM]).random()
    crop = choose_crop(view.spec, header.size, chance)
    for encoder in work.encoders:
        if encoder.view == view and any(side % encoder.multiple for side in crop.size):
            raise Rejected("indivisible_size", f"{encoder.name} needs sides that divide by {encoder.multiple}")
    return Cut(data, header, crop)


def _select(sample: Sample, position: int, unit: Unit, work: Work) -> Selected:
    sample = _admit(sample, work)
    cuts = {view.name: _cut(sample, view, unit, position, work) for view in work.views}
    sizes = tuple(cut.crop.size for cut in cuts.values())
    if sample.stored:
        work.recipe.filter.check_size(sample.stored.original_size)
        sizes = (sample.stored.size, *sizes)
    if work.filters:
        with work.handling(position):
            check_user_filters(sample, cuts, unit, work)
    return Selected(position, dataclasses.replace(sample, fields={}), sizes, cuts)


def select(samples: Iterable[Sample | Skip], task: Task, work: Work) -> Iterator[Selected | Skip]:
    for position, sample in enumerate(samples):
        item: Selected | Skip
        try:
            if position in task.culprits:
                raise Rejected(*task.culprits[position])
            item = sample if isinstance(sample, Skip) else _select(sample, position, task.unit, work)
        except Rejected as rejected:
            item = Skip(sample.key, rejected.reason, rejected.detail)
        yield item
