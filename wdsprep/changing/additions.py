"""What a call of `add` asks for: the columns to compute, and the dataset's plan once it has them."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

from wdsprep.dataset.columns import CAPTION, RECORD, Column, Role
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.meaning import is_same
from wdsprep.dataset.migrations import places
from wdsprep.deriving.kept import NOT_INHERITED, has_new_captions, kept_columns
from wdsprep.deriving.recipe import RecipeName, derived_recipe, inherited_fields
from wdsprep.errors import UsageError
from wdsprep.plan.plan import Plan
from wdsprep.recipe import Recipe
from wdsprep.recipe.loading import load_recipe
from wdsprep.sources.references import template_fields

Setting = tuple[str, Any]  # a path in the recipe, and its value
_OF_CAPTIONS = "caption", "captions", "caption_template", "strip", "tags", "store_captions"  # fields of `source`
_ALWAYS_COMPUTED = Role.CAPTION, Role.LABEL, Role.RECORD


def _settings_of(recipe: RecipeName) -> Iterator[Setting]:
    """What a recipe states comes on top of the dataset's own."""
    for section, fields in load_recipe(recipe).model_dump(exclude_unset=True).items():
        if isinstance(fields, dict) and fields:
            yield from ((f"{section}.{name}", value) for name, value in fields.items())
        else:
            yield section, fields


def _check_only_columns(settings: Sequence[Setting]) -> None:
    for path, _ in settings:
        section, _, field = path.partition(".")
        chooses_captions = section == "join" or (section == "source" and field.partition(".")[0] in _OF_CAPTIONS)
        if section in NOT_INHERITED and section != "limits" and not chooses_captions:
            raise UsageError(
                f"`add` keeps all samples where they are, so it takes no {path}. To choose among them, use "
                "`wdsprep drop`, `wdsprep remix` or Loader(where=...)"
            )


def _check_table_is_used(recipe: Recipe) -> None:
    source = recipe.source
    references = source.caption or source.caption_names or set(template_fields(source.caption_template)) - {"caption"}
    if recipe.join and not (recipe.join.caption or references or recipe.named_fields):
        raise UsageError("nothing is taken from the --join table; name its column of captions with --join-caption")


def _implied_settings(manifest: Manifest, settings: Sequence[Setting]) -> Iterator[Setting]:
    """They hold for this job, and are not stored."""
    given, template = dict(settings), "source.caption_template"
    if manifest.recipe["source"].get("caption_template") and given.get(template, ...) is None:
        yield template, "{caption}"  # which goes back to the sources' own
    if given.get("join.caption") and not any(path.startswith(("limits", "captioners")) for path in given):
        yield "limits.skipped", 1  # a table of corrections may list only a few samples of many


def _must_be_dropped_first(column: Column) -> UsageError:
    name = column.encoder or column.name
    return UsageError(
        f"the dataset has {name} already, and this call would change or remove it. Choose another name, or first "
        f"remove it with `wdsprep drop --column {name}`"
    )


def _check_nothing_is_lost(recipe: Recipe, manifest: Manifest) -> None:
    """New captions are encoded again. Any other column means for good what it meant."""
    as_stored = load_recipe({"source": inherited_fields(manifest)["source"]}).source
    if recipe.source.caption_count < as_stored.caption_count:
        raise UsageError(f"each sample has {as_stored.caption_count} captions; name as many with source.captions")
    as_stored = as_stored.model_copy(update={"store_captions": False})  # so no captioner fills their gaps
    kept = kept_columns(recipe.model_copy(update={"source": as_stored, "join": None}), manifest)
    for column in manifest.columns.values():
        is_measured_again = column.role is Role.MEASURES and recipe.measure
        if not (column in kept or column.role in _ALWAYS_COMPUTED or is_measured_again):
            raise _must_be_dropped_first(column)


def _asks_for_more(recipe: Recipe, kept: Sequence[Column], manifest: Manifest) -> bool:
    stored = load_recipe(inherited_fields(manifest))
    is_all_kept = all(x in kept or x.role in _ALWAYS_COMPUTED for x in manifest.columns.values())
    changed = {path.partition(".")[0] for path, _, _ in recipe.changes_from(stored)} - {*NOT_INHERITED, "model"}
    return bool(changed) or not is_all_kept or has_new_captions(recipe, stored, manifest)


def _corrects_captions(recipe: Recipe, manifest: Manifest, settings: Sequence[Setting]) -> bool:
    may_name_other_cells = any(path.startswith(("source", "views", "captioners")) for path, _ in settings)
    return bool(recipe.join and recipe.join.caption) and CAPTION.name in manifest.columns and not may_name_other_cells


def _to_try_again(recipe: Recipe, manifest: Manifest, settings: Sequence[Setting]) -> set[str]:
    """The columns in which some samples have no value. A manifest is no consent to run code."""
    paths = {path for path, _ in settings}
    untrusted = {
        name
        for name, path, spec, _ in recipe.encoder_entries()
        if (spec.plugin or spec.trusts_remote_code) and paths.isdisjoint((f"{path}.use", f"{path}.trust_remote_code"))
    }
    return {name for name in manifest.missing if manifest.columns[name].encoder not in untrusted}


@dataclass(frozen=True)
class Addition:
    recipe: Recipe  # by which the columns are computed from the stored samples
    kept: list[Column]  # the stored columns that need no computing
    settings: Sequence[Setting]
    retried: Set[str] = frozenset()  # if it adds nothing: the columns whose missing values it looks for again
    adds_more: bool = True
    has_new_captions: bool = False
    corrects_captions: bool = False  # its table gives whole captions in place of stored ones, and nothing else

    @classmethod
    def asked_for(cls, manifest: Manifest, recipe: RecipeName, changes: Sequence[Setting]) -> "Addition":
        settings = [*(_settings_of(recipe) if recipe else ()), *changes]
        _check_only_columns(settings)
        resolved = derived_recipe(manifest, None, [*settings, *_implied_settings(manifest, settings)])
        _check_table_is_used(resolved)
        _check_nothing_is_lost(resolved, manifest)
        kept = kept_columns(resolved, manifest)
        if _asks_for_more(resolved, kept, manifest):
            has_other_captions = has_new_captions(resolved, load_recipe(manifest.recipe), manifest)
            corrects = _corrects_captions(resolved, manifest, settings)
            return cls(resolved, kept, settings, has_new_captions=has_other_captions, corrects_captions=corrects)
        retried = _to_try_again(resolved, manifest, settings)
        encoders = {manifest.columns[name].encoder for name in retried} - {None}
        kept = [x for x in kept if not (x.name in retried or x.encoder in encoders or x == RECORD)]
        return cls(resolved, kept, settings, retried, adds_more=False)

    @property
    def only_corrects_captions(self) -> bool:
        return self.corrects_captions and all(path.startswith(("join", "limits")) for path, _ in self.settings)

    def _overrules_joined_captions(self, old: Recipe) -> bool:
        """A table that the dataset was made with would win again. Only a captioner's one text stands before it."""
        source = self.recipe.source
        is_overruled = source.caption_names or (source.caption and not self.recipe.chooses_generated_captions)
        return bool(old.join and old.join.caption and is_overruled)

    def _stored_recipe(self, old: Recipe, gains_captions: bool) -> Recipe:
        """It also says how the sources are read, so that `encode --update` can make all columns."""
        own = {name: value for name, value in old.model_dump(mode="json").items() if name in NOT_INHERITED}
        fields: dict[str, Any] = self.recipe.model_dump(mode="json") | own | {"measure": bool(self.recipe.measure)}
        settings = [(path, value) for path, value in self.settings if path.startswith("source.")]
        new = self.recipe.source
        if new.caption or new.caption_names:  # they start from scratch
            anew = {"caption": new.caption, "captions": new.captions, "caption_template": new.caption_template}
            fields["source"] = fields["source"] | anew
        if self._overrules_joined_captions(old):
            settings.append(("join.caption", None))
        if gains_captions:
            settings.append(("source.store_captions", None))
        return load_recipe(fields, settings)

    def revised_plan(self, plan: Plan, computing: Plan) -> Plan:
        """`computing` is the first pass's plan. Each encoder's columns become a group, so that they can go alone."""
        stored = {column.name: column for column in plan.columns}
        for column in computing.columns:
            if not is_same(stored.get(column.name, column).as_json(), column.as_json()):
                raise _must_be_dropped_first(stored[column.name])
        new = [x for x in computing.columns if x.name not in stored and x.role is not Role.LABEL]
        groups, by_owner = dict(plan.groups), dict[str, list[str]]()
        for column in new:
            by_owner.setdefault(_group_of(column), []).append(column.name)
        for owner, names in by_owner.items():
            candidates = itertools.chain([owner], (f"{owner}-{number}" for number in itertools.count(2)))
            groups[next(name for name in candidates if name not in groups)] = names
        can_be_updated = self.corrects_captions and not places.numbers_samples(plan.units)  # it goes by their KEYs
        is_untold = self._overrules_joined_captions(plan.recipe) or (bool(self.recipe.join) and not can_be_updated)
        return dataclasses.replace(
            plan,
            recipe=self._stored_recipe(plan.recipe, CAPTION in new),
            columns=[*(column for column in plan.columns if column != RECORD), *new, RECORD],
            groups=groups,
            models=computing.models | plan.models,
            kept=[column for column in plan.kept if column in self.kept],
            is_revised=plan.is_revised or is_untold,
        )


def _group_of(column: Column) -> str:
    if column.role is Role.CAPTION:
        return "captions"
    return column.encoder or column.name.removesuffix(".json").replace(".", "_")
