"""From a call and what the output folder holds to the plan that this run follows."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from wdsprep.errors import UsageError
from wdsprep.plan.ledger import Ledger
from wdsprep.plan.plan import Plan, check_unused, load_plan, merge_units, refusal, remove_demonstration, save_plan
from wdsprep.recipe import Recipe
from wdsprep.recipe.derived import Inheritance, inherit
from wdsprep.sources import join, list_units
from wdsprep.sources.spec import Context, Listing
from wdsprep.storage.addresses import is_url, public_name
from wdsprep.storage.files import File


@dataclass(frozen=True)
class Inputs:
    """What this call's sources turned out to be."""

    names: list[str]
    listing: Listing
    tables: list[File]  # of the join
    inheritance: Inheritance | None


@dataclass
class Draft:
    """A plan that is not yet saved. A new dataset's lacks its models and columns until the probe."""

    plan: Plan
    stored: Plan | None
    inputs: Inputs
    finished: set[int]
    redo: list[int]  # finished units that the new plan makes pending again


def _check_inheritance(stored: Plan, inheritance: Inheritance | None, ledger: Ledger) -> None:
    before = {name: stored.models[name] for name in stored.copied} if stored.units[0].kind == "prepared" else None
    if before != (now := inheritance.models if inheritance else None):
        raise refusal(ledger.folder, "source", [("copied from a prepared dataset", before, now)])


def _merge(recipe: Recipe, stored: Plan | None, inputs: Inputs, ledger: Ledger) -> Draft:
    listing, joined = inputs.listing, join.identify(inputs.tables) if inputs.tables else ""
    if not stored:
        units, _ = merge_units([], listing.units, (), listing.warn)
        copied = list(inputs.inheritance.models) if inputs.inheritance else []
        return Draft(
            Plan(recipe, {}, [], listing.classes, units, joined, inputs.names, copied), None, inputs, set(), []
        )
    if joined != stored.join:
        raise refusal(ledger.folder, "joined table", [(inputs.tables[0].name, stored.join, joined)])
    _check_inheritance(stored, inputs.inheritance, ledger)
    finished = ledger.finished()
    units, changed = merge_units(stored.units, listing.units, finished, listing.warn)
    # A source that was accepted as damaged may be repaired later.
    redo = [u.index for u, _ in changed if (receipt := ledger.receipt(u.index)) is None or receipt.damage]
    if changes := [(u.label, u.identity, now) for u, now in changed if u.identity and u.index not in redo]:
        raise refusal(ledger.folder, "source", changes)
    for unit in (unit for unit, _ in changed if unit.index not in redo):  # its server could not say, at the time
        units[unit.index] = dataclasses.replace(units[unit.index], identity="")
    if finished and recipe.limit != stored.recipe.limit:
        last = ledger.receipt(max(finished))
        redo += [last.unit] if last and last.partial else []
    classes = list(dict.fromkeys(stored.classes + listing.classes))
    names = list(dict.fromkeys([*stored.sources, *inputs.names])) if len(units) > len(stored.units) else stored.sources
    plan = dataclasses.replace(stored, recipe=recipe, units=units, classes=classes, sources=names)
    return Draft(plan, stored, inputs, finished - set(redo), redo)


def _is_to_be_replaced(stored: Plan | None, recipe: Recipe) -> bool:
    """A demonstration never stands in the way of a run with another recipe."""
    return bool(stored and stored.is_demonstration and recipe.changes_from(stored.recipe))


def _check_recipe(stored: Plan | None, recipe: Recipe, ledger: Ledger) -> None:
    if stored and (changes := recipe.changes_from(stored.recipe)):
        raise refusal(ledger.folder, "recipe", changes)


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
    _check_recipe(stored, recipe, ledger)
    listing = Listing(warn, stored.by_source() if stored else {})
    inheritance = inherit(sources, context.out, recipe)
    list_units(sources, dataclasses.replace(context, prepared=inheritance is not None), listing)
    tables = join.find_tables(recipe.join, recipe.limits) if recipe.join else []
    names = [
        public_name(x) if is_url(x) or x.startswith("pipe:") else os.path.abspath(os.path.expanduser(x))
        for x in sources
    ]
    return _merge(recipe, stored, Inputs(names, listing, tables, inheritance), ledger)


def check_models(ledger: Ledger, stored: Plan, pins: dict[str, str]) -> None:
    changes = [(name, stored.pins.get(name), pin) for name, pin in pins.items() if stored.pins.get(name) != pin]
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
        pins, stored = draft.plan.pins, load_plan(ledger.folder)
        _check_recipe(stored, draft.plan.recipe, ledger)
        draft = _merge(draft.plan.recipe, stored, draft.inputs, ledger)
        check_models(ledger, draft.plan, pins)
    return dataclasses.replace(draft, stored=draft.plan, redo=[])
