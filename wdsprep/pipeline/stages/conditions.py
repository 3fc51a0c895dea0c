"""Checks the conditions of `filter.where`, each as soon as its field is known. Every function raises Rejected."""

from collections.abc import Mapping
from typing import Any

from wdsprep.dataset.fields import Fields, Known, caption_fields, file_fields, row_fields
from wdsprep.pipeline.stages.items import Identity
from wdsprep.pipeline.work import Work
from wdsprep.records import Sample, Size, Unit
from wdsprep.text import storable


def check_row(sample: Sample, unit: Unit, work: Work) -> None:
    if not work.recipe.filter.where:
        return
    class_name = sample.label if isinstance(sample.label, str) else None
    own = row_fields(unit.source, storable(sample.key), sample.url, work.label_of(sample), class_name)
    work.recipe.filter.check(Fields(own, sample.joined, sample.fields), Known.FROM_ROW)


def check_captions(sample: Sample, work: Work) -> None:
    if work.recipe.filter.where:
        own = caption_fields(sample.captions, work.recipe.source.caption_count)
        work.recipe.filter.check(Fields(own), Known.FROM_CAPTIONS)


def check_file(identity: Identity, size: Size, work: Work) -> None:
    """`size` is that of the upright original."""
    if work.recipe.filter.where:
        work.recipe.filter.check(Fields(file_fields(identity.key, identity.sha256, size)), Known.FROM_FILE)


def check_measures(measures: Mapping[str, Any], work: Work) -> None:
    work.recipe.filter.check(Fields(measures), Known.FROM_PIXELS)
