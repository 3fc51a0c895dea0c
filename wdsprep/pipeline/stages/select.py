"""Decides about each sample from its metadata and its images' headers, before the pixels are decoded."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator

from wdsprep.dataset.columns import Role
from wdsprep.errors import Rejected
from wdsprep.pipeline.stages.captions import settle_captions
from wdsprep.pipeline.stages.cuts import cut_views
from wdsprep.pipeline.stages.items import Selected
from wdsprep.pipeline.stages.user_filters import check_user_filters
from wdsprep.pipeline.work import Work
from wdsprep.records import Sample, Skip, Task, Unit
from wdsprep.sources.base import Context


def _admit(sample: Sample, unit: Unit, work: Work) -> Sample:
    """Applies all that can be decided without an image. Raises Rejected."""
    if work.join:
        sample = work.join.apply(sample, sample.stored.record["source"] if sample.stored else unit.source)
    work.recipe.filter.check_fields(sample.fields, work.context.corrects)
    return dataclasses.replace(sample, captions=settle_captions(sample, unit, work))


def _is_wanted(work: Work, unit: Unit, sample: Sample) -> bool:
    try:
        _admit(sample, unit, work)
    except Rejected:
        return False
    return True


def _lacks_what_is_stored(work: Work, sample: Sample) -> bool:
    """Whether it has no caption, no label or no picture for a view, although the dataset stores them."""
    source = work.recipe.source
    if len(sample.images) <= len(work.context.view_files):
        return True
    has_other_captions = (work.join and work.join.spec.caption) or source.caption_names or source.caption_template
    if work.stores(Role.CAPTION) and not has_other_captions:
        return not sample.captions
    return work.stores(Role.LABEL) and sample.label is None


def reading_context(work: Work, unit: Unit) -> Context:
    context = dataclasses.replace(work.context, is_wanted=functools.partial(_is_wanted, work, unit))
    if work.is_a_look:  # its columns may be only candidates
        return context
    return dataclasses.replace(context, seems_incomplete=functools.partial(_lacks_what_is_stored, work))


def _select(sample: Sample, position: int, unit: Unit, work: Work) -> Selected:
    sample = _admit(sample, unit, work)
    with work.handling(position):
        for encoder in work.encoders:
            for caption in sample.captions:
                encoder.check_caption(caption)
    cuts = cut_views(sample, unit, position, work)
    sizes = tuple(cut.crop.size for cut in cuts.values())
    if sample.stored:
        work.recipe.filter.check_size(sample.stored.original_size)
    if sample.stored and not work.computes(Role.RECORD):
        sizes = (sample.stored.size, *sizes)
    if work.filters:
        with work.handling(position):
            check_user_filters(sample, cuts, unit, work)
    return Selected(position, dataclasses.replace(sample, fields={}), sizes, cuts)


def select(samples: Iterable[Sample | Skip], task: Task, work: Work) -> Iterator[Selected | Skip]:
    for position, sample in enumerate(samples):
        item: Selected | Skip
        if isinstance(sample, Sample) and sample.position is not None:
            position = sample.position
        try:
            if position in task.culprits:
                raise Rejected(*task.culprits[position])
            item = sample if isinstance(sample, Skip) else _select(sample, position, task.unit, work)
        except Rejected as rejected:
            item = Skip(sample.key, rejected.reason, rejected.detail)
        yield item
