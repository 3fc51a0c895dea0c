"""From a call and what the output folder holds to the plan that this run follows."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from wdsprep.errors import UsageError
from wdsprep.plan.ledger import Ledger
from wdsprep.plan.plan import Plan, check_unused, load_plan, merge_units, refusal, save_plan
from wdsprep.recipe import Recipe
from wdsprep.sources import join, list_units
from wdsprep.sources.spec import Context, Listing
from wdsprep.storage.files import File


@dataclass
class Draft:
    """A plan that is not yet saved. A new dataset's lacks its models and columns until the probe."""

    plan: Plan
    stored: Plan | None
    listing: Listing
    finished: set[int]
    tables: list[File]  # of the join
    redo: list[int]  # finished units that the new plan makes pending again


def _merge(recipe: Recipe, stored: Plan | None, listing: Listing, tables: list[File], ledger: Ledger) -> Draft:
    joined = join.identify(tables) if tables else ""
    if not stored:
        units, _ = merge_units([], listing.units, (), listing.warn)
        return Draft(Plan(recipe, {}, [], listing.classes, units, joined), None, listing, set(), tables, [])
    if joined != stored.join:
        raise refusal(ledger.folder, "joined table", [(tables[0].name, stored.join, joined)])
    finished = ledger.finished()
    units, changed = merge_units(stored.units, listing.units, finished, listing.warn)
    # A source that was accepted as damaged may be repaired later.
    redo = [u.index for u, _ in changed if (receipt := ledger.receipt(u.index)) is None or receipt.damage]
    if changes := [(u.label, u.identity, now) for u, now in changed if u.index not in redo]:
        raise refusal(ledger.folder, "source", changes)
    if finished and recipe.limit != stored.recipe.limit:
        last = ledger.receipt(max(finished))
        redo += [last.unit] if last and last.partial else []
    classes = list(dict.fromkeys(stored.classes + listing.classes))
    plan = dataclasses.replace(stored, recipe=recipe, units=units, classes=classes)
    return Draft(plan, stored, listing, finished - set(redo), tables, redo)


def _stored_plan(recipe: Recipe, ledger: Ledger) -> Plan | None:
    stored = load_plan(ledger.folder)
    if stored and (changes := recipe.changes_from(stored.recipe)):
        raise refusal(ledger.folder, "recipe", changes)
    return stored


def draft_plan(
    sources: Sequence[str], recipe: Recipe, context: Context, ledger: Ledger, warn: Callable[[str], None]
) -> Draft:
    """Lists the sources and holds them against the stored plan. Changes nothing."""
    if not sources:
        raise UsageError("name at least one source")
    check_unused(ledger.folder)
    stored = _stored_plan(recipe, ledger)
    listing = Listing(warn, stored.by_source() if stored else {})
    list_units(sources, context, listing)
    tables = join.find_tables(recipe.join, recipe.limits) if recipe.join else []
    return _merge(recipe, stored, listing, tables, ledger)


def check_models(ledger: Ledger, stored: Plan, pins: dict[str, str]) -> None:
    changes = [(name, stored.pins.get(name), pin) for name, pin in pins.items() if stored.pins.get(name) != pin]
    if changes:
        raise refusal(ledger.folder, "model", changes)


def freeze(draft: Draft, ledger: Ledger) -> Draft:
    """Saves the plan if it has changed. If another job saves first, this one joins that plan."""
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
        pins = draft.plan.pins
        draft = _merge(draft.plan.recipe, _stored_plan(draft.plan.recipe, ledger), draft.listing, draft.tables, ledger)
        check_models(ledger, draft.plan, pins)
    return dataclasses.replace(draft, stored=draft.plan, redo=[])
