"""Gives a sample what the captioners have written for it, as fields and perhaps as its caption."""

from collections import Counter
from collections.abc import Mapping, Sequence

from wdsprep.dataset.columns import FAULT, INPUTS, Column
from wdsprep.encoders.captioner import CaptionerSpec
from wdsprep.encoders.captioner.answers import Answer, as_plain_text
from wdsprep.errors import NotDamage
from wdsprep.pipeline.stages.captions import field_values
from wdsprep.pipeline.stages.items import Generated, Naming, Selected, StandIn
from wdsprep.pipeline.work import Work
from wdsprep.records import MAIN, Sample, Unit
from wdsprep.sources.choosing import Scope, captions_in
from wdsprep.sources.references import fill_template, template_fields
from wdsprep.storage.addresses import fingerprint
from wdsprep.text import storable

# It stands for a text that is not written yet. No check goes by it, and it is never stored.
TO_COME = "(a caption that is still to be written)"
REPLACED = "replaced_caption"  # in a sample's record: the source's own, if a captioner's has taken its place


def own_caption(sample: Sample) -> str:
    """The source's, before any captioner or template."""
    record = sample.earlier.record if sample.earlier else {}
    return record.get(REPLACED) or next(iter(record.get("source_captions", sample.captions)), "")


def _with_fields(sample: Sample, texts: Mapping[str, str]) -> Sample:
    """They stand before any other field of the same name."""
    return sample.replace(joined={**sample.joined, **texts})


def _prompt(spec: CaptionerSpec, sample: Sample, is_a_clip: bool, unit: Unit, work: Work) -> str:
    values = field_values(spec.prompt, Scope(sample, work.recipe.source), unit) | {"caption": own_caption(sample)}
    most = work.recipe.limits.caption_chars
    values = {name: storable(text).strip()[:most] for name, text in values.items()}
    template = spec.prompt_for_clips if is_a_clip else spec.prompt
    return fill_template(template, values if spec.use else {name: as_plain_text(x) for name, x in values.items()})


def _inputs(spec: CaptionerSpec, prompt: str, sample: Sample, work: Work) -> str:
    """What the answer depends on, and the KEY does not vouch for."""
    if not spec.has_further_inputs:
        return ""
    files = [view.image for name in spec.view if (view := work.all_views[name]).image != MAIN]
    digests = [sample.images[file].sha256() for file in files if file in sample.images]
    return fingerprint("\n".join([*digests, prompt]))


def _kept_texts(sample: Sample, work: Work) -> dict[str, str]:
    """Those of a prepared dataset's captioners that do not run again."""
    stored = sample.earlier.fields if sample.earlier else {}
    return {name: stored.get(name) or "" for name in work.recipe.captioners if name not in work.captioners}


def recall(
    sample: Sample, naming: Naming, is_a_clip: bool, unit: Unit, work: Work
) -> tuple[dict[str, Generated], dict[str, str]]:
    """What the running captioners are asked and have answered, and all captioners' texts. Raises Rejected."""
    generated, texts = {}, _kept_texts(sample, work)
    for name, spec in work.captioners.items():
        prompt = _prompt(spec, _with_fields(sample, texts), is_a_clip, unit, work)
        inputs = _inputs(spec, prompt, sample, work)
        answer = work.recall(name, unit, sample, naming.key, inputs)
        generated[name], texts[name] = Generated(prompt, inputs, answer), answer.text if answer else TO_COME
    return generated, texts


def _answer_of(item: Selected, captioner: str, work: Work) -> Answer:
    answer = item.generated[captioner].answer
    if not (answer or work.is_a_look):
        raise NotDamage(f"{item.sample.key} has no caption from {captioner} yet, since its pass did not come to it")
    return answer or Answer(TO_COME)


def generated_members(items: Sequence[Selected], work: Work) -> tuple[dict[str, list[bytes]], Counter[str]]:
    """For samples that are about to be stored: the captioners' members, and what is counted of them."""
    members, notes = {}, Counter[str]()
    for name, spec in work.captioners.items():
        answers, text = [_answer_of(item, name, work) for item in items], Column.generated(name).member
        members[text] = [answer.text.encode() for answer in answers]
        members[Column.note(name, FAULT).member] = [answer.fault.encode() for answer in answers]
        if spec.has_further_inputs:
            members[Column.note(name, INPUTS).member] = [item.generated[name].inputs.encode() for item in items]
        notes.update(note for x in answers if x.fault for note in (f"{text}_missing", f"{name}_{x.fault}"))
    notes.update(f"{item.stand_in.captioner}_filled" for item in items if item.stand_in.captioner)
    return members, notes


def _filler(sample: Sample, texts: Mapping[str, str], work: Work) -> str:
    """The captioner whose text becomes the caption since the sample has none. Empty if none does."""
    source = work.recipe.source
    is_chosen = work.recipe.chooses_generated_captions or not texts.keys().isdisjoint(
        template_fields(source.caption_template)
    )
    if is_chosen or source.store_captions is False or any(map(str.strip, sample.captions)):
        return ""
    return next((name for name in work.captioners if texts[name]), "")


def _chosen(sample: Sample, texts: Mapping[str, str], work: Work) -> Sequence[str]:
    if work.recipe.chooses_generated_captions:
        own = dict.fromkeys(("caption", "txt"), own_caption(sample))
        return captions_in(Scope(sample.replace(fields=own | dict(sample.fields)), work.recipe.source))[0]
    if work.recipe.join and work.recipe.join.caption:
        return list(sample.captions)
    stored = sample.earlier.fields if sample.earlier else {}
    rewritten = {stored[name]: texts[name] for name in work.captioners if stored.get(name)}
    return [rewritten.get(caption, caption) for caption in sample.captions]


def with_generated(sample: Sample, texts: Mapping[str, str], work: Work) -> tuple[Sample, StandIn]:
    """The sample with the texts as fields, and with its captions chosen."""
    own, sample = own_caption(sample), _with_fields(sample, texts)
    if filler := _filler(sample, texts, work):
        return sample.replace(captions=[texts[filler]]), StandIn(captioner=filler)
    captions = _chosen(sample, texts, work)
    is_replaced = own.strip() and own not in captions
    was_generated = sample.earlier and own in (sample.earlier.fields.get(name) for name in texts)
    is_kept = (
        is_replaced
        and not was_generated
        and (work.recipe.chooses_generated_captions or captions != list(sample.captions))
    )
    return sample.replace(captions=captions), StandIn(replaced=storable(own) if is_kept else "")
