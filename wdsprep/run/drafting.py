"""From a call and what the output folder holds to the plan that this run follows."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from wdsprep.errors import UsageError
from wdsprep.format.manifest import ModelRecord
from wdsprep.plan.ledger import Ledger
from wdsprep.plan.merging import Change, merge_units
from wdsprep.plan.plan import Plan, check_unused, load_plan, refusal, remove_demonstration, save_plan
from wdsprep.plugins import Plugin
from wdsprep.recipe import Recipe
from wdsprep.recipe.derived import Inheritance, inherit
from wdsprep.records import Unit, Version
from wdsprep.sources import list_units
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.kinds import PREPARED
from wdsprep.sources.selection import join
from wdsprep.storage.addresses import is_url, public_name
from wdsprep.storage.files import File


@dataclass(frozen=True)
class Named:
    """What this call's sources turned out to be."""

    names: list[str]
    listing: Listing
    tables: list[File]  # of the join
    inheritance: Inheritance | None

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
    finished: set[int]
    redo: list[int]  # finished units that the new plan makes pending again

    def pending(self, units: Sequence[Unit]) -> list[Unit]:
        return [unit for unit in units if unit.index not in self.finished]


def _new_draft(recipe: Recipe, named: Named) -> Draft:
    units, _ = merge_units([], named.listing.units, (), named.listing.warn)
    copied = named.inheritance.columns if named.inheritance else []
    plan = Plan(
        recipe, named.copied_models or {}, copied, named.listing.classes, units, named.join_version, named.names
    )
    return Draft(plan, None, named, set(), [])


def _may_be_redone(change: Change, ledger: Ledger) -> bool:
    """A source that was accepted as damaged may be repaired later."""
    receipt = ledger.receipt(change.unit.index)
    return receipt is None or bool(receipt.damage)


def _merged_units(stored: Plan, listing: Listing, finished: set[int], ledger: Ledger) -> tuple[list[Unit], list[int]]:
    """All units, and the finished ones that must be done again. Refuses a source that has changed."""
    units, changes = merge_units(stored.units, listing.units, finished, listing.warn)
    redo, refused = [], []
    for change in changes:
        index = change.unit.index
        if _may_be_redone(change, ledger):
            redo.append(index)
        elif change.unit.version:
            refused.append((change.unit.label, change.unit.version.text, change.now.text))
        else:  # its server could not say, at the time
            units[index] = dataclasses.replace(units[index], version=Version())
    if refused:
        raise refusal(ledger.folder, "source", refused)
    return units, redo


def _continued_draft(recipe: Recipe, stored: Plan, named: Named, ledger: Ledger) -> Draft:
    if changes := recipe.changes_from(stored.recipe):
        raise refusal(ledger.folder, "recipe", changes)
    if named.join_version != stored.join:
        raise refusal(ledger.folder, "joined table", [(named.tables[0].name, stored.join, named.join_version)])
    if named.copied_models != stored.copied_models:
        change = "copied from a prepared dataset", stored.copied_models, named.copied_models
        raise refusal(ledger.folder, "source", [change])

    finished = ledger.finished()
    units, redo = _merged_units(stored, named.listing, finished, ledger)
    if finished and recipe.limit != stored.recipe.limit:
        last = ledger.receipt(max(finished))
        if last and last.partial:
            redo.append(last.unit)
    names = list(stored.sources)
    if len(units) > len(stored.units):
        names = list(dict.fromkeys(names + named.names))
    classes = list(dict.fromkeys(stored.classes + named.listing.classes))
    plan = dataclasses.replace(stored, recipe=recipe, units=units, classes=classes, sources=names)
    return Draft(plan, stored, named, finished - set(redo), redo)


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
    named = Named(list(map(_stored_name, sources)), listing, tables, inheritance)
    if stored:
        return _continued_draft(recipe, stored, named, ledger)
    return _new_draft(recipe, named)


def check_models(ledger: Ledger, plan: Plan, pins: Mapping[str, str]) -> None:
    """Refuses a model whose revision is not the one that the plan records."""
    changes = [(name, plan.pins[name], pin) for name, pin in pins.items() if plan.pins.get(name, pin) != pin]
    if changes:
        raise refusal(ledger.folder, "model", changes)


def freeze(draft: Draft, ledger: Ledger) -> Draft:
    """Saves the plan if it has changed. If another job saves first, this one joins that plan."""
    if draft.stored is None and _is_to_be_replaced(load_plan(ledger.folder), draft.plan.recipe):
        remove_demonstration(ledger.folder)
    while draft.stored is None or draft.plan.as_json() != draft.stored.as_json():
        if draft.stored:
            ledger.retract_manifest()
            draft.plan = dataclasses.replace(draft.plan, generation=draft.stored.generation + 1)
        for unit in draft.redo:
            ledger.revoke(unit)
        if save_plan(ledger.folder, draft.plan):
            if draft.stored:
                ledger.retract_manifest()  # a job on the old plan may have finished in between
            break
        if theirs := load_plan(ledger.folder):
            pins, draft = draft.plan.pins, _continued_draft(draft.plan.recipe, theirs, draft.named, ledger)
            check_models(ledger, draft.plan, pins)
    return dataclasses.replace(draft, stored=draft.plan, redo=[])
