"""Settles a sample's captions: what the template makes of them, and whether they can be encoded."""

from collections.abc import Sequence

from wdsprep.dataset.columns import CAPTION
from wdsprep.errors import Rejected
from wdsprep.limits import exceeds
from wdsprep.pipeline.work import Work
from wdsprep.records import Sample, Unit
from wdsprep.sources.choosing import Scope
from wdsprep.sources.classes import own_folder
from wdsprep.sources.references import fill_template, template_fields
from wdsprep.text import storable


def _chosen(sample: Sample, work: Work) -> Sequence[str]:
    return sample.captions[: work.recipe.source.own_caption_count]


def _class_name(sample: Sample, unit: Unit) -> str | None:
    """The photos of one subject lie in a folder with no classes, which is named for it."""
    if sample.label is not None:
        return str(sample.label)
    if unit.kind in ("folder", "zip"):
        return own_folder(sample.key, unit.source)
    return None


def field_values(template: str, scope: Scope, unit: Unit) -> dict[str, str]:
    """Of all its fields but {caption}. Raises Rejected."""
    values, sample = {}, scope.sample
    for name in set(template_fields(template)) - {"caption"}:
        value = scope.text(name)
        if name == "class" and (value is None or sample.label is not None):
            value = _class_name(sample, unit)
        if value is None:
            known = ["caption", *["class"] * bool(_class_name(sample, unit)), *sample.joined, *sample.fields]
            raise Rejected("missing_field", f"the template has {{{name}}}, and there is only {', '.join(known[:20])}")
        values[name] = value
    return values


def _templated(captions: Sequence[str], template: str, scope: Scope, unit: Unit) -> list[str]:
    """A missing caption stays missing. A sample that has none at all gets one, with nothing for {caption}."""
    values = field_values(template, scope, unit)
    if not any(map(str.strip, captions)):
        return [fill_template(template, values | {"caption": ""})]
    return [caption.strip() and fill_template(template, values | {"caption": caption.strip()}) for caption in captions]


def _cleaned(caption: str, work: Work) -> str:
    limits = work.recipe.limits
    if len(caption) > limits.caption_chars:
        raise Rejected("caption_too_long", exceeds(f"{len(caption):,}", limits, "caption_chars"))
    return storable(caption.strip() if work.recipe.source.strip else caption)


def own_captions(sample: Sample, work: Work) -> list[str] | None:
    """The source's own, which are kept so that another template can start from them. None without a template."""
    return list(map(storable, _chosen(sample, work))) if work.recipe.source.caption_template else None


def settle_captions(sample: Sample, unit: Unit, work: Work) -> list[str]:
    """One that is missing is empty, or left out at the end. Raises Rejected."""
    captions, template = _chosen(sample, work), work.recipe.source.caption_template
    if work.recipe.filter.need_caption and not any(map(str.strip, captions)):
        raise Rejected("no_caption", f"found {', '.join([*sample.others, *sample.fields][:20]) or 'only the image'}")
    if template:
        captions = _templated(captions, template, Scope(sample, work.recipe.source), unit)
    return [_cleaned(caption, work) for caption in captions]


def with_tag_variants(sample: Sample, seed: Sequence[int], work: Work) -> Sample:
    """For a sample whose captions are settled. A prepared dataset's keeps the variants that its encodings are of."""
    source = work.recipe.source
    if not source.tags:
        return sample
    own = [sample.caption(number) for number in range(source.own_caption_count)]
    if sample.earlier and work.keeps_encoded_captions:
        numbers = range(len(own), source.caption_count)
        return sample.replace(captions=[*own, *(sample.earlier.fields[CAPTION.of_caption(n).name] for n in numbers)])
    return sample.replace(captions=[*own, *source.tags.further_variants(own[0], seed)])
