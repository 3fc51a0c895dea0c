"""What rank 0 settles from the first samples, before the plan is frozen and right after."""

import dataclasses
import json
import shlex
from collections.abc import Callable, Sequence

import numpy as np

from wdsprep.dataset import empty_caption, layout
from wdsprep.dataset.columns import CAPTION, LABEL, RECORD, Role
from wdsprep.dataset.fields import parse_metadata
from wdsprep.encoders.base import Inputs, Rows
from wdsprep.errors import NothingKept, SourceError, UsageError
from wdsprep.pipeline.probe import Findings, probe_units
from wdsprep.pipeline.skips import explain_skips
from wdsprep.pipeline.stages.items import UNMASKED
from wdsprep.pipeline.work import Work
from wdsprep.plan.additions import with_columns_for
from wdsprep.plan.columns import work_out_columns
from wdsprep.plan.plan import Plan
from wdsprep.records import Batch, Unit
from wdsprep.run import sizing
from wdsprep.run.coordination.messages import Check
from wdsprep.run.drafting import Draft
from wdsprep.run.reporting.opening import describe_files, describe_input
from wdsprep.run.startup import Setup, model_records
from wdsprep.sources.classes import is_a_shards_name
from wdsprep.sources.conventions import CAPTION_SUFFIXES, OTHER_CAPTION_SUFFIXES
from wdsprep.sources.fields import like_captions
from wdsprep.text import first_few

_CAPTION_FILES = (*CAPTION_SUFFIXES, *OTHER_CAPTION_SUFFIXES)
_SAMPLES_TO_FIND_A_CAPTION = 200
_NO_LABELS = (
    "this recipe is for labelled images, and the first samples have no labels. If their folders or tars are their "
    "classes, add --set source.class_folders=always. If they need none, add --set source.store_labels=false"
)
_NO_PICTURES = "the sources have none of the prepared dataset's pictures. Say where they are now with --source"


class NothingReadable(SourceError):
    """Not one unit of a new dataset could be read."""

    def __init__(self, failures: dict[str, str]) -> None:
        super().__init__("; ".join(f"{name}: {error}" for name, error in list(failures.items())[:3]))
        self.failures = failures


def _unread_captions(draft: Draft, findings: Findings) -> str:
    """What seems to hold captions although nothing names it, and how to name it. Empty if nothing does."""
    fields = [
        name
        for batch in findings.batches
        for record in batch.members[RECORD.member]
        for name in like_captions(parse_metadata(json.loads(record)))
    ]
    files = [x[1:] for x in findings.seen.names if x[:1] == "." and x.rpartition(".")[2] in _CAPTION_FILES]
    if names := list(dict.fromkeys([*files, *fields])):
        return f"there is text in {first_few(names)}. To use it, add {shlex.join(['--caption-col', names[0]])}"
    return draft.named.listing.account.unread or (findings.seen.account.unread if findings.seen.account else "")


def _stores_captions(setup: Setup, draft: Draft, findings: Findings) -> bool:
    recipe, source = draft.plan.recipe, draft.plan.recipe.source
    has_text = any(any(batch.members[CAPTION.member]) for batch in findings.batches)  # a joined table's too
    found = (
        has_text or findings.seen.captions or draft.named.listing.captions or bool(recipe.join and recipe.join.caption)
    )
    found |= bool(source.caption_names or source.caption_template)
    are_encoded = any(x.caption == 0 for encoder in setup.work.encoders for x in encoder.columns())
    needed = source.caption or source.captions or source.tags or are_encoded
    is_open = source.store_captions is None and not (draft.plan.is_derived or source.caption or source.captions)
    are_blank = not (has_text or draft.named.listing.account.used["caption file"] or source.samples == "pictures")
    if is_open and (not found or are_blank) and (unread := _unread_captions(draft, findings)):
        raise UsageError(f"found no captions, but {unread}. To go on without, add --set source.store_captions=false")
    if needed and not found and not source.store_captions:
        users = "source.tags" if source.tags else "the text encoder or source.captions"
        where = f"in {source.caption}" if source.caption else f"for {users}"
        raise UsageError(
            f"found no captions {where}; the first samples have {', '.join(findings.seen.names) or 'only an image'}. "
            "Say where they are with --caption-col, or add them with --join"
        )
    if source.store_captions is None:
        return found
    return source.store_captions


def _stores_labels(draft: Draft, findings: Findings) -> bool:
    source, found = draft.plan.recipe.source, findings.seen.labels or draft.named.listing.labels
    found |= any(int(label) >= 0 for batch in findings.batches for label in batch.members[LABEL.member])
    if source.label and not found and not source.store_labels:
        raise UsageError(f"the first samples have no label in {source.label}; check source.label")
    if source.store_labels is None:
        return found
    return source.store_labels


def _may_have_classes(plan: Plan, batch: Batch) -> bool:
    """Whether its tars have folders in them, or names that are not numbered as those of shards are."""
    tars = {unit.source for unit in plan.units if unit.kind == "tar"}
    has_folders = "/" in json.loads(batch.members[RECORD.member][0])["source_key"]
    return bool(tars) and (has_folders or (len(tars) > 1 and not all(map(is_a_shards_name, tars))))


def _check_caption_names(work: Work, units: Sequence[Unit], findings: Findings) -> None:
    """A misspelt field would be a caption that is always missing. A rare one is looked for in more samples."""
    source = work.recipe.source

    def unseen(batches: Sequence[Batch]) -> list[str]:
        members = {name: CAPTION.of_caption(number).member for number, name in enumerate(source.caption_names)}
        return [name for name, member in members.items() if not any(any(x.members[member]) for x in batches)]

    if source.store_captions or not unseen(findings.batches):
        return
    captions = [column for column in work.columns if column.role is Role.CAPTION]
    captioners = [encoder for encoder in work.encoders if encoder.name in work.captioners]
    only_captions = dataclasses.replace(work, encoders=captioners, columns=[*captions, work.columns[-1]])
    if names := unseen(probe_units(units, only_captions, False, _SAMPLES_TO_FIND_A_CAPTION).batches):
        raise UsageError(
            f"source.captions names {names[0]}, and none of the first samples has such a caption; they have "
            f"{', '.join(findings.seen.names) or 'only an image'}. "
            "If later ones do, add --set source.store_captions=true"
        )


def _check_mask_files(work: Work, units: Sequence[Unit], findings: Findings) -> None:
    """A misspelt `file` would give every sample weights of 1. A rare mask is looked for in more samples."""
    for name in (view.name for view in work.views if not (view.needs_file or view.is_optional)):
        view, note = work.recipe.views[name], f"{name}_{UNMASKED}"
        if view.optional or any(batch.notes.get(note, 0) < len(batch.keys) for batch in findings.batches):
            continue
        recipe = work.recipe.model_copy(
            update={"views": work.recipe.views | {name: view.model_copy(update={"optional": False})}}
        )
        search = probe_units(units, dataclasses.replace(work, recipe=recipe), thorough=False, samples=1)
        if not search.batches:
            example = next(iter(search.examples.values()), "")
            raise UsageError(
                f"none of the first {search.skipped.total():,} samples has a mask for views.{name} ({example}). "
                f"Check views.{name}.file. If later samples have one, add --set views.{name}.optional=true"
            )


def look_at_data(setup: Setup, draft: Draft, units: Sequence[Unit], say: Callable[[str], None]) -> list[Batch]:
    """Returns a few samples to check the models on.

    A new dataset's draft gets its columns and its models, and `say` gets what its input was taken for. A new
    way to choose the captions is checked as at first, before anything is changed.
    """
    work = setup.work
    if draft.stored:
        for line in describe_files(draft.named.listing.account, None) if work.context.updating else ():
            say(line)
    if draft.stored and not draft.has_new_captions:
        return probe_units(units[:3], work, thorough=False).batches if setup.models.engine.runners else []
    findings = probe_units(units, work, thorough=True)
    if not findings.batches:
        if findings.failures and not findings.hopeless:
            raise NothingReadable(findings.failures)
        if draft.plan.wanted and not findings.skipped:
            raise NothingKept(_NO_PICTURES)
        raise NothingKept(explain_skips(0, findings.skipped, findings.examples, findings.units < len(units)))
    _check_caption_names(work, units, findings)
    if draft.stored:
        if _stores_captions(setup, draft, findings) and CAPTION not in draft.plan.columns:
            draft.plan = with_columns_for(["captions"], draft.plan)
        return findings.batches
    _check_mask_files(work, units, findings)
    captions, labels = _stores_captions(setup, draft, findings), _stores_labels(draft, findings)
    draft.plan = dataclasses.replace(
        draft.plan,
        models=draft.plan.models | model_records(work.encoders, work.filters),
        columns=work_out_columns(work.recipe, work.encoders, draft.plan.kept, captions, labels),
    )
    if not labels and work.recipe.image.crop == "adm" and work.recipe.source.store_labels is None:
        if _may_have_classes(draft.plan, findings.batches[0]):
            raise UsageError(_NO_LABELS)
        setup.site.console.warn(_NO_LABELS)
    listing, of_a_tar = draft.named.listing, findings.seen.account
    origins = findings.seen.origins | listing.origins
    for line in [*describe_files(listing.account, of_a_tar), *describe_input(draft.plan, origins, findings.batches[0])]:
        say(line)
    for warning in listing.account.warnings or (of_a_tar.warnings if of_a_tar else []):
        setup.site.console.warn(warning)
    return findings.batches


def defer_idle_models(setup: Setup, batches: Sequence[Batch]) -> Sequence[Batch]:
    """Where members are reused, only the models that the first samples need are loaded at the start.

    Returns the batches to check those on.
    """
    if not setup.work.stocks:
        return batches
    models, encoders = setup.models, [runner.encoder for runner in setup.models.engine.runners]
    needed = max(map(models.needed_by, batches), key=len, default=set())
    probes = [batch for batch in batches if needed and models.needed_by(batch) == needed]
    if not setup.site.ledger.folder.exists(layout.EMPTY_CAPTION):
        needed = needed | {encoder.name for encoder in encoders if not encoder.view}
    models.defer({encoder.name for encoder in encoders} - needed)
    return probes


def make_check(setup: Setup, batches: Sequence[Batch], pending: Sequence[Unit], world: int = 1) -> Check:
    samples = sum(unit.estimate for unit in pending)
    samples = min(samples, setup.work.recipe.limit or samples)
    return setup.models.make_check([batch.tensors for batch in batches], samples // world)


def unconditional_inputs(setup: Setup) -> Inputs:
    """What the text encoders prepare for the empty caption, which classifier-free guidance needs."""
    rows, inputs = Rows((0, 0), [""], [], names=["the empty caption"], is_unconditional=True), Inputs()
    for own in [encoder.prepare(rows) for encoder in setup.work.encoders if not encoder.view]:
        inputs.tensors |= own.tensors
        inputs.arrays |= own.arrays
    return inputs


def encode_unconditional(setup: Setup, inputs: Inputs) -> dict[str, np.ndarray]:
    arrays = setup.models.engine.encode(Batch(-1, keys=[""], tensors=inputs.tensors)) | inputs.arrays
    return {name: column[0] for name, column in arrays.items()}


def store_empty_caption(setup: Setup) -> None:
    folder, inputs = setup.site.ledger.folder, unconditional_inputs(setup)
    if not (inputs.tensors or inputs.arrays) or folder.exists(layout.EMPTY_CAPTION):
        return
    empty_caption.store(folder, encode_unconditional(setup, inputs))


def announce_size(setup: Setup, plan: Plan, batches: Sequence[Batch], pending: Sequence[Unit]) -> None:
    """A caption's states can take a thousand times the room of its image's latent, so the first lines say so."""
    console = setup.site.console
    if not (batches and pending) or any(setup.models.needed_by(x) & set(setup.models.deferred) for x in batches):
        return
    each = sizing.sample_bytes(setup.models.engine, plan.columns, batches)
    looked_at = [unit for unit in plan.units if unit.index == batches[-1].unit]
    samples = sizing.likely_samples(plan, batches, looked_at, pending)
    console.note(sizing.describe_total(samples, each))
    sizing.check_room(setup.site.ledger.folder, samples * each, console)
