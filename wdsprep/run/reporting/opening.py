"""The first lines of a new dataset's run: what wdsprep has taken its input for."""

import json
from collections import Counter
from collections.abc import Mapping

from wdsprep.dataset.columns import LABEL, RECORD, Role, with_role
from wdsprep.plan.plan import Plan
from wdsprep.records import CLIP, Account, Batch
from wdsprep.sources.kinds import REVISIT, VOID
from wdsprep.text import counted, first_few

_LONGEST_CAPTION = 120


def _caption_origin(plan: Plan, found: str) -> str:
    source, join = plan.recipe.source, plan.recipe.join
    if source.caption_names:
        found = f"the fields {', '.join(source.caption_names)}"
    if plan.recipe.chooses_generated_captions:
        found = found if source.caption_names else f"{source.caption}, as a captioner writes it"
    elif plan.recipe.captioners:
        captioner = f"the captioner {next(iter(plan.recipe.captioners))}"
        found = f"{found}, and else {captioner}" if found else captioner
    if join and join.caption:
        found = f"the joined table's {' or '.join(join.caption)}"
    if source.caption_template:
        return f"the template, and {found}" if found else "the template"
    return found


def _describe_sample(plan: Plan, batch: Batch) -> str:
    record = json.loads(batch.members[RECORD.member][0])
    parts = [f"{record['source_key']}, {record['width']}x{record['height']}"]
    if clip := record.get(CLIP):
        parts.append(f"{counted(clip['frames'], 'frame')} from {clip['start']:.2f} s")
    for column in with_role(plan.columns, Role.CAPTION):
        parts.append(f"caption {batch.members[column.member][0].decode()[:_LONGEST_CAPTION]!r}")
    if LABEL in plan.columns:
        label = int(batch.members[LABEL.member][0])
        parts.append(f"label {label} ({plan.classes[label]})" if 0 <= label < len(plan.classes) else f"label {label}")
    return f"First sample: {', '.join(parts)}"


def _describe_pictures(plan: Plan) -> list[str]:
    views = [f"{name} from {view.file}" for name, view in plan.recipe.views.items() if view.file]
    main = f"the main one from {plan.recipe.source.image}" if plan.recipe.source.image else "the main one"
    return [f"Pictures: {', '.join([main, *views])}."] if views or plan.recipe.source.image else []


def _describe_clips(plan: Plan) -> list[str]:
    if not (video := plan.recipe.video) or plan.is_derived:  # whose clips were chosen before
        return []
    places = {"head": "One from the start of", "middle": "One from the middle of", "chunk": "As many as fit in"}
    rate = f"{video.rate:g} a second" if video.rate else "its own rate"
    how_many, lengths = places.get(str(video.clips), f"Up to {video.clips} from"), ", ".join(map(str, video.frames))
    cuts = "with no scene cut" if video.cuts == "avoid" else "across scene cuts"
    return [f"Clips: {how_many} each {'span' if video.start else 'video'}, of {lengths} frames at {rate}, {cuts}."]


def describe_files(listed: Account, of_a_tar: Account | None) -> list[str]:
    """A tar's files are known only once it is read."""
    accounts = ("Files", listed), ("Files of the first tar", of_a_tar)
    return [f"{title}: {x.describe()}." for title, x in accounts if x and (x.samples or x.left_over)]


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
    return [
        f"Input: {sources}. Captions: {captions}. Labels: {labels}.",
        *_describe_pictures(plan),
        *_describe_clips(plan),
        _describe_sample(plan, batch),
    ]
