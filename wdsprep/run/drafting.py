"""From a call and what the output folder holds to the plan that this run follows."""

import dataclasses
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from wdsprep.errors import OutputError, Overtaken, UsageError
from wdsprep.format.manifest import ModelRecord
from wdsprep.plan.handover import clear_uploads
from wdsprep.plan.ledger import Ledger
from wdsprep.plan.merging import merge_units, updated_units
from wdsprep.plan.plan import Plan, check_unused, load_plan, refusal, remove_demonstration, save_plan
from wdsprep.plan.standing import Standing, may_have_failed_only_once, was_never_tried
from wdsprep.plugins import Plugin
from wdsprep.recipe import Recipe
from wdsprep.recipe.derived import Inheritance, inherit
from wdsprep.records import Receipt, Unit
from wdsprep.sources import list_units
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.kinds import PREPARED, VOID
from wdsprep.sources.selection import join
from wdsprep.storage.addresses import is_url, public_name
from wdsprep.storage.files import File


@dataclass(frozen=True)
class Named:
    """What this call's sources turned out to be."""

    sources: Sequence[str]  # as they were given, which may hold credentials
    context: Context
    listing: Listing
    tables: list[File]  # of the join
    inheritance: Inheritance | None

    @property
    def names(self) -> list[str]:
        return list(map(_stored_name, self.sources))

    @property
    def join_version(self) -> str:
        return join.identify(self.tables) if self.tables else ""

    @property
    def copied_models(self) -> dict[str, ModelRecord] | None:
        return self.inheritance.models if self.inheritance else None


@dataclass
class Draft:
    """A plan that is not yet saved. A new dataset's has only what it copies, until the first look at the data."""

    plan: Plan
    stored: Plan | None
    named: Named
    receipts: dict[int, Receipt] = field(default_factory=dict)  # of the units that are finished under this plan
    redo: dict[int, Receipt | None] = field(default_factory=dict)  # units whose receipts must go, and those receipts
    given_up: set[int] = field(default_factory=set)  # those among them that may be given up again without a flag

    @property
    def finished(self) -> Collection[int]:
        return self.receipts.keys()

    @property
    def changes_the_plan(self) -> bool:
        return self.stored is None or not self.plan.means_the_same_as(self.stored)

    def pending(self, units: Sequence[Unit]) -> list[Unit]:
        return [unit for unit in units if unit.index not in self.receipts]


def _new_draft(recipe: Recipe, named: Named) -> Draft:
    units, _ = merge_units([], named.listing.units, (), named.listing.warn)
    copied = named.inheritance.columns if named.inheritance else []
    plan = Plan(
        recipe, named.copied_models or {}, copied, named.listing.classes, units, named.join_version, named.names
    )
    return Draft(plan, None, named)


def _source_names(stored: Plan, units: Sequence[Unit], named: Named) -> list[str]:
    """What a later command lists to find the samples again."""
    dropped = {unit.source for unit in stored.units} - {unit.source for unit in units if unit.kind != VOID}
    dropped.difference_update(named.names)
    names = [name for name in stored.sources if name not in dropped]
    if len(units) > len(stored.units):
        return list(dict.fromkeys(names + named.names))
    return names


def _sort_receipts(draft: Draft, receipts: Mapping[int, Receipt], ledger: Ledger) -> None:
    """Tells the units that stay finished from those that are to be done again."""
    standing, kept = Standing(draft.plan, ledger), 0
    for index, receipt in receipts.items():
        is_named = draft.plan.units[index].access is not None
        if not standing.describes(receipt, index) or (is_named and was_never_tried(receipt)):
            draft.redo[index] = receipt
        elif is_named and may_have_failed_only_once(receipt):
            draft.redo[index] = receipt
            draft.given_up.add(index)
        else:
            kept += receipt.written
            if not receipt.partial or kept == draft.plan.recipe.limit:  # else the schedule will revoke it
                draft.receipts[index] = receipt


def _continued_draft(recipe: Recipe, stored: Plan, named: Named, ledger: Ledger) -> Draft:
    if changes := recipe.changes_from(stored.recipe):
        raise refusal(ledger.folder, "recipe", changes)
    if named.join_version != stored.join:
        raise refusal(ledger.folder, "joined table", [(named.tables[0].name, stored.join, named.join_version)])
    if named.copied_models != stored.copied_models:
        change = "copied from a prepared dataset", stored.copied_models, named.copied_models
        raise refusal(ledger.folder, "source", [change])

    receipts, unsound = Standing(stored, ledger).sort_out()
    units = updated_units(stored.units, named.listing, receipts, named.context.updating, ledger.folder)
    classes = list(dict.fromkeys(stored.classes + named.listing.classes))
    sources = _source_names(stored, units, named)
    plan = dataclasses.replace(stored, recipe=recipe, units=units, classes=classes, sources=sources)
    draft = Draft(plan, stored, named, redo=dict.fromkeys(unsound))
    _sort_receipts(draft, receipts, ledger)
    return draft


def _check_plugins(plan: Plan, ledger: Ledger) -> None:
    """Needs no model, so even a finished job does not pass for the work of edited code."""
    for name, use in plan.recipe.plugins(without=plan.copied_encoders).items():
        if not plan.pins[name].startswith(Plugin.find(use).digest):
            raise UsageError(
                f"the plug-in {use} has been edited since {ledger.folder.url} was started, so its results might "
                "differ from the stored ones. Restore the file, or choose another --out"
            )


def _is_to_be_replaced(stored: Plan | None, recipe: Recipe) -> bool:
    """A demonstration never stands in the way of a run with another recipe."""
    return bool(stored and stored.is_demonstration and recipe.changes_from(stored.recipe))


def _stored_name(source: str) -> str:
    if is_url(source) or source.startswith("pipe:"):
        return public_name(source)
    return os.path.abspath(os.path.expanduser(source))


def draft_plan(
    sources: Sequence[str], recipe: Recipe, context: Context, ledger: Ledger, warn: Callable[[str], None]
) -> Draft:
    """Lists the sources and holds them against the stored plan. Changes nothing."""
    if not sources:
        raise UsageError("name at least one source")
    check_unused(ledger.folder)
    stored = load_plan(ledger.folder)
    if stored and stored.remix:
        raise UsageError(f"{ledger.folder.url} is the output of `wdsprep remix`; choose another --out to encode into")
    if _is_to_be_replaced(stored, recipe):  # `freeze` does that, once this run is known to have its models
        stored = None
    listing = Listing(warn)
    if stored:
        if changes := recipe.changes_from(stored.recipe):  # before the listing, which may take long
            raise refusal(ledger.folder, "recipe", changes)
        _check_plugins(stored, ledger)
        listing.planned = stored.by_source()

    inheritance = inherit(sources, context.out, recipe)
    list_units(sources, context, listing, PREPARED if inheritance else None)
    tables = join.find_tables(recipe.join, recipe.limits) if recipe.join else []
    named = Named(sources, context, listing, tables, inheritance)
    if stored:
        return _continued_draft(recipe, stored, named, ledger)
    return _new_draft(recipe, named)


def check_models(ledger: Ledger, plan: Plan, pins: Mapping[str, str]) -> None:
    """Refuses a model whose revision is not the one that the plan records."""
    changes = [(name, plan.pins[name], pin) for name, pin in pins.items() if plan.pins.get(name, pin) != pin]
    if changes:
        raise refusal(ledger.folder, "model", changes)


def _joined_draft(draft: Draft, ledger: Ledger) -> Draft:
    """For a job that another has beaten to saving a plan."""
    recipe, named, theirs = draft.plan.recipe, draft.named, load_plan(ledger.folder)
    if not theirs:
        raise OutputError(f"the plan in {ledger.folder.url} was deleted while this job saved its own")
    in_their_plan = {_as_planned(unit) for units in theirs.by_source().values() for unit in units}
    if in_their_plan == set(map(_as_planned, named.listing.units)):
        return _continued_draft(recipe, theirs, named, ledger)
    # Their listing may be the fresher one, and ours must not turn it back.
    return draft_plan(named.sources, recipe, named.context, ledger, named.listing.warn)


def _as_planned(unit: Unit) -> tuple[object, ...]:
    return unit.source, unit.span, unit.version


def _saved(plan: Plan, after: Plan | None, ledger: Ledger) -> bool:
    """False if another job has saved a plan first. The manifest goes before the plan that it would belie."""
    if not after:
        with ledger.folder.lock():
            return save_plan(ledger.folder, plan)
    ledger.generation = after.generation
    try:
        with ledger.fenced():
            if _is_to_be_replaced(after, plan.recipe):
                remove_demonstration(ledger)
            ledger.remove_summary()
            return save_plan(ledger.folder, plan)
    except Overtaken:
        return False


def _make_way(draft: Draft, ledger: Ledger, is_new_plan: bool) -> None:
    """Removes what earlier plans have left that does not fit this one. A kill leaves that to the next run."""
    ledger.generation = draft.plan.generation
    clear_uploads(ledger.folder, before=ledger.generation)
    if is_new_plan and ledger.generation:  # with no lock, a job on the old plan may have finished in between
        finished = ledger.finished()
        with ledger.fenced():
            ledger.remove_summary(lambda: ledger.finished() == finished)
    standing = Standing(draft.plan, ledger)
    for unit, rejected in draft.redo.items():
        standing.revoke(unit, rejected)


def freeze(draft: Draft, ledger: Ledger) -> Draft:
    """Saves the plan if it has changed. If another job saves first, this one joins that plan."""
    is_new_plan = False
    while not is_new_plan and draft.changes_the_plan:
        last = draft.stored
        if not last and _is_to_be_replaced(found := load_plan(ledger.folder), draft.plan.recipe):
            last = found
        if last:
            draft.plan = dataclasses.replace(draft.plan, generation=last.generation + 1)
        is_new_plan = _saved(draft.plan, last, ledger)
        if not is_new_plan:
            pins, draft = draft.plan.pins, _joined_draft(draft, ledger)
            check_models(ledger, draft.plan, pins)
    _make_way(draft, ledger, is_new_plan)
    return dataclasses.replace(draft, stored=draft.plan, redo={})
