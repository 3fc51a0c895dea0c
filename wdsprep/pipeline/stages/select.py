"""Decides about each sample from its metadata and its files' headers, before a picture's pixels are decoded.

A row with a video gives a sample for each of its clips, which clips.py takes.
"""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Iterator

from wdsprep.dataset import keys
from wdsprep.dataset.columns import Role
from wdsprep.dataset.fields import Fields, parse_metadata
from wdsprep.dataset.migrations import places
from wdsprep.dataset.view_sizes import NO_SIZE
from wdsprep.errors import Rejected
from wdsprep.pipeline.stages import conditions, dropped
from wdsprep.pipeline.stages.captions import own_captions, settle_captions, with_tag_variants
from wdsprep.pipeline.stages.clips import Take, seconds_ahead, seconds_to_choose_from, takes
from wdsprep.pipeline.stages.cuts import plan_cuts
from wdsprep.pipeline.stages.files import Films
from wdsprep.pipeline.stages.generated import TO_COME, recall, with_generated
from wdsprep.pipeline.stages.items import Generated, Naming, Quota, Selected, StandIn
from wdsprep.pipeline.stages.user_filters import check_user_filters
from wdsprep.pipeline.stored_join import in_its_span, join_stored
from wdsprep.pipeline.work import Work
from wdsprep.records import (
    MAIN,
    WHOLE_VIDEO,
    Clip,
    Sample,
    Shape,
    Skip,
    Task,
    Unit,
    shape_in,
    shape_of,
    sharing_progress,
)
from wdsprep.sources.base import Context
from wdsprep.sources.choosing import choose_from_joined
from wdsprep.sources.references import template_fields
from wdsprep.sources.selection.join import Join
from wdsprep.sources.spans import with_spans
from wdsprep.storage.addresses import without_credentials
from wdsprep.text import storable


def _joined(sample: Sample, unit: Unit, join: Join, context: Context) -> Sample:
    if not sample.earlier:
        return join.apply(sample, unit.source)
    record = sample.earlier.record
    fields = Fields(sample.earlier.fields, {}, parse_metadata(record))
    row = join_stored(join, fields, record.get("first_key", ""), context)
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


def _takes_captions_from_fields(work: Work) -> bool:
    source = work.recipe.source
    return bool(source.caption or source.caption_names or set(template_fields(source.caption_template)) - {"caption"})


def _spans(row: Sample, unit: Unit, work: Work) -> list[Sample]:
    """The row with its joined cells, once for each span of a video that it names. Raises Rejected."""
    dropped.check_row(row, unit, work)
    if work.join:
        row = choose_from_joined(_joined(row, unit, work.join, work.context), work.context)
    elif row.earlier and _takes_captions_from_fields(work):
        row = in_its_span(row, row.earlier.fields, work.context)
    return with_spans(row, work.recipe.video, work.context) if work.recipe.video else [row]


def _admit(sample: Sample, unit: Unit, work: Work) -> tuple[Sample, list[str] | None]:
    """Applies all else that can be decided without an image. Also gives the `own_captions`. Raises Rejected."""
    conditions.check_row(sample, unit, work)
    if work.recipe.captioners:  # their texts go by the KEY, which takes the file
        return sample, None
    return _settled(sample, unit, work)


def _is_wanted(work: Work, unit: Unit, row: Sample) -> bool:
    with contextlib.suppress(Rejected):
        for sample in _spans(row, unit, work):
            with contextlib.suppress(Rejected):
                return bool(_admit(sample, unit, work))
    return False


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


class _Row:
    """Gives the samples of one row of a source: one for a picture, and one for each clip of a video."""

    def __init__(self, position: int, repeat: int, unit: Unit, work: Work, films: Films) -> None:
        self._position, self._repeat, self._unit, self._work, self._films = position, repeat, unit, work, films
        self._clips = Counter[Clip]()

    def _named(self, sample: Sample) -> tuple[Sample, Naming]:
        """Reads the main file, which the sample then holds. Raises Rejected."""
        unit, seed = self._unit, self._work.recipe.seed
        if sample.earlier:
            return sample, Naming(sample.earlier.tag, "", 0, (seed, *keys.seed_of(sample.earlier.drawn_for)))
        file = sample.images[MAIN].held()
        sha256 = file.sha256()
        key = places.key_of(unit, self._position)
        key = key or keys.of_sample(unit.source, unit.namesake, storable(sample.key), self._repeat, sha256)
        sample = sample.replace(images={**sample.images, MAIN: file})
        return sample, Naming(key, sha256, self._repeat, (seed, *keys.seed_of(key)))

    def _of_clip(self, naming: Naming, clip: Clip) -> Naming:
        key = keys.of_clip(naming.key, clip, self._clips[clip])
        self._clips[clip] += 1
        return dataclasses.replace(naming, key=key, seed=(self._work.recipe.seed, *keys.seed_of(key)))

    def _selected(self, sample: Sample, source_captions: list[str] | None, naming: Naming, take: Take) -> Selected:
        """Applies all that needs the KEY or the headers. Raises Rejected."""
        unit, work, generated, stand_in = self._unit, self._work, dict[str, Generated](), StandIn()
        dropped.check_key(sample, naming, work)
        if work.recipe.captioners:
            generated, texts = recall(sample, naming, bool(take.clip), unit, work)
            conditions.check_generated(generated, work)
            sample, stand_in = with_generated(sample, texts, work)
            sample, source_captions = _settled(sample, unit, work)
        sample = with_tag_variants(sample, naming.seed, work)
        with work.handling(self._position):
            for encoder in work.encoders:
                for caption in sample.captions:
                    encoder.check_caption(caption)
        conditions.check_file(sample, naming, take.cuts, take.clip, work)
        if work.filters and not _awaits_a_caption(sample):
            with work.handling(self._position):
                check_user_filters(sample, take.cuts, unit, work)
        return Selected(
            self._position,
            sample.replace(fields={}, images={}, find=None),  # a waiting clip must not hold its whole video
            naming,
            source_captions,
            _shapes(sample, take, work),
            take.cuts,
            generated=generated,
            stand_in=stand_in,
            clip=take.clip,
            number=self._clips.total(),
        )

    def _of_span(self, sample: Sample, begun: float) -> Iterator[Selected | Skip]:
        """The unit's progress was `begun` before it. Raises Rejected before it gives anything."""
        sample, source_captions = _admit(sample, self._unit, self._work)
        sample, naming = self._named(sample)
        sample = dropped.check_files(sample, naming, self._work)
        planned = plan_cuts(sample, naming.seed, self._position, self._work, self._films)
        footage = uncounted = seconds_to_choose_from(sample, planned)
        for take in takes(sample, planned, self._position, self._work):
            item: Selected | Skip
            try:
                if isinstance(take, Rejected):
                    raise take
                own = self._of_clip(naming, take.clip) if take.clip and not sample.earlier else naming
                item = self._selected(sample, source_captions, own, take)
                if ahead := seconds_ahead(take.clip, sample, footage, self._work):
                    progress = sample.progress - (sample.progress - begun) * ahead / footage
                    item = dataclasses.replace(item, sample=item.sample.replace(progress=progress), ahead=ahead)
            except Rejected as rejected:
                item = _skip(sample, rejected, take.clip if isinstance(take, Take) else None)
            yield dataclasses.replace(item, footage=uncounted) if uncounted else item
            uncounted = 0.0

    def samples(self, row: Sample, begun: float) -> Iterator[Selected | Skip]:
        try:
            spans = _spans(row, self._unit, self._work)
        except Rejected as rejected:
            yield Skip.of(row, rejected)
            return
        for sample in sharing_progress(spans, begun):
            try:
                yield from self._of_span(sample, begun)
            except Rejected as rejected:
                yield _skip(sample, rejected)
            begun = sample.progress


def _skip(sample: Sample, rejected: Rejected, clip: Clip | None = None) -> Skip:
    """A video's name alone would not say which of its clips or spans is meant."""
    if clip or sample.stretch != WHOLE_VIDEO:
        where = f"from {clip.start if clip else sample.stretch[0]:.2f} s"
        rejected = Rejected(rejected.reason, ": ".join(filter(None, [where, rejected.detail])))
    return Skip.of(sample, rejected)


def _shapes(sample: Sample, take: Take, work: Work) -> tuple[Shape, ...]:
    """Weights have the main view's frames, also where the mask is one picture."""
    shapes = [shape_in(sample.earlier.record)] if sample.earlier and work.keeps_the_cut else []
    for view in work.views:
        if not (cut := take.cuts.get(view.name)):
            shapes.append(NO_SIZE)
        else:
            frames = take.clip.frames if take.clip and view.store == "weights" else cut.file.frames
            shapes.append(shape_of(cut.crop.size, frames))
    return tuple(shapes)


def _as_listed(skip: Skip, unit: Unit, work: Work) -> Skip:
    return dropped.nameless(dataclasses.replace(skip, detail=without_credentials(skip.detail)), unit, work)


def select(samples: Iterable[Sample | Skip], task: Task, work: Work, quota: Quota) -> Iterator[Selected | Skip]:
    progress = 0.0
    with contextlib.closing(Films(work.recipe.limits)) as films:
        for position, (row, repeat) in enumerate(keys.with_repeats(samples)):
            items: Iterable[Selected | Skip]
            if position in task.culprits:
                items = [Skip.of(row, Rejected(*task.culprits[position]))]
            elif isinstance(row, Skip):
                items = [row]
            else:
                items, progress = _Row(position, repeat, task.unit, work, films).samples(row, progress), row.progress
            for item in items:
                yield _as_listed(item, task.unit, work) if isinstance(item, Skip) else item
                if quota.is_filled_by(0):  # a video may have more clips than are wanted
                    break
