"""The first lines of a new dataset's run: what wdsprep has taken its input for."""

import contextlib
import json
from collections import Counter
from collections.abc import Mapping

from wdsprep.dataset.columns import LABEL, RECORD, Role, with_role
from wdsprep.plan.plan import Plan
from wdsprep.records import Batch
from wdsprep.sources.kinds import REVISIT, VOID
from wdsprep.text import counted, first_few

_LONGEST_CAPTION = 120
_WORDS_OF_A_SENTENCE = 4


def _caption_origin(plan: Plan, found: str) -> str:
    source, join = plan.recipe.source, plan.recipe.join
    if source.caption_names:
        found = f"the fields {', '.join(source.caption_names)}"
    if join and join.caption:
        found = f"the joined table's {' or '.join(join.caption)}"
    if source.caption_template:
        return f"the template, and {found}" if found else "the template"
    return found


def _describe_sample(plan: Plan, batch: Batch) -> str:
    record = json.loads(batch.members[RECORD.member][0])
    parts = [f"{record['source_key']}, {record['width']}x{record['height']}"]
    for column in with_role(plan.columns, Role.CAPTION):
        parts.append(f"caption {batch.members[column.member][0].decode()[:_LONGEST_CAPTION]!r}")
    if LABEL in plan.columns:
        label = int(batch.members[LABEL.member][0])
        parts.append(f"label {label} ({plan.classes[label]})" if 0 <= label < len(plan.classes) else f"label {label}")
    return f"First sample: {', '.join(parts)}"


def describe_input(plan: Plan, origins: Mapping[str, str], batch: Batch) -> list[str]:
    """`origins` says where the sources have their captions and labels."""
    kinds = Counter(kind for kind, _ in {(unit.kind, unit.source) for unit in plan.units} if kind != VOID)
    sources = ", ".join(f"{counted(count, 'source')} of the kind {kind}" for kind, count in sorted(kinds.items()))
    if REVISIT in kinds:
        sources = f"a prepared dataset, with its images from {counted(kinds[REVISIT], 'source')}"
    captions = labels = "none"
    if with_role(plan.columns, Role.CAPTION):
        captions = f"from {_caption_origin(plan, origins.get('captions', '')) or 'later samples'}"
    if LABEL in plan.columns:
        labels = f"from {origins.get('labels', 'later samples')}"
    if LABEL in plan.columns and plan.classes:
        labels += f" ({first_few(plan.classes)})"
    return [f"Input: {sources}. Captions: {captions}. Labels: {labels}.", _describe_sample(plan, batch)]


def _fields_like_captions(batch: Batch) -> list[str]:
    def is_a_sentence(value: object) -> bool:
        return isinstance(value, str) and sum(map(str.isalpha, value.split())) >= _WORDS_OF_A_SENTENCE

    names = []
    for record in batch.members[RECORD.member]:
        with contextlib.suppress(ValueError, AttributeError):  # metadata need not be a JSON object
            names += [name for name, value in json.loads(json.loads(record)["meta"]).items() if is_a_sentence(value)]
    return list(dict.fromkeys(names))


def doubts_about(plan: Plan, batch: Batch) -> list[str]:
    """Warnings of what the user is unlikely to have meant."""
    doubts = []
    found_no_captions = not with_role(plan.columns, Role.CAPTION) and plan.recipe.source.store_captions is None
    if found_no_captions and (names := _fields_like_captions(batch)):
        doubts.append(
            f"no captions are stored, but the metadata has sentences in {first_few(names)}. To use them, add "
            "--caption-col FIELD, or --set source.captions=FIELD,FIELD for several"
        )
    return doubts
