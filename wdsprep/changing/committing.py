"""Decides a revision. Of several changes that started from one version, only the first to get here counts."""

import contextlib
import dataclasses
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from wdsprep.changing.current import Current
from wdsprep.changing.revising import Workspace, new_files
from wdsprep.changing.rewriting import Revised
from wdsprep.dataset import empty_caption, layout
from wdsprep.dataset.columns import main_latent
from wdsprep.dataset.manifest import Checksummed, Manifest, Runtime
from wdsprep.dataset.notes import is_about
from wdsprep.dataset.opening import read_manifest
from wdsprep.dataset.takedowns import IN_DROP_LIST
from wdsprep.errors import Overtaken, SourceError, UsageError
from wdsprep.jobs.receipts import Receipt, Sums
from wdsprep.plan.completion import summarize
from wdsprep.plan.plan import Plan, save_plan
from wdsprep.plan.revision import Revision, finish_revision
from wdsprep.records import UNKNOWN_CONTENT
from wdsprep.storage.addresses import fingerprint


@dataclass(frozen=True)
class Change:
    """What a revision does to the dataset as a whole."""

    plan: Plan  # the current one, with the new recipe, columns, groups and models
    recounted: Collection[str] = ()  # the encoders and views whose notes no longer hold
    empty_caption: Mapping[str, np.ndarray] = field(default_factory=dict)  # of new columns
    uncounted: Collection[str] = ()  # those that ran on only some samples, so that their old notes stay
    reads_more_files: bool = False  # of a new view, which no receipt's digest covers


def _joined_runtime(old: Runtime, new: Runtime | None, models: Collection[str]) -> Runtime:
    """Each model keeps the precision and the form in which it ran."""
    both = [old, new] if new else [old]
    precisions = {name: value for x in both for name, value in x.precisions.items() if name in models}
    forms = {name: value for x in both for name, value in x.forms.items() if name in models}
    return (old if old.precisions or not new else new).model_copy(update={"precisions": precisions, "forms": forms})


def _amended(receipt: Receipt, revised: Mapping[str, Revised], change: Change, plan: Plan) -> Receipt:
    own = [revised[shard.name] for shard in receipt.shards if shard.name in revised]
    shards = [revised[shard.name].shard if shard.name in revised else shard for shard in receipt.shards]
    dropped = sum(len(x.gaps) for x in own)
    notes = Counter({name: count for name, count in receipt.notes.items() if not is_about(name, change.recounted)})
    sums, runtime = receipt.sums, _joined_runtime(receipt.runtime, None, plan.models)
    for each in own:
        notes.update({name: count for name, count in each.notes.items() if not is_about(name, change.uncounted)})
        sums, runtime = sums.plus(each.sums), _joined_runtime(runtime, each.runtime, plan.models)
    amendments = {
        "recipe": plan.digest,
        "written": receipt.written - dropped,
        "skipped": dict(Counter(receipt.skipped) + Counter({IN_DROP_LIST: dropped})),
        "notes": dict(+notes),
        "shards": [shard for shard in shards if shard],
        "sums": sums if main_latent(plan.columns) else Sums(),
        "runtime": runtime,
        "examples": {} if plan.drops else receipt.examples,  # one may be of a sample that was dropped
    }
    if change.reads_more_files and receipt.content:  # so no update takes the unit for unchanged
        amendments["content"] = dataclasses.replace(receipt.content, digest=UNKNOWN_CONTENT)
    return receipt.model_copy(update=amendments)


def _next_plan(current: Current, workspace: Workspace, change: Change, revised: Mapping[str, Revised]) -> Plan:
    old, plan = current.plan, change.plan
    gaps = [gap for shard in current.manifest.shards if shard.name in revised for gap in revised[shard.name].gaps]
    has_other_columns = (plan.columns, plan.recipe.digest()) != (old.columns, old.recipe.digest())
    return dataclasses.replace(
        plan,
        generation=old.generation + 1,
        stored_digest=fingerprint(f"{old.digest} {old.generation}", 16) if has_other_columns else old.digest,
        drops=[*old.drops, gaps] if gaps else old.drops,
        kept=[column for column in plan.kept if column in plan.columns],
        revision=f"{layout.REVISING}/{workspace.name}-{uuid.uuid4().hex}.json",
        is_revised=plan.is_revised or old.is_derived or bool(old.remix),
        first_recipe=old.first_recipe or (old.recipe.model_dump(mode="json") if has_other_columns else None),
    )


def _put_empty_caption_aside(current: Current, change: Change) -> Checksummed | None:
    stored, names = current.reader.empty_caption(), {column.name for column in change.plan.columns}
    arrays = {name: array for name, array in {**change.empty_caption, **stored}.items() if name in names}
    if arrays.keys() == stored.keys():
        return current.manifest.empty_caption
    if not arrays:
        return None
    data = empty_caption.to_bytes(arrays)
    entry = empty_caption.entry_for(data)
    current.folder.write(layout.aside(entry.name, entry.sha256), data)
    return entry


def _manifest(current: Current, change: Change, plan: Plan, receipts: Sequence[Receipt]) -> Manifest:
    manifest, old = summarize(plan, receipts), current.manifest
    kept: dict[str, object] = {"empty_caption": _put_empty_caption_aside(current, change), "damaged": old.damaged}
    if plan.is_revised:  # the receipts of copied shards do not say how their columns were computed
        both = (_joined_runtime(x, None, plan.models) for x in (*old.runtimes, *manifest.runtimes))
        kept["runtimes"] = list({str(x): x for x in both if x.precisions}.values()) or old.runtimes
    return manifest.model_copy(update=kept)


def _revision(current: Current, change: Change, plan: Plan, revised: Mapping[str, Revised]) -> Revision:
    receipts = [_amended(current.receipts[unit], revised, change, plan) for unit in sorted(current.receipts)]
    manifest, before = _manifest(current, change, plan, receipts), {x.name: x for x in current.manifest.shards}
    used = {place for name, each in revised.items() for place in new_files(each.shard, before[name])}
    if manifest.empty_caption:
        used.add(layout.aside(layout.EMPTY_CAPTION, manifest.empty_caption.sha256))
    are_stored = current.plan.generation >= 0
    return Revision(
        manifest=manifest.as_json(),
        receipts=[receipt for receipt in receipts if not (are_stored and receipt == current.receipts[receipt.unit])],
        emptied_shards=[name for name, each in revised.items() if not each.shard],
        dropped_groups=[group for group in current.manifest.groups if group not in plan.groups],
        rewrites_shards=any(not x.shard or x.shard.sha256 != before[name].sha256 for name, x in revised.items()),
        unused_files=[x for x in current.folder.names(layout.ASIDE) if f"{layout.ASIDE}/{x}" not in used],
        workspaces=current.folder.names(layout.REVISING),
    )


def _is_overtaken(current: Current) -> bool:
    ledger = current.ledger
    if current.folder.exists(layout.plan_name(ledger.generation + 1)) or not ledger.is_complete():
        return True
    return read_manifest(current.reader.files).digest != current.manifest.digest


def decide(current: Current, workspace: Workspace, change: Change, shards: Collection[int]) -> bool:
    """Saves the revised plan. False if some of these shards are not revised."""
    with current.ledger.fenced():
        if _is_overtaken(current):
            raise Overtaken
        revised = workspace.revised(current)
        if any(current.manifest.shards[number].name not in revised for number in shards):
            return False
        plan = _next_plan(current, workspace, change, revised)
        current.folder.write(plan.revision, _revision(current, change, plan, revised).model_dump_json().encode())
        # A store may have saved the plan although its answer got lost.
        is_saved = save_plan(current.folder, plan) or _next_plan_names(current, plan.revision)
        if not is_saved:
            current.folder.remove(plan.revision)
            raise Overtaken
    return True


def _next_plan_names(current: Current, text: str) -> bool:
    return text.encode() in (current.folder.read(layout.plan_name(current.plan.generation + 1)) or b"")


def revise(current: Current, workspace: Workspace, steps: Callable[[], bool]) -> bool:
    """Runs `steps`, which revise shards and then `decide`, and tells whether the change has been made.

    Another change removes this one's work, which then fails in some way. So does another part that commits it first.
    """
    try:
        is_decided = steps()
        if not is_decided:
            current.ledger.check_fence()
    except (OSError, SourceError, UsageError):
        if not _is_overtaken(current):
            raise
        workspace.clear()  # no data of its samples may outlive a takedown
        if not (is_decided := _next_plan_names(current, workspace.name)):
            raise Overtaken(f"another job has changed {current.folder.url}, so this change was not made") from None
    if is_decided:
        with contextlib.suppress(Overtaken):  # then a later change has finished this one first
            finish_revision(current.folder)
    return is_decided
