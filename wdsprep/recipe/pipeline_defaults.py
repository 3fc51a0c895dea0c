"""Fills in what a recipe with a `model` leaves open: the VAE, the size and the buckets."""

import math
from typing import Any

from wdsprep.encoders.checkpoint import Checkpoint, loading
from wdsprep.encoders.prompt.index import Index, split_revision
from wdsprep.encoders.vae import VaeSpec
from wdsprep.errors import UsageError
from wdsprep.recipe import Recipe
from wdsprep.recipe.loading import load_recipe

_STEPS_IN_A_SIDE = 16  # which makes the usual step of 64 px at a size of 1024


def _stride(index: Index) -> int:
    """Of the pipeline's own VAE, since that is what its denoiser was trained with."""
    from wdsprep.encoders.vae.families import FAMILIES

    folder = index.folder("vae")
    config = folder.json()
    if config.get("_class_name") not in FAMILIES:
        found = config.get("_class_name") or "missing, or not in the cache"
        raise UsageError(f"the VAE of {index.root.model} is {found}; --model needs one of {', '.join(FAMILIES)}")
    with loading(folder.model):
        return FAMILIES[config["_class_name"]](config, folder).stride


def config_changes(index: Index, vae: VaeSpec) -> dict[str, Any]:
    """The entries of this VAE's config that the pipeline would not go by."""
    if not index.family.vae_config:
        return {}
    config = Checkpoint.find(vae.model, vae.subfolder, vae.revision, ("", "vae"), suffixes=()).json()
    return {name: value for name, value in index.family.vae_config.items() if config.get(name) not in (None, 0, value)}


def _vae(index: Index, model: str, given: VaeSpec) -> dict[str, Any]:
    fields = given.model_dump(exclude_unset=True)
    if given.use:
        return fields
    if "model" not in fields:
        name, revision = split_revision(model)
        fields = {"model": name, "revision": revision} | fields
    if "config" not in fields:
        fields["config"] = config_changes(index, VaeSpec.model_validate(fields))
    return {"latent": index.family.latent} | fields


def _image(index: Index, recipe: Recipe, stride: int, multiple: int) -> dict[str, Any]:
    fields = recipe.image.model_dump(exclude_unset=True)
    size = fields.setdefault("size", index.native_size(stride))
    if recipe.image.crop not in ("none", "wide"):
        fields.setdefault("buckets", {})
    if fields.get("buckets") is not None:
        step = math.isqrt(math.prod(size)) // _STEPS_IN_A_SIDE // multiple * multiple
        fields["buckets"].setdefault("step", max(step, multiple))
    return fields


def _check_sizes(index: Index, recipe: Recipe, multiple: int) -> None:
    for width, height in recipe.image.sizes:
        if width % multiple or height % multiple:
            field = "image.buckets" if recipe.image.buckets else "image.size"
            raise UsageError(
                f"{index.family.name} needs sides that divide by {multiple}, and {width}x{height} does not; "
                f"change {field}"
            )


def with_pipeline_defaults(recipe: Recipe) -> Recipe:
    """Whatever the user has set stays as it is."""
    if not recipe.model:
        return recipe
    index = Index.find(recipe.model)
    stride = _stride(index)
    multiple = stride * index.patch()
    fields = recipe.model_dump(exclude_unset=True)
    fields["image"] = _image(index, recipe, stride, multiple)
    if recipe.vae:
        fields["vae"] = _vae(index, recipe.model, recipe.vae)
    filled = load_recipe(fields)
    _check_sizes(index, filled, multiple)
    return filled
