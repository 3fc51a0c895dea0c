"""Fills in what a recipe with a `model` leaves open: the VAE, the size, the buckets and how controls are taken."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from wdsprep.encoders import weights_file
from wdsprep.encoders.checkpoint import Checkpoint, loading
from wdsprep.encoders.model_names import split_file, split_revision
from wdsprep.encoders.prompt.index import PipelineIndex
from wdsprep.encoders.vae import VaeSpec, find_vae
from wdsprep.errors import UsageError
from wdsprep.media.images import references
from wdsprep.media.images.spec import WITHOUT_BUCKETS, View
from wdsprep.media.video.spec import VideoSpec
from wdsprep.recipe import Recipe
from wdsprep.recipe.bucket_step import with_fitting_step
from wdsprep.recipe.controls import with_control_defaults
from wdsprep.recipe.loading import load_recipe
from wdsprep.recipe.video_defaults import needs_video, with_video
from wdsprep.records import Size

if TYPE_CHECKING:
    from wdsprep.encoders.vae.families import VaeFamily

StepFor = Callable[[Size], int]  # gives the step of the buckets around a size

_STEPS_IN_A_SIDE = 16  # which makes the usual step of 64 px at a size of 1024


def vae_family(vae: Checkpoint) -> "VaeFamily":
    from wdsprep.encoders.vae.families import FAMILIES, with_defaults

    config = vae.json()
    if config.get("_class_name") not in FAMILIES:
        found = config.get("_class_name") or "missing, or not in the cache"
        raise UsageError(f"the VAE of {vae.model} is {found}; --model needs one of {', '.join(FAMILIES)}")
    with loading(vae.model):
        family_of = FAMILIES[config["_class_name"]]
        try:
            return family_of(config, vae)
        except KeyError:  # only then is it worth the seconds that diffusers takes to import
            return family_of(with_defaults(config), vae)


def vae_configs(vae: VaeSpec) -> Checkpoint:
    """For its config alone: no weights are hashed."""
    return find_vae(vae.model, vae.subfolder, vae.revision, suffixes=())


def config_changes(index: PipelineIndex, vae: VaeSpec) -> dict[str, Any]:
    """The entries of this VAE's config that the pipeline would not go by."""
    if not index.family.vae_config:
        return {}
    config = vae_configs(vae).json()
    return {name: value for name, value in index.family.vae_config.items() if config.get(name) not in (None, 0, value)}


def _with_base(vae: str, model: str, index: PipelineIndex) -> str:
    """A VAE that is alone in its file is scaled as the pipeline's own."""
    path, base = split_file(vae)
    if not path or base or weights_file.kind_of(path):
        return vae
    pipeline = model
    if index.root.weights:
        pipeline = split_file(model)[1] or index.root.model
    return f"{path}@{pipeline}"


def _vae(index: PipelineIndex, model: str, given: VaeSpec) -> dict[str, Any]:
    fields = given.model_dump(exclude_unset=True)
    if given.use:
        return fields
    if "model" in fields:
        fields["model"] = _with_base(fields["model"], model, index)
        located = fields
    else:
        name, revision = split_revision(model)
        located = {"model": name, "revision": index.root.revision} | fields  # a commit spares the Hub some requests
        fields = {"model": name, "revision": revision} | fields
    fields["config"] = config_changes(index, VaeSpec.model_validate(located)) | given.config
    if index.family.latent != VaeSpec().latent:  # the usual one stays open, since clips may need another
        fields.setdefault("latent", index.family.latent)
    return fields


def _step(size: Size, multiple: int) -> int:
    return max(multiple, math.isqrt(math.prod(size)) // _STEPS_IN_A_SIDE // multiple * multiple)


def _step_for_clips(size: Size, multiple: int) -> int:
    """The nearest to the usual one that divides both sides. Most videos are 16:9, and must get 1280x720 itself."""
    usual, common = _step(size, multiple), math.gcd(*size)
    steps = [step for step in range(multiple, 2 * usual + 1, multiple) if common % step == 0]
    return min(steps, key=lambda step: max(step / usual, usual / step), default=usual)


def _image(index: PipelineIndex, recipe: Recipe, stride: int, step_for: StepFor) -> dict[str, Any]:
    fields = recipe.image.model_dump(exclude_unset=True)
    size = fields.setdefault("size", index.native_size(stride))
    if recipe.image.crop not in WITHOUT_BUCKETS and index.has_buckets:
        fields.setdefault("buckets", {})
    if fields.get("buckets") is not None:
        fields["buckets"].setdefault("step", step_for(size))
    return fields


def _check_size_is_known(recipe: Recipe, model: str) -> None:
    path, base = split_file(model)
    kind = path and not base and weights_file.kind_of(path)
    if kind and kind.name == "v2" and "size" not in recipe.image.model_fields_set:
        raise UsageError(
            f"{path} is a checkpoint of SD 2, and does not say for which size it was trained; "
            "add --size 512 or --size 768"
        )


def _set_steps_of_views(fields: dict[str, Any], recipe: Recipe, step_for: StepFor) -> None:
    """A view of another size gets the buckets that a job of that size would."""
    has_own_step = recipe.image.buckets and "step" in recipe.image.buckets.model_fields_set
    for name, view in recipe.views.items():
        if view.crop in references.RULES:
            continue
        buckets = fields["views"][name].get("buckets")
        if buckets is None and (view.aligned is not False or not view.file) and not has_own_step:
            buckets = recipe.image.buckets.model_dump(exclude_unset=True) if recipe.image.buckets else {}
            if not (view.size and fields["image"].get("buckets")) or "sizes" in buckets:
                continue
        if isinstance(buckets, dict):
            fields["views"][name]["buckets"] = {"step": step_for(view.size or fields["image"]["size"])} | buckets


def _has_positions(size: Size, patches: Size, multiple: int) -> bool:
    return all(side <= most * multiple for side, most in zip(size, patches, strict=True))


def _widest_aspect(index: PipelineIndex, recipe: Recipe, multiple: int) -> float | None:
    """Of the buckets that the denoiser has positions for. None if that holds for all, or for none."""
    patches, sizes = index.most_patches(), recipe.image.model_copy(update={"upscale": True}).sizes
    fitting = [size for size in sizes if patches and _has_positions(size, patches, multiple)]
    if not recipe.image.buckets or len(fitting) in (0, len(sizes)):
        return None
    return max(max(size) / min(size) for size in fitting)


def _check_sizes(index: PipelineIndex, view: View, multiple: int) -> None:
    field, patches = view.section + (".buckets" if view.spec.buckets else ".size"), index.most_patches()
    for width, height in view.spec.sizes:
        if patches and not _has_positions((width, height), patches, multiple):
            sides = " by ".join(str(most * multiple) for most in dict.fromkeys(patches))
            raise UsageError(
                f"the denoiser of {index.root.model} has positions for sides of up to {sides}, and "
                f"{width}x{height} is larger; change {view.section}.size or its buckets"
            )
        if width % multiple or height % multiple:
            raise UsageError(
                f"{index.family.name} needs sides that divide by {multiple}, and {width}x{height} does not; "
                f"change {field}"
            )


def _check_only_size(index: PipelineIndex, recipe: Recipe, stride: int) -> None:
    if (only := index.only_size(stride)) and recipe.image.sizes != (only,):
        raise UsageError(
            f"the denoiser of {index.root.model} takes only {only[0]}x{only[1]}; leave image.size, image.buckets and "
            "image.crop out"
        )


def _with_sizes_and_vae(recipe: Recipe, model: str, index: PipelineIndex) -> Recipe:
    stride = vae_family(index.folder("vae")).stride  # of its own VAE, which its denoiser was trained with
    multiple = stride * index.patch()
    fields = recipe.model_dump(exclude_unset=True)
    step_for = functools.partial(_step_for_clips if needs_video(recipe, index) else _step, multiple=multiple)
    fields["image"] = _image(index, recipe, stride, step_for)
    _set_steps_of_views(fields, recipe, step_for)
    if recipe.vae:
        fields["vae"] = _vae(index, model, recipe.vae)
    filled = load_recipe(fields)
    if aspect := _widest_aspect(index, filled, multiple):
        fields["image"]["buckets"].setdefault("max_aspect", aspect)
        filled = load_recipe(fields)
    _check_only_size(index, filled, stride)
    for view in filled.all_views().values():
        if view.store == "latent":
            _check_sizes(index, view, multiple)
    return with_control_defaults(filled, index.family)


def with_pipeline_defaults(recipe: Recipe) -> Recipe:
    """Whatever the user has set stays as it is."""
    if not recipe.model:
        return with_fitting_step(with_video(recipe, None) if recipe.video else recipe)
    index = PipelineIndex.find(recipe.model)
    _check_size_is_known(recipe, recipe.model)
    filled = _with_sizes_and_vae(recipe, recipe.model, index)
    return with_video(filled, index) if needs_video(filled, index) else filled.filled_in_from(recipe)


def as_video_dataset(recipe: Recipe, video: VideoSpec) -> Recipe:
    """From a recipe that was filled in for stills, before it was known that the sources hold videos."""
    return with_pipeline_defaults(load_recipe(recipe.as_given(), [("video", video.model_dump(exclude_unset=True))]))
