"""Checks the conditions of `filter.where`, each as soon as its field is known. Every function raises Rejected."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from wdsprep.dataset.fields import (
    CLIP_FIELDS,
    Fields,
    Known,
    caption_fields,
    clip_fields,
    fault_field,
    file_fields,
    measure_fields,
    row_fields,
)
from wdsprep.pipeline.stages.items import Cut, Generated, Naming
from wdsprep.pipeline.work import Work
from wdsprep.records import MAIN, Clip, Sample, Unit
from wdsprep.text import storable


def check_row(sample: Sample, unit: Unit, work: Work) -> None:
    if not work.recipe.filter.where:
        return
    class_name = sample.label if isinstance(sample.label, str) else None
    own = row_fields(unit.source, storable(sample.key), sample.url, work.label_of(sample), class_name)
    if work.recipe.video:  # so that an error names them
        own |= dict.fromkeys(CLIP_FIELDS)
    if sample.earlier:
        own = {**sample.earlier.fields, "cls": own["cls"]}
    work.conditions_on_rows.check(Fields(own, sample.joined, sample.fields), Known.FROM_ROW)


def check_generated(generated: Mapping[str, Generated], work: Work) -> None:
    if work.recipe.filter.where:
        texts = {name: x.answer.text for name, x in generated.items() if x.answer}
        texts |= {fault_field(name): x.answer.fault for name, x in generated.items() if x.answer}
        work.recipe.filter.on(texts, are_named=True).check(Fields(texts))


def check_captions(sample: Sample, work: Work) -> None:
    if work.recipe.filter.where:
        own = caption_fields(sample.captions, work.recipe.source.own_caption_count)
        work.recipe.filter.check(Fields(own), Known.FROM_CAPTIONS)


def check_file(sample: Sample, naming: Naming, cuts: Mapping[str, Cut], clip: Clip | None, work: Work) -> None:
    """A prepared dataset's sample has these fields with no file, and perhaps its measures too."""
    conditions = work.recipe.filter
    if sample.earlier:
        conditions.check_size(sample.earlier.original_size)
        conditions.check(Fields(sample.earlier.fields), Known.FROM_FILE)
        if not work.measures:
            conditions.check(Fields(sample.earlier.fields), Known.FROM_PIXELS)
    elif conditions.where:
        size = sample.original_size or cuts[MAIN].file.size
        own = file_fields(naming.key, naming.sha256, size) | clip_fields(dataclasses.asdict(clip) if clip else None)
        conditions.check(Fields(own), Known.FROM_FILE)


def check_measures(measures: Mapping[str, Any], work: Work) -> None:
    if work.recipe.filter.where:
        work.recipe.filter.check(Fields(measure_fields(measures)), Known.FROM_PIXELS)
