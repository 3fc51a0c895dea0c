"""The recipe of a call. With prepared datasets as the sources, the call's changes apply to their recipe."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from wdsprep.dataset.columns import FIRST_HIDDEN, FIRST_LATENT
from wdsprep.dataset.manifest import Manifest
from wdsprep.deriving.kept import NOT_INHERITED, has_a_fixed_crop, kept_encoders
from wdsprep.errors import UsageError
from wdsprep.media.images.spec import WHITE
from wdsprep.recipe import Recipe, controls
from wdsprep.recipe.loading import going_on_from, load_recipe
from wdsprep.recipe.pipeline_defaults import with_pipeline_defaults
from wdsprep.recipe.video_defaults import check_rate

RecipeName = str | os.PathLike[str] | Mapping[str, Any] | None


def is_named(path: str, changed_paths: Collection[str]) -> bool:
    """Whether the call sets that field, or a whole section that holds it."""
    return any(f"{path}.".startswith(f"{changed}.") for changed in changed_paths)


def check_consent(recipe: Recipe, kept: Collection[str], changed_paths: Collection[str]) -> None:
    """A manifest or a plan is no consent to run code. Whatever would run must be named or trusted in this very call."""
    for name, path, spec, _ in recipe.encoder_entries():
        if spec.reads_pixels and name in kept:
            continue
        if spec.trusts_remote_code and not is_named(f"{path}.trust_remote_code", changed_paths):
            raise UsageError(f"{path} brings its own code; if you trust it, add --set {path}.trust_remote_code=true")
        if spec.plugin and name not in kept and not is_named(f"{path}.use", changed_paths):
            raise UsageError(f"{path} would run a plug-in; if you trust it, add --set {path}.use={spec.plugin}")


def inherited_fields(manifest: Manifest) -> dict[str, Any]:
    stored = load_recipe(manifest.recipe)
    fields = {name: value for name, value in manifest.recipe.items() if name not in NOT_INHERITED}
    fields["measure"] = bool(stored.measure)
    fields["source"] = {"strip": stored.source.strip} | stored.source.stored_captions  # they are not looked for again
    if stored.image.background == WHITE and not has_a_fixed_crop(manifest):  # a new mask may yet change this default
        fields["image"] = {name: value for name, value in fields["image"].items() if name != "background"}
    return fields


def _for_a_pipeline(fields: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
    """`--model` asks for its prompt and its latents, also if the parent has none, and at its own size if it can."""
    fields = fields | {"prompt": fields.get("prompt") or {}, "vae": fields.get("vae") or {}}
    fields = {name: value for name, value in fields.items() if value or name not in (FIRST_LATENT, FIRST_HIDDEN)}
    if has_a_fixed_crop(manifest):
        return fields
    return fields | {"image": load_recipe(manifest.recipe).image.model_dump(exclude_defaults=True)}


def _with_controls_left_open(fields: dict[str, Any], stored: Recipe) -> dict[str, Any]:
    """A text encoder that saw all the controls is to see a new one too. A choice among them stays."""
    if stored.prompt and list(stored.prompt.views) == controls.usual_controls(stored):
        return fields | {"prompt": fields["prompt"] | {"view": None}}
    return fields


def _inherited_recipe(manifest: Manifest, stored: Recipe, changes: Sequence[tuple[str, Any]]) -> Recipe:
    fields, sections = inherited_fields(manifest), {path.partition(".")[0] for path, _ in changes}
    if sections.isdisjoint(("model", "views", "prompt")):  # the stored recipe is whole, and needs no pipeline at hand
        return load_recipe(fields, changes)
    fields = _with_controls_left_open(fields, stored)
    if "model" in sections:
        recipe = with_pipeline_defaults(load_recipe(_for_a_pipeline(fields, manifest), changes))
        if recipe.model != stored.model and not is_named("video.fps", dict(changes)):
            check_rate(recipe)
        return recipe
    return controls.with_control_defaults(load_recipe(fields, changes))


def resolve_recipe(name: RecipeName, changes: Iterable[tuple[str, Any]]) -> Recipe:
    return with_pipeline_defaults(load_recipe(name, changes))


def derived_recipe(manifest: Manifest, named: Recipe | None, changes: Sequence[tuple[str, Any]]) -> Recipe:
    """For new columns of that dataset. `named` is the call's own recipe, with its changes, if it names one."""
    stored = load_recipe(manifest.recipe)
    if named is None:
        resolved = _inherited_recipe(manifest, stored, changes)
        check_consent(resolved, kept_encoders(resolved, manifest), dict(changes))
    else:
        resolved = going_on_from(stored, named)
    asks_more_of_the_pipeline = resolved.model != stored.model or (resolved.prompt and not stored.prompt)
    if asks_more_of_the_pipeline or controls.control_names(stored):  # else it never had a control, and may be copied
        controls.check_has_control(resolved)
    return resolved
