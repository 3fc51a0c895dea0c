"""A control is a picture that a pipeline is given, to edit it or to refer to it. In a recipe it is a view."""

import re
from collections.abc import Sequence
from typing import Any

from wdsprep.encoders.prompt.families import Family
from wdsprep.encoders.prompt.index import PipelineIndex
from wdsprep.errors import UsageError
from wdsprep.recipe import Recipe
from wdsprep.recipe.loading import load_recipe
from wdsprep.sources.roles import as_controls, as_flags

Change = tuple[str, Any]  # a path in the recipe, and its value

_NUMBERED = re.compile(r"control(\d*)")
_RESAMPLE = "lanczos"  # with which all the pipelines scale a control


def _family(recipe: Recipe) -> Family | None:
    return PipelineIndex.find(recipe.model).family if recipe.model else None


def _shows_another_picture(recipe: Recipe, name: str) -> bool:
    view = recipe.views[name]
    return view.file not in (None, recipe.source.image) and view.store != "weights"


def _place(name: str) -> float:
    """control, control2 and so on come first. Other names keep their order."""
    numbered = _NUMBERED.fullmatch(name)
    return int(numbered[1] or 0) if numbered else float("inf")


def usual_controls(recipe: Recipe) -> list[str]:
    """The controls, unless `prompt.view` names them. Of several views of one file, only the first is one."""
    by_file: dict[str | None, str] = {}
    for name in sorted(recipe.views, key=_place):
        if _shows_another_picture(recipe, name) and "mask" not in name.split("_"):
            by_file.setdefault(recipe.views[name].file, name)
    return list(by_file.values())


def control_names(recipe: Recipe) -> list[str]:
    """In the order in which the pipeline gets them."""
    if recipe.prompt and recipe.prompt.views:
        return list(recipe.prompt.views)
    return usual_controls(recipe)


def takes_controls(recipe: Recipe) -> bool:
    family = _family(recipe)
    return bool(family and family.editing)


def lacks_control(recipe: Recipe) -> bool:
    """Whether its pipeline needs a control, and it names none."""
    if control_names(recipe):
        return False
    family = _family(recipe)
    return bool(family and family.editing and family.editing.needs_one)


def check_has_control(recipe: Recipe) -> None:
    if lacks_control(recipe):
        raise UsageError(
            f"{recipe.model} edits a picture, so each sample needs a control: the picture before the edit. "
            f"Say where it is, as in {control_flags(['source.png'])} for a.source.png beside a.target.png, "
            f"or {control_flags(['control/'])} for a folder"
        )


def rescaled_for_text(recipe: Recipe) -> Sequence[str]:
    """The controls that the text encoder gets from their files, and not as the pixels of their views."""
    if not (recipe.prompt and recipe.prompt.views):
        return ()
    family = _family(recipe)
    return recipe.prompt.views if family and family.editing and family.editing.text_side else ()


def _check_prompt(recipe: Recipe, family: Family) -> None:
    editing, prompt = family.editing, recipe.prompt
    if not prompt:
        return
    if prompt.views and not (editing and editing.text_sees_them):
        raise UsageError(f"the text encoder of {family.name} sees no picture; leave prompt.view out")
    for name in prompt.views:
        if not _shows_another_picture(recipe, name):
            raise UsageError(f"prompt.view names {name}, which shows the main image. A control has a `file` of its own")
    text_sees_controls = editing and editing.text_sees_them and (control_names(recipe) or editing.needs_one)
    if prompt.empty_instruction and not text_sees_controls:
        raise UsageError(
            f"the text encoder of {family.name} sees no control here, so one empty caption serves all samples, and it "
            "is always stored; leave prompt.empty_instruction out"
        )


def _seen_by_text(recipe: Recipe, family: Family) -> list[str]:
    """If the text encoder takes one picture, a view called `control` goes before those with other names."""
    assert family.editing and recipe.prompt
    names = control_names(recipe)
    if family.editing.text_takes_several:
        return names
    if not recipe.prompt.views:
        names = list(filter(_NUMBERED.fullmatch, names)) or names
    if len(names) > 1:
        raise UsageError(
            f"{family.name} takes one control, and the views {', '.join(names)} are {len(names)}. If only one of them "
            f"is a control, name it, as in --set prompt.view={names[0]}. Qwen-Image-Edit Plus and FLUX.2 take several"
        )
    return names


def _check_first_control(recipe: Recipe, family: Family, name: str) -> None:
    assert family.editing
    if recipe.views[name].optional and (family.editing.needs_one or family.editing.text_sees_them):
        raise UsageError(
            f"with {family.name}, every sample needs its first control, so views.{name} cannot be optional; "
            "only the later ones can"
        )


def _sizing(recipe: Recipe, name: str, crop: str) -> list[Change]:
    """Where a control is not cut as its target is, the pipeline's own rule gives its size."""
    view = recipe.views[name]
    has_own_rule = "crop" in view.model_fields_set or view.buckets is not None or view.size
    return [] if view.aligned or has_own_rule else [(f"views.{name}.crop", crop)]


def _defaults(recipe: Recipe, family: Family) -> list[Change]:
    names, editing = control_names(recipe), family.editing
    if not (editing and names):
        return []
    _check_first_control(recipe, family, names[0])
    changes = [change for name in names for change in _sizing(recipe, name, editing.crop)]
    if "resample" not in recipe.image.model_fields_set:  # the target too, or a pair would differ in its sharpness
        changes.append(("image.resample", _RESAMPLE))
    if editing.text_sees_them and recipe.prompt:
        changes.append(("prompt.view", _seen_by_text(recipe, family)))
    return changes


def with_control_defaults(recipe: Recipe, family: Family | None = None) -> Recipe:
    """The controls are then taken as the pipeline takes them. Whatever the user has set stays as it is.

    A caller that knows the pipeline's `family` spares the Hub a request.
    """
    speaks_of_controls = control_names(recipe) or (recipe.prompt and recipe.prompt.empty_instruction)
    if not (speaks_of_controls and (family := family or _family(recipe))):
        return recipe
    _check_prompt(recipe, family)
    return load_recipe(recipe.model_dump(exclude_unset=True), _defaults(recipe, family))


def control_flags(files: Sequence[str]) -> str:
    """The flags that name these files as the controls."""
    return as_flags(as_controls(files))


def with_controls(recipe: Recipe, files: Sequence[str]) -> Recipe:
    """What `control_flags` would have given. With no VAE, the controls are stored as pixels."""
    changes = as_controls(files)
    if not recipe.vae:
        changes += [(path.replace(".file", ".store"), "pixels") for path, _ in changes if path.endswith(".file")]
    return with_control_defaults(load_recipe(recipe.model_dump(exclude_unset=True), changes))
