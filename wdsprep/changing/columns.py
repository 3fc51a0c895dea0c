"""`drop --column`: what a name stands for, and the dataset's plan without it."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from wdsprep.changing.committing import Change
from wdsprep.dataset.columns import Column, Role
from wdsprep.errors import UsageError
from wdsprep.plan.plan import Plan
from wdsprep.recipe import Recipe
from wdsprep.recipe.loading import load_recipe
from wdsprep.records import MAIN
from wdsprep.sources.references import fields_in, picture_pattern, template_fields
from wdsprep.text import first_few

_MEASURES = "measures"
Setting = tuple[str, Any]  # a path in the recipe, and its new value


def _switches(recipe: Recipe) -> dict[str, Setting]:
    """By the name of each thing that can be dropped: the setting that turns it off."""
    switches: dict[str, Setting] = {x.name: (x.path, "none") for x in recipe.encoder_entries() if x.path != "vae"}
    for name, view in recipe.views.items():
        switches[name] = f"views.{name}", "none"
        if view.store != "pixels" and recipe.all_views()[name].spec.keep:
            switches |= {f"{name}.{suffix}": (f"views.{name}.keep", False) for suffix in ("png", "jpg")}
    switches |= dict.fromkeys(("png", "jpg"), ("image.keep", False))
    return switches | {"latent": ("vae", "none"), _MEASURES: ("measure", False)}


def _owner(column: Column, switches: Collection[str]) -> str | None:
    """The name under which a column is dropped. None for those that every sample needs."""
    if column.role is Role.MEASURES:
        return _MEASURES
    names = column.encoder, column.name if column.role is Role.IMAGE else None, column.view != MAIN and column.view
    return next((name for name in names if name and name in switches), None)


def _follows_another(column: Column) -> bool:
    return bool(column.mirrors or column.range_of) or column.role is Role.NOTE


def _resolved(name: str, plan: Plan, switches: Collection[str]) -> str:
    """A column may be named itself, if it is all that its owner makes, apart from its mirror image and its ranges."""
    owners = {column.name: _owner(column, switches) for column in plan.columns}
    if name in owners.values() or name in plan.recipe.views:
        return name
    if owner := owners.get(name):
        others = [x.name for x in plan.columns if owners[x.name] == owner and not _follows_another(x)]
        if others == [name]:
            return owner
        raise UsageError(f"{name} comes and goes with the other columns of {owner} ({first_few(others)}); name {owner}")
    can_go = ", ".join(dict.fromkeys(filter(None, owners.values()))) or "none"
    fault = f"every sample needs its {name}" if name in owners else f"the dataset has no column {name}"
    raise UsageError(f"--column {name}: {fault}. These can be dropped: {can_go}")


def _without(recipe: Recipe, names: Sequence[str], switches: dict[str, Setting]) -> Recipe:
    settings = sorted((switches[name] for name in names), key=lambda setting: -len(setting[0]))  # a view after its keep
    try:
        return load_recipe(recipe.model_dump(mode="json"), settings)
    except UsageError as error:
        raise UsageError(f"other columns need {first_few(list(names))}, so drop those too ({error})") from None


def _ignoring_files(recipe: Recipe, plan: Plan) -> Recipe:
    """An update must not take the files of a view that is gone for samples. `source.image` would tell them apart."""
    files = [x for x in plan.recipe.view_files if x not in (*recipe.view_files, *recipe.source.ignore)]
    has_loose_files = any(unit.kind in ("folder", "zip", "tar") for unit in plan.units)
    if not (has_loose_files and (patterns := list(filter(picture_pattern, files)))) or recipe.source.image:
        return recipe
    return load_recipe(recipe.model_dump(mode="json"), [("source.ignore", [*recipe.source.ignore, *patterns])])


def _needs_one_of(recipe: Recipe, gone: Collection[str | None], notes: Collection[str]) -> bool:
    """Whether the captions, or the choice of samples, go by the text of a captioner that is gone."""
    source, staying = recipe.source, [spec for name, spec in recipe.captioners.items() if name not in gone]
    named = fields_in([source.caption, *source.caption_names]) + template_fields(source.caption_template)
    named += [*recipe.filter.named_fields, *(field for spec in staying for field in spec.quoted_fields)]
    return any(name in named or f"{name}_filled" in notes for name in recipe.captioners if name in gone)


def without_columns(plan: Plan, names: Sequence[str], notes: Collection[str]) -> Change:
    """`notes` are the manifest's. A name that has been dropped before is passed over."""
    switches = _switches(plan.recipe)
    present = {*plan.recipe.views, *(name for x in plan.columns for name in (x.name, _owner(x, switches)))}
    names = [name for name in names if name in present or name not in plan.dropped_columns]
    owners = list(dict.fromkeys(_resolved(name, plan, switches) for name in names))
    recipe = _ignoring_files(_without(plan.recipe, owners, switches), plan) if owners else plan.recipe
    columns = [x for x in plan.columns if _owner(x, switches) not in owners and x.view not in owners]
    gone = {x.encoder for x in plan.columns if x.encoder} - {x.encoder for x in columns}
    staying = {column.name for column in columns}
    groups = {group: [name for name in own if name in staying] for group, own in plan.groups.items()}
    plan = dataclasses.replace(
        plan,
        recipe=recipe,
        columns=columns,
        groups={group: own for group, own in groups.items() if own},
        models={name: model for name, model in plan.models.items() if name not in gone},
        dropped_columns=sorted({*plan.dropped_columns, *names}),
        is_revised=plan.is_revised or _needs_one_of(plan.recipe, gone, notes),
    )
    return Change(plan, recounted={*gone, *owners})
