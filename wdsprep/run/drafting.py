"""From a call and what the output folder holds to the plan that this run follows."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from wdsprep.dataset import layout
from wdsprep.dataset.corrections import CORRECTED
from wdsprep.dataset.manifest import ModelRecord
from wdsprep.dataset.meaning import differences, model_meaning
from wdsprep.dataset.migrations.runs import as_made_today, known_faults
from wdsprep.errors import OutputError, Overtaken, UsageError
from wdsprep.jobs.handover import clear_uploads
from wdsprep.jobs.ledger import Ledger
from wdsprep.jobs.receipts import Receipt
from wdsprep.plan.additions import refused_changes, with_added_columns
from wdsprep.plan.gone import stands_for
from wdsprep.plan.merging import Merged, check_downloads_are_kept, merge, numbered
from wdsprep.plan.namesakes import with_namesakes
from wdsprep.plan.plan import Plan, by_source, check_unused, load_plan, refusal, save_plan
from wdsprep.plan.recaptioning import Change, caption_changes, with_new_captions
from wdsprep.plan.revision import finish_revision
from wdsprep.plan.standing import Standing
from wdsprep.plugins import Plugin
from wdsprep.recipe import Recipe, controls
from wdsprep.recipe.loading import going_on_from
from wdsprep.records import Unit
from wdsprep.run.finding_controls import with_found_controls, with_stored_controls
from wdsprep.run.finding_videos import leaves_video_open, with_found_video, with_stored_video
from wdsprep.run.site import for_recipe
from wdsprep.sources import list_units
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.kinds import VOID
from wdsprep.sources.selection import join
from wdsprep.storage.addresses import is_http, is_url, public_name
from wdsprep.storage.files import File
from wdsprep.storage.versions import ignores_etags

_ADVICE_ON_CAPTIONS = ", or add --update to encode the captions that this changes"


@dataclass(frozen=True)
class Named:
    """What this call's sources turned out to be."""

    sources: Sequence[str]  # as they were given, which may hold credentials
    context: Context
    listing: Listing
    tables: list[File]  # of the join
    draft_again: "Callable[[], Draft]"  # after another job has saved its plan first
    pins: Mapping[str, str] = field(default_factory=dict)  # the revisions of models that the sources were made with

    @property
    def names(self) -> list[str]:
        return list(map(_stored_name, self.sources))

    @property
    def join_version(self) -> str:
        return join.identify(self.tables) if self.tables else ""

    @property
    def join_bytes(self) -> int | None:
        return self.tables[0].size if len(self.tables) == 1 else None


@dataclass
class Draft:
    """A plan that is not yet saved. A new dataset's has no columns until the first look at the data."""

    plan: Plan
    stored: Plan | None
    named: Named
    receipts: dict[int, Receipt] = field(default_factory=dict)  # of the units that are finished under this plan
    redo: dict[int, Receipt | None] = field(default_factory=dict)  # units whose receipts must go, and those receipts
    given_up: set[int] = field(default_factory=set)  # those among them that may be given up again without a flag
    changes: Sequence[str] = ()  # what has become of the sources, as lines for the user
    has_new_captions: bool = False  # they are chosen in another way than the stored ones were

    @property
    def finished(self) -> Collection[int]:
        return self.receipts.keys()

    @property
    def changes_the_plan(self) -> bool:
        return self.stored is None or not self.plan.means_the_same_as(self.stored)

    def needs_rereading(self, has_work: bool) -> bool:
        """A finished dataset of an earlier release stands as it is, until something is to be done to it."""
        return not self.plan.is_checked and (has_work or self.named.context.updating)

    def start_over(self) -> None:
        """Has every unit encoded again."""
        self.plan = self.plan.begun_anew()
        self.redo, self.receipts = self.redo | self.receipts, {}

    def pending(self, units: Sequence[Unit]) -> list[Unit]:
        return [unit for unit in units if unit.index not in self.receipts]


def _new_draft(recipe: Recipe, named: Named, ledger: Ledger) -> Draft:
    controls.check_has_control(recipe)
    units = with_namesakes(numbered(named.listing.units), [])
    plan = Plan(recipe, {}, [], named.listing.classes, units, named.join_version, named.names)
    plan = dataclasses.replace(
        plan,
        raw=_stored_raw(named.context.raw, ledger),
        join_bytes=named.join_bytes,
        class_sources=sorted(named.listing.class_sources),
        expects_no_videos=named.context.expects_no_videos,
    )
    return Draft(plan, None, named)


def _stored_raw(raw: str, ledger: Ledger) -> str:
    """Empty for the usual place, which moves with the dataset."""
    return "" if raw in ("", ledger.folder.location(layout.RAW)) else _stored_name(raw)


def _source_names(stored: Plan, merged: Merged, named: Named) -> list[str]:
    """What a later command lists to find the samples again. It must not find a source that has moved in two places."""
    present = {unit.source for unit in merged.units if unit.kind != VOID}
    dropped = ({unit.source for unit in stored.units} - present).difference(named.names)
    names = [name for name in stored.sources if name not in dropped]
    if not (merged.added or (merged.moves and named.context.updating)):
        return names
    if merged.moves:
        unnamed = {unit.source for unit in merged.units if unit.access is None and unit.kind != VOID}
        left_behind = {x for x in names if any(stands_for(x, old) for old in merged.moves.values())}
        names = [x for x in names if x not in left_behind or any(stands_for(x, source) for source in unnamed)]
    return list(dict.fromkeys(names + named.names))


def sort_receipts(draft: Draft, receipts: Mapping[int, Receipt], changed: Collection[int], ledger: Ledger) -> None:
    """Tells the units that stay finished from those that are to be done again."""
    standing, kept = Standing(draft.plan, ledger), 0
    for index, receipt in receipts.items():
        if index in changed or not standing.describes(receipt, index):
            draft.redo[index] = receipt
        elif receipt.deserves_another_try and draft.plan.units[index].access is not None:
            draft.redo[index] = receipt
            draft.given_up.add(index)
        else:
            kept += receipt.written
            if not receipt.partial or kept == draft.plan.recipe.limit:  # else the schedule will revoke it
                draft.receipts[index] = receipt


def _has_another_table(named: Named, stored: Plan) -> bool:
    """The size decides where the plan has no version of the table, or the user has asked for that."""
    goes_by_size = not stored.join or (ignores_etags() and all(is_http(table.name) for table in named.tables))
    return named.join_version != stored.join and not (goes_by_size and named.join_bytes == stored.join_bytes)


def check_same_table(named: Named, stored: Plan, ledger: Ledger, advice: str = "") -> None:
    if _has_another_table(named, stored):
        change = named.tables[0].name, stored.join, named.join_version
        raise refusal(ledger.folder, "joined table", [change], advice)


def _refused(recipe: Recipe, stored: Plan, may_choose_captions: bool) -> list[Change]:
    allowed = caption_changes(recipe, stored.recipe) if may_choose_captions else []
    return [change for change in refused_changes(recipe, stored) if change not in allowed]


def refused_as_it_is(recipe: Recipe, stored: Plan) -> list[Change]:
    """Of a call's recipe, without --update."""
    return refused_changes(_as_begun(stored.recipe, recipe), stored)


def refused_in_an_update(recipe: Recipe, stored: Plan) -> list[Change]:
    """Of a call's recipe."""
    return _refused(_as_begun(stored.recipe, recipe), stored, not stored.is_derived)


def _check_same_recipe(recipe: Recipe, stored: Plan, ledger: Ledger, updating: bool) -> None:
    if changes := _refused(recipe, stored, updating and not stored.is_derived):
        is_for_an_update = not _refused(recipe, stored, not stored.is_derived)
        raise refusal(ledger.folder, "recipe", changes, _ADVICE_ON_CAPTIONS if is_for_an_update else "")


def _encoded_as(stored: Plan, merged: Merged, receipts: Mapping[int, Receipt]) -> dict[int, str]:
    """The version in each receipt that stands, although its unit has another one now."""
    versions = {n: text for n, text in stored.encoded_as.items() if merged.units[n] == stored.units[n]}
    versions |= {n: x.identity for n, x in receipts.items() if x.identity != merged.units[n].version.text}
    return {n: text for n, text in versions.items() if n not in merged.changed and merged.units[n].kind != VOID}


def _check_corrections_can_follow(recipe: Recipe, stored: Plan, ledger: Ledger) -> None:
    """An update takes a corrected caption as it is stored, so a new trigger word would pass it by."""
    paths = [path for path, _, _ in caption_changes(recipe, stored.recipe)]
    for path in (path for path in paths if path.startswith(("source.caption_template", "source.tags"))):
        if stored.revision and (manifest := ledger.manifest()) and CORRECTED in manifest.notes:
            raise UsageError(
                f"{ledger.folder.url} has captions that a table has corrected, and an update would leave those as they "
                f"are. To change all captions, give the new {path} to `wdsprep add`"
            )


def _continued_draft(recipe: Recipe, stored: Plan, named: Named, ledger: Ledger) -> Draft:
    recipe = going_on_from(stored.recipe, recipe)
    _check_same_recipe(recipe, stored, ledger, named.context.updating)
    _check_corrections_can_follow(recipe, stored, ledger)
    if not named.context.updating:
        check_same_table(named, stored, ledger, _ADVICE_ON_CAPTIONS)
    has_new_captions = bool(caption_changes(recipe, stored.recipe)) or _has_another_table(named, stored)
    listing, (receipts, unsound) = named.listing, Standing(stored, ledger).sort_out()
    merged = merge(stored, named.names, listing, receipts, named.context, ledger.folder)
    plan = dataclasses.replace(
        stored,
        recipe=recipe,
        units=merged.units,
        classes=list(dict.fromkeys(stored.classes + listing.classes)),
        sources=_source_names(stored, merged, named),
        join=stored.join or named.join_version,
        class_sources=sorted({*stored.class_sources, *(merged.moves.get(x, x) for x in listing.class_sources)}),
        encoded_as=_encoded_as(stored, merged, receipts),
        expects_no_videos=named.context.expects_no_videos,
    )
    plan = with_added_columns(plan, merged, listing, named.context)
    if has_new_captions:
        filled = [merged.units[n] for n, receipt in receipts.items() if receipt.read and merged.units[n].kind != VOID]
        plan = with_new_captions(plan, filled, named.join_version, named.join_bytes)
        check_downloads_are_kept(filled, named.context)
    if known_faults(stored.models) and not (ledger.finished() or ledger.finished(staged=True)):
        plan = dataclasses.replace(plan, models=as_made_today(stored.models))
    draft = Draft(plan, stored, named, redo=dict.fromkeys(unsound), changes=merged.describe())
    draft.has_new_captions = has_new_captions
    sort_receipts(draft, receipts, merged.changed, ledger)
    return draft


def _check_plugins(plan: Plan, ledger: Ledger) -> None:
    """Needs no model, so even a finished job does not pass for the work of edited code."""
    for name, use in plan.recipe.plugins(without=plan.kept_encoders).items():
        if not plan.pins[name].startswith(Plugin.find(use).digest):
            raise UsageError(
                f"the plug-in {use} has been edited since {ledger.folder.url} was started, so its results might "
                "differ from the stored ones. Restore the file, or choose another --out"
            )


def _stored_name(source: str) -> str:
    if is_url(source) or source.startswith("pipe:"):
        return public_name(source)
    return os.path.abspath(os.path.expanduser(source))


def _as_begun(stored: Recipe, recipe: Recipe) -> Recipe:
    return going_on_from(stored, with_stored_controls(with_stored_video(recipe, stored), stored))


def stored_plan(recipe: Recipe, ledger: Ledger, updating: bool = False) -> Plan | None:
    """That of an earlier run, which must fit this call. It is checked before the listing, which may take long."""
    check_unused(ledger.folder)
    finish_revision(ledger.folder)
    stored = load_plan(ledger.folder)
    if not stored:
        return None
    if stored.remix:
        raise UsageError(f"{ledger.folder.url} is the output of `wdsprep remix`; choose another --out to encode into")
    if stored.is_revised:
        raise UsageError(
            f"`add` or `drop` has changed {ledger.folder.url} in a way that its sources cannot tell, so `encode` would "
            "undo that. Choose another --out"
        )
    _check_same_recipe(_as_begun(stored.recipe, recipe), stored, ledger, updating)
    _check_plugins(stored, ledger)
    return stored


def draft_plan(
    sources: Sequence[str], recipe: Recipe, context: Context, ledger: Ledger, warn: Callable[[str], None]
) -> Draft:
    """Lists the sources and holds them against the stored plan. Changes nothing."""
    if not sources:
        raise UsageError("name at least one source")
    stored, listing = stored_plan(recipe, ledger, context.updating), Listing(warn)
    if stored and stored.is_derived:
        raise UsageError(f"{ledger.folder.url} is made from {stored.sources[0]}; name that, or choose another --out")
    if stored:
        listing.planned = by_source(stored.units)
        listing.planned_classes, listing.planned_class_sources = stored.classes, set(stored.class_sources)
        expects_no_videos = stored.expects_no_videos and leaves_video_open(recipe)
        recipe = _as_begun(stored.recipe, recipe)
    else:
        recipe, expects_no_videos = with_found_video(recipe, sources, context)
        recipe = with_found_controls(recipe, sources, for_recipe(context, recipe))
    context = dataclasses.replace(for_recipe(context, recipe), expects_no_videos=expects_no_videos)
    list_units(sources, context, listing)
    tables = join.find_tables(recipe.join, recipe.limits) if recipe.join else []
    named = Named(sources, context, listing, tables, lambda: draft_plan(sources, recipe, context, ledger, warn))
    if stored:
        return _continued_draft(recipe, stored, named, ledger)
    return _new_draft(recipe, named, ledger)


def check_models(ledger: Ledger, plan: Plan, models: Mapping[str, ModelRecord]) -> None:
    """Refuses a model that is not the one that the plan records. One commit of a repository may hold several."""
    changes = []
    for name, model in models.items():
        for aspect, old, new in differences(model_meaning(plan.models.get(name, model)), model_meaning(model)):
            if aspect in ("revision", "subfolder"):  # the recipe and the columns cover the other aspects
                changes.append((name if aspect == "revision" else f"{name}'s {aspect}", old, new))
    if changes:
        raise refusal(ledger.folder, "model", changes)


def _joined_draft(draft: Draft, ledger: Ledger) -> Draft:
    """For a job that another has beaten to saving a plan."""
    recipe, named, theirs = draft.plan.recipe, draft.named, load_plan(ledger.folder)
    if not theirs:
        raise OutputError(f"the plan in {ledger.folder.url} was deleted while this job saved its own")
    has_other_captions = draft.stored and (theirs.join, theirs.recipe.digest()) != (draft.plan.join, recipe.digest())
    if has_other_captions or theirs.revision != draft.plan.revision:
        ledger.follow(theirs.generation - 1)
        ledger.check_fence()  # this job is set up for another version, and must not turn theirs back
    in_their_plan = {_as_planned(unit) for unit in theirs.units if unit.kind != VOID}
    if in_their_plan == set(map(_as_planned, named.listing.units)):
        return _continued_draft(recipe, theirs, named, ledger)
    # Their listing may be the fresher one, and ours must not turn it back.
    return named.draft_again()


def _as_planned(unit: Unit) -> tuple[object, ...]:
    return unit.source, unit.span, unit.version


def _saved(plan: Plan, after: Plan | None, ledger: Ledger) -> bool:
    """False if another job has saved a plan first. The change is announced before the plan that begins it."""
    if not after:
        with ledger.folder.lock():
            return save_plan(ledger.folder, plan)
    ledger.follow(after.generation)
    with contextlib.suppress(Overtaken), ledger.fenced():
        ledger.mark_as_changing()
        return save_plan(ledger.folder, plan)
    return False


def _make_way(draft: Draft, ledger: Ledger, is_new_plan: bool) -> None:
    """Removes what earlier plans have left that does not fit this one. A kill leaves that to the next run."""
    ledger.follow(draft.plan.generation)
    clear_uploads(ledger.folder, before=ledger.generation)
    if is_new_plan and ledger.generation:  # with no lock, a job on the old plan may have finished in between
        finished = ledger.finished()
        with ledger.fenced():
            ledger.mark_as_changing(lambda: ledger.finished() == finished)
    standing = Standing(draft.plan, ledger)
    for unit, rejected in draft.redo.items():
        standing.revoke(unit, rejected)


def freeze(draft: Draft, ledger: Ledger) -> Draft:
    """Saves the plan if it has changed. If another job saves first, this one joins that plan."""
    is_new_plan = False
    while not is_new_plan and draft.changes_the_plan:
        if draft.stored:
            draft.plan = dataclasses.replace(draft.plan, generation=draft.stored.generation + 1)
        is_new_plan = _saved(draft.plan, draft.stored, ledger)
        if not is_new_plan:
            models, draft = draft.plan.models, _joined_draft(draft, ledger)
            check_models(ledger, draft.plan, models)
    _make_way(draft, ledger, is_new_plan)
    return dataclasses.replace(draft, stored=draft.plan, redo={})
