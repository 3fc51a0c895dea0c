"""Settles a sample's captions: which they are, what the template makes of them, and whether they can be encoded."""

from collections.abc import Sequence

from wdsprep.errors import Rejected
from wdsprep.limits import exceeds
from wdsprep.pipeline.work import Work
from wdsprep.records import Sample, Unit
from wdsprep.sources import fields
from wdsprep.sources.classes import own_folder
from wdsprep.sources.spec import SourceSpec
from wdsprep.sources.template import fill_template, template_fields
from wdsprep.text import storable


def _field(sample: Sample, name: str) -> str | None:
    """From the joined table, a file of that suffix, or the metadata. None if it is not there, and "" if it is empty."""
    for cells in (sample.joined, sample.texts, sample.fields):
        spelled = fields.spelled_as_in(cells, name)
        text = fields.first_text(cells, spelled, ())
        if text is not None or spelled in cells:
            return text or ""
    return None


def _from_a_list(sample: Sample, source: SourceSpec) -> Sequence[str]:
    """A source gives only the first entry of a list for a caption. In a caption file, each line is an entry."""
    if len(sample.captions) > 1 and not (sample.earlier and len(sample.captions) < source.caption_count):
        return sample.captions
    first = sample.caption()
    if first in sample.texts.values():
        return [line for line in first.splitlines() if line.strip()]
    names = [source.caption] if source.caption else fields.CAPTION_NAMES
    for name in names:
        value = fields.lookup(sample.fields, fields.spelled_as_in(sample.fields, name))
        texts = fields.as_texts(value)
        if texts and (value == first or first.strip() in ("", texts[0].strip())):
            return texts
    return sample.captions


def _chosen(sample: Sample, work: Work) -> Sequence[str]:
    source = work.recipe.source
    if source.caption_names:
        return [_field(sample, name) or "" for name in source.caption_names]
    if source.captions:
        return _from_a_list(sample, source)[: source.caption_count]
    return sample.captions[:1]


def _class_name(sample: Sample, unit: Unit) -> str | None:
    """The photos of one subject lie in a folder with no classes, which is named for it."""
    if sample.label is not None:
        return str(sample.label)
    if unit.kind in ("folder", "zip"):
        return own_folder(sample.key, unit.source)
    return None


def _templated(captions: Sequence[str], template: str, sample: Sample, unit: Unit) -> list[str]:
    """A missing caption stays missing. A sample that has none at all gets one, with nothing for {caption}."""
    values = {}
    for name in set(template_fields(template)) - {"caption"}:
        value = _field(sample, name)
        if name == "class" and (value is None or sample.label is not None):
            value = _class_name(sample, unit)
        if value is None:
            known = ["caption", *["class"] * bool(_class_name(sample, unit)), *sample.joined, *sample.fields]
            raise Rejected("missing_field", f"the template has {{{name}}}, and there is only {', '.join(known[:20])}")
        values[name] = value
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
        captions = _templated(captions, template, sample, unit)
    return [_cleaned(caption, work) for caption in captions]
