"""Fills in what a recipe with a `model` leaves open: the VAE, the size and the buckets."""

import math
from typing import TYPE_CHECKING, Any

from wdsprep.encoders.checkpoint import Checkpoint, loading
from wdsprep.encoders.prompt.index import Index, split_revision
from wdsprep.encoders.vae import VaeSpec
from wdsprep.errors import UsageError
from wdsprep.recipe import Recipe
from wdsprep.recipe.loading import load_recipe

if TYPE_CHECKING:
    from wdsprep.encoders.vae.families import Family

_STEPS_IN_A_SIDE = 16  # which makes the usual step of 64 px at a size of 1024


def vae_family(vae: Checkpoint) -> "Family":
    from wdsprep.encoders.vae.families import FAMILIES

    config = vae.json()
    if config.get("_class_name") not in FAMILIES:
        found = config.get("_class_name") or "missing, or not in the cache"
        raise UsageError(f"the VAE of {vae.model} is {found}; --model needs one of {', '.join(FAMILIES)}")
    with loading(vae.model):
        return FAMILIES[config["_class_name"]](config, vae)


def find_vae(vae: VaeSpec) -> Checkpoint:
    """For its config alone: no weights are hashed."""
    return Checkpoint.find(vae.model, vae.subfolder, vae.revision, ("", "vae"), suffixes=())


def config_changes(index: Index, vae: VaeSpec) -> dict[str, Any]:
    """The entries of this VAE's config that the pipeline would not go by."""
    if not index.family.vae_config:
        return {}
    config = find_vae(vae).json()
    return {name: value for name, value in index.family.vae_config.items() if config.get(name) not in (None, 0, value)}


def _vae(index: Index, model: str, given: VaeSpec) -> dict[str, Any]:
    fields = given.model_dump(exclude_unset=True)
    if given.use:
        return fields
    if "model" not in fields:
        name, revision = split_revision(model)
        fields = {"model": name, "revision": revision} | fields
    fields["config"] = config_changes(index, VaeSpec.model_validate(fields)) | given.config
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


def _widest_aspect(index: Index, recipe: Recipe, multiple: int) -> float | None:
    """Of the buckets that the denoiser has positions for. None if that holds for all, or for none."""
    patches, sizes = index.most_patches(), recipe.image.sizes
    fitting = [size for size in sizes if patches and max(size) <= patches * multiple]
    if not recipe.image.buckets or len(fitting) in (0, len(sizes)):
        return None
    return max(max(size) / min(size) for size in fitting)


def _check_sizes(index: Index, recipe: Recipe, multiple: int) -> None:
    field, patches = "image.buckets" if recipe.image.buckets else "image.size", index.most_patches()
    for width, height in recipe.image.sizes:
        if patches and max(width, height) > patches * multiple:
            raise UsageError(
                f"the denoiser of {index.root.model} has positions for sides of up to {patches * multiple}, and "
                f"{width}x{height} is larger; change image.size or image.buckets"
            )
        if width % multiple or height % multiple:
            raise UsageError(
                f"{index.family.name} needs sides that divide by {multiple}, and {width}x{height} does not; "
                f"change {field}"
            )


def with_pipeline_defaults(recipe: Recipe) -> Recipe:
    """Whatever the user has set stays as it is."""
    if not recipe.model:
        return recipe
    index = Index.find(recipe.model)
    stride = vae_family(index.folder("vae")).stride  # of its own VAE, which its denoiser was trained with
    multiple = stride * index.patch()
    fields = recipe.model_dump(exclude_unset=True)
    fields["image"] = _image(index, recipe, stride, multiple)
    if recipe.vae:
        fields["vae"] = _vae(index, recipe.model, recipe.vae)
    filled = load_recipe(fields)
    if aspect := _widest_aspect(index, filled, multiple):
        fields["image"]["buckets"].setdefault("max_aspect", aspect)
        filled = load_recipe(fields)
    _check_sizes(index, filled, multiple)
    return filled
