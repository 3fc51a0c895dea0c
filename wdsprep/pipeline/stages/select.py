"""Decides about each sample from its metadata and its images' headers, before the pixels are decoded."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator

from wdsprep.dataset import keys
from wdsprep.dataset.columns import Role
from wdsprep.dataset.fields import Fields, parse_metadata
from wdsprep.dataset.migrations import places
from wdsprep.dataset.view_sizes import NO_SIZE
from wdsprep.errors import Rejected
from wdsprep.pipeline.stages import conditions, dropped
from wdsprep.pipeline.stages.captions import own_captions, settle_captions, with_tag_variants
from wdsprep.pipeline.stages.cuts import cut_views
from wdsprep.pipeline.stages.generated import TO_COME, recall, with_generated
from wdsprep.pipeline.stages.items import Generated, Naming, Selected, StandIn
from wdsprep.pipeline.stages.user_filters import check_user_filters
from wdsprep.pipeline.stored_join import join_stored
from wdsprep.pipeline.work import Work
from wdsprep.records import MAIN, Sample, Skip, Task, Unit
from wdsprep.sources.base import Context
from wdsprep.sources.choosing import choose_from_joined
from wdsprep.sources.selection.join import Join
from wdsprep.storage.addresses import without_credentials
from wdsprep.text import storable


def _joined(sample: Sample, unit: Unit, join: Join) -> Sample:
    if not sample.earlier:
        return join.apply(sample, unit.source)
    record = sample.earlier.record
    row = join_stored(join, Fields(sample.earlier.fields, {}, parse_metadata(record)), record.get("first_key", ""))
    if len(row.captions) == 1:  # one cell replaces only the first of several captions
        return sample.replace(joined=row.joined, captions=[*row.captions, *sample.captions[1:]])
    return sample.replace(joined=row.joined, captions=row.captions or sample.captions)


def _awaits_a_caption(sample: Sample) -> bool:
    return any(TO_COME in caption for caption in sample.captions)


def _settled(sample: Sample, unit: Unit, work: Work) -> tuple[Sample, list[str] | None]:
    settled = sample.replace(captions=settle_captions(sample, unit, work))
    if not (work.captioners and _awaits_a_caption(settled)):
        conditions.check_captions(settled, work)
    return settled, own_captions(sample, work)


def _admit(sample: Sample, unit: Unit, work: Work) -> tuple[Sample, list[str] | None]:
    """Applies all that can be decided without an image. Also gives the `own_captions`. Raises Rejected."""
    dropped.check_row(sample, unit, work)
    if work.join:
        sample = choose_from_joined(_joined(sample, unit, work.join), work.context)
    conditions.check_row(sample, unit, work)
    if work.recipe.captioners:  # their texts go by the KEY, which takes the file
        return sample, None
    return _settled(sample, unit, work)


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
    has_other_captions = work.may_join_captions or source.caption_names or source.caption_template
    if work.stores(Role.CAPTION) and not has_other_captions:
        return not sample.captions
    return work.stores(Role.LABEL) and sample.label is None


def reading_context(work: Work, unit: Unit) -> Context:
    context = dataclasses.replace(work.context, is_wanted=functools.partial(_is_wanted, work, unit))
    if work.is_a_look:  # its columns may be only candidates
        return context
    return dataclasses.replace(context, seems_incomplete=functools.partial(_lacks_what_is_stored, work))


def _named(sample: Sample, position: int, repeat: int, unit: Unit, work: Work) -> tuple[Sample, Naming]:
    """Reads the main file, which the sample then holds. Raises Rejected."""
    if sample.earlier:
        return sample, Naming(sample.earlier.tag, "", 0, (work.recipe.seed, *keys.seed_of(sample.earlier.drawn_for)))
    file = sample.images[MAIN].held()
    sha256 = file.sha256()
    key = places.key_of(unit, position)
    key = key or keys.of_sample(unit.source, unit.namesake, storable(sample.key), repeat, sha256)
    sample = sample.replace(images={**sample.images, MAIN: file})
    return sample, Naming(key, sha256, repeat, (work.recipe.seed, *keys.seed_of(key)))


def _select(sample: Sample, position: int, repeat: int, unit: Unit, work: Work) -> Selected:
    sample, source_captions = _admit(sample, unit, work)
    sample, naming = _named(sample, position, repeat, unit, work)
    sample = dropped.check_files(sample, naming, work)
    generated, stand_in = dict[str, Generated](), StandIn()
    if work.recipe.captioners:
        generated, texts = recall(sample, naming, unit, work)
        conditions.check_generated(generated, work)
        sample, stand_in = with_generated(sample, texts, work)
        sample, source_captions = _settled(sample, unit, work)
    sample = with_tag_variants(sample, naming.seed, work)
    with work.handling(position):
        for encoder in work.encoders:
            for caption in sample.captions:
                encoder.check_caption(caption)
    cuts = cut_views(sample, naming.seed, position, work)
    conditions.check_file(sample, naming, cuts, work)
    sizes = tuple(cuts[view.name].crop.size if view.name in cuts else NO_SIZE for view in work.views)
    if sample.earlier and work.keeps_the_cut:
        sizes = (tuple(sample.earlier.record["size"]), *sizes)
    if work.filters and not _awaits_a_caption(sample):
        with work.handling(position):
            check_user_filters(sample, cuts, unit, work)
    return Selected(
        position,
        sample.replace(fields={}),
        naming,
        source_captions,
        sizes,
        cuts,
        generated=generated,
        stand_in=stand_in,
    )


def select(samples: Iterable[Sample | Skip], task: Task, work: Work) -> Iterator[Selected | Skip]:
    for position, (sample, repeat) in enumerate(keys.with_repeats(samples)):
        item: Selected | Skip
        try:
            if position in task.culprits:
                raise Rejected(*task.culprits[position])
            item = sample if isinstance(sample, Skip) else _select(sample, position, repeat, task.unit, work)
        except Rejected as rejected:
            item = Skip.of(sample, rejected)
        if isinstance(item, Skip):
            item = dropped.nameless(dataclasses.replace(item, detail=without_credentials(item.detail)), task.unit, work)
        yield item
