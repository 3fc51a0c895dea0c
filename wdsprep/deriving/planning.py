"""The new dataset's plan. It has a unit for each of the parents' shards."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence

from wdsprep.dataset.meaning import differences, merged_classes, model_meaning
from wdsprep.dataset.migrations import places
from wdsprep.deriving.kept import kept_columns, reads_view_files, usable_crops
from wdsprep.deriving.parents import Parent
from wdsprep.deriving.pictures import Pictures
from wdsprep.deriving.samples import ParentAccess, ShardAccess
from wdsprep.jobs.ledger import Ledger
from wdsprep.plan.merging import emptied, numbered
from wdsprep.plan.plan import Plan, refusal
from wdsprep.plan.standing import Standing
from wdsprep.plan.tracing import origins_of
from wdsprep.recipe import Recipe
from wdsprep.records import Basis, Unit, Version
from wdsprep.run.drafting import Draft, Named, check_same_table, sort_receipts
from wdsprep.sources.kinds import PREPARED, VOID
from wdsprep.storage.addresses import fingerprint


def _dataset_of(unit: Unit) -> str:
    return unit.source.rpartition("/")[0]


def listed_shards(parents: Sequence[Parent], plan: Plan) -> list[Unit]:
    """A unit's version covers all else that its samples depend on."""
    accesses = [ParentAccess(x.location, x.manifest.digest, number) for number, x in enumerate(parents)]
    crops, more = [column.name for column in usable_crops(plan.recipe, plan.kept)], ""
    if plan.view_files_version:
        more += f", view files {plan.view_files_version}"
    if plan.recipe.limit:  # which samples are first depends on all shards
        more += f", the first {plan.recipe.limit} of {fingerprint(str([x.digest for x in accesses]), 16)}"
    units = []
    for parent, access in zip(parents, accesses, strict=True):
        for number, shard in enumerate(parent.manifest.shards):
            version = Version(f"sha256 {'+'.join(shard.digests)}{more}", Basis.DIGEST)
            own = ShardAccess(access, number, crops)
            units.append(Unit(PREPARED, parent.shard_name(shard), version, None, shard.samples, access=own))
    return units


def in_their_places(
    planned: Sequence[Unit], listed: Sequence[Unit], signs: Sequence[Callable[[Unit], Hashable]]
) -> list[Unit]:
    """The planned units, each replaced by the listed one with the same sign, and then the other listed ones.

    The surest sign comes first. A planned unit that nothing replaces has no `access`.
    """
    units, left = list(planned), dict(enumerate(listed))
    for sign in signs:
        waiting = defaultdict(list)
        for number in reversed(left):
            waiting[sign(left[number])].append(number)
        for old in units:
            if old.access is None and old.kind != VOID and waiting[sign(old)]:
                new = dataclasses.replace(left.pop(waiting[sign(old)].pop()), index=old.index)
                units[old.index] = places.carried_over(old, new) if old.version == new.version else new
    return units + numbered(list(left.values()), len(units))


def _updated_units(stored: Plan, listed: Sequence[Unit], named: Collection[str]) -> list[Unit]:
    """A shard that a parent no longer has is emptied. A parent that the call leaves out stays as it is."""
    signs = (lambda x: (x.source, x.version), lambda x: x.version, lambda x: x.source)
    units = in_their_places(stored.units, listed, signs)
    present = {*named, *(_dataset_of(old) for old, new in zip(stored.units, units, strict=False) if new.access)}

    def is_gone(unit: Unit) -> bool:
        return unit.kind != PREPARED or (unit.access is None and _dataset_of(unit) in present)

    return [emptied(unit) if is_gone(unit) else unit for unit in units]


def _check_same_parents(stored: Plan, fresh: Plan, ledger: Ledger) -> None:
    for name in stored.kept_encoders & fresh.kept_encoders:
        for aspect, old, new in differences(model_meaning(stored.models[name]), model_meaning(fresh.models[name])):
            raise refusal(ledger.folder, "source", [(f"the {aspect} of its {name}", old, new)])
    names, new_names = ([column.name for column in plan.kept] for plan in (stored, fresh))
    if not stored.is_derived or (names != new_names and not stored.copies_known_faults):
        raise refusal(ledger.folder, "source", [("columns kept of a prepared dataset", names, new_names)])
    if stored.classes and not fresh.classes:
        raise refusal(ledger.folder, "source", [("classes", stored.classes, "only numbers")])


def _fresh_plan(recipe: Recipe, parents: Sequence[Parent], named: Named) -> Plan:
    """It has no units yet, and only the kept columns."""
    manifest = parents[0].manifest
    kept, missing = kept_columns(recipe, manifest), {name for parent in parents for name in parent.manifest.missing}
    with_gaps = [x for x in usable_crops(recipe, kept) if x.name in missing]  # so they are cut from the originals again
    kept = [column for column in kept if column not in with_gaps]
    models = {name: model for name, model in manifest.models.items() if name in {column.encoder for column in kept}}
    classes = merged_classes([parent.manifest for parent in parents])
    names = [parent.name for parent in parents]
    return Plan(recipe, models, [], classes, [], named.join_version, names, join_bytes=named.join_bytes, kept=kept)


def _with_origins(plan: Plan, parents: Sequence[Parent]) -> Plan:
    """The parents may be deleted, so the new dataset notes where their images are."""
    has_other_parents = any(unit.access is None and unit.kind != VOID for unit in plan.units)
    origins = list(plan.origins) if has_other_parents else []
    for parent in parents:
        origins += [origin for origin in origins_of(parent.location) if origin not in origins]
    return dataclasses.replace(plan, origins=origins)


def _with_view_files(plan: Plan, pictures: Pictures) -> Plan:
    """Sources that are gone say nothing of the files that they had."""
    if not reads_view_files(plan.recipe, plan.kept):
        return plan
    return dataclasses.replace(plan, view_files_version=pictures.version or plan.view_files_version)


def draft_dataset(
    recipe: Recipe, parents: Sequence[Parent], pictures: Pictures, stored: Plan | None, named: Named, ledger: Ledger
) -> Draft:
    """Holds the parents against the stored plan. Changes nothing."""
    fresh = _fresh_plan(recipe, parents, named)
    if not stored:
        plan = _with_view_files(fresh, pictures)
        plan = dataclasses.replace(plan, units=numbered(listed_shards(parents, plan)))
        return Draft(_with_origins(plan, parents), None, named)

    _check_same_parents(stored, fresh, ledger)
    check_same_table(named, stored, ledger)
    plan = _with_view_files(
        dataclasses.replace(stored, recipe=recipe, is_checked=True, is_to_be_redone=False), pictures
    )
    units = _updated_units(stored, listed_shards(parents, plan), fresh.sources)
    receipts, unsound = Standing(stored, ledger).sort_out()
    changed = [n for n in receipts if units[n].version != stored.units[n].version and stored.units[n].kind != VOID]
    is_asked_for = named.context.updating or recipe.limit != stored.recipe.limit or stored.is_to_be_redone
    if changed and not is_asked_for:
        changes = [(stored.units[n].label, stored.units[n].version.text, units[n].version.text) for n in changed]
        raise refusal(ledger.folder, "source", changes, ", or add --update to encode again what has changed")
    plan = dataclasses.replace(
        plan,
        units=units,
        classes=list(dict.fromkeys(stored.classes + fresh.classes)),
        sources=list(dict.fromkeys(_dataset_of(unit) for unit in units if unit.kind != VOID)),
    )
    draft = Draft(plan if units == stored.units else _with_origins(plan, parents), stored, named)
    draft.redo, draft.changes = dict.fromkeys(unsound), [f"Changed: {stored.units[n].label}." for n in changed[:3]]
    sort_receipts(draft, receipts, changed, ledger)
    return draft
