"""A recipe may take one part of a pipeline, and so store something that the pipeline's model never sees.

That is refused if it follows from a default, and gets a warning if the user has chosen it.
"""

import contextlib
from collections.abc import Collection, Iterator

from wdsprep.encoders.checkpoint import INDEX, Checkpoint
from wdsprep.encoders.model_names import split_file
from wdsprep.encoders.prompt.index import PipelineIndex
from wdsprep.encoders.text import TextSpec
from wdsprep.encoders.vae import VaeSpec
from wdsprep.errors import UsageError
from wdsprep.recipe import Recipe
from wdsprep.recipe.loading import load_recipe
from wdsprep.recipe.pipeline_defaults import config_changes, vae_configs, vae_family

_PLAIN_PIPELINE = "StableDiffusionPipeline"  # it takes CLIP's last states, which is what `text` stores by default
_TEXT_SETTINGS = {"max_length", "attention_mask", "layer", "final_norm", "projected", "padding", "pad_id", "tokenizer"}


def _pipeline_of(spec: TextSpec | VaeSpec, usual_part: str) -> tuple[PipelineIndex, str] | None:
    """The pipeline that a model belongs to, and the name of that part."""
    if spec.model.startswith(("open_clip:", "timm:")) or split_file(spec.model)[0]:
        return None
    with contextlib.suppress(UsageError):  # loading the model itself will say what is wrong
        own = Checkpoint.find(spec.model, spec.subfolder, spec.revision, ("", usual_part), suffixes=())
        if found := own.pipeline():
            root, part = found
            if (index := PipelineIndex(root, root.json(INDEX))).class_of(part):
                return index, part
    return None


def _is_as_built_in(index: PipelineIndex, part: str, spec: TextSpec) -> bool:
    """Whether the entry has the settings of the built-in recipe for this pipeline."""
    if not (index.is_known and index.family.recipe):
        return False
    settings = spec.model_dump(include=_TEXT_SETTINGS, exclude_defaults=True)
    if index.kind == _PLAIN_PIPELINE and not settings:
        return True
    built_in = getattr(load_recipe(index.family.recipe), "text").values()  # noqa: B009
    return any(
        x.subfolder == part and x.model_dump(include=_TEXT_SETTINGS, exclude_defaults=True) == settings
        for x in built_in
    )


def _about(index: PipelineIndex, path: str, fault: str) -> str:
    if not index.is_known:
        return (
            f"{path} is a part of a {index.kind}, which --model does not know. The part's plain output is stored, and "
            "that may not be what the pipeline trains on"
        )
    return (
        f"{path} is a part of a {index.family.name} pipeline, {fault}. "
        f"To store what it trains on, use --model {index.root.model}"
    )


def _width(part: Checkpoint) -> int | None:
    config = part.json()
    config = config.get("text_config") or config
    return config.get("hidden_size") or config.get("d_model")


def _misfits(recipe: Recipe, model: str, without: Collection[str]) -> Iterator[str]:
    """Parts that were put in place of the pipeline's own, and whose output has another shape."""
    names = {entry.name for entry in recipe.encoder_entries()} - set(without)
    unusable = "so the pipeline's denoiser cannot take what is stored"
    with contextlib.suppress(UsageError):  # loading the model itself will say what is wrong
        if recipe.vae and not recipe.vae.use and "latent" in names:
            families = vae_family(vae_configs(recipe.vae)), vae_family(PipelineIndex.find(model).folder("vae"))
            given, own = (f"{x.channels} channels for {x.stride} px" for x in families)
            if given != own:
                yield f"{recipe.vae.model} gives {given} and the VAE of {model} gives {own}, {unusable}"
    with contextlib.suppress(UsageError):
        for name, other in recipe.prompt.parts.items() if recipe.prompt and "prompt" in names else ():
            own_width = _width(PipelineIndex.find(model).folder(name))
            width = own_width and _width(Checkpoint.find(other, None, None, ("", name), suffixes=()))
            if width and width != own_width:
                yield f"{other} is {width} wide and the {name} of {model} is {own_width} wide, {unusable}"


def near_misses(recipe: Recipe, without: Collection[str]) -> Iterator[str]:
    """A warning for each. A user who names the pipeline gets its own tensors, and any other entry is an extra."""
    if recipe.model:
        yield from _misfits(recipe, recipe.model, without)
        return
    for name, path, spec, _ in recipe.encoder_entries():
        if name in without:
            continue
        if isinstance(spec, TextSpec) and (found := _pipeline_of(spec, "text_encoder")):
            if _is_as_built_in(*found, spec):
                continue
            miss = _about(found[0], path, "which does not feed its model this encoder's plain output")
            if found[0].is_known and spec.model_fields_set.isdisjoint({*_TEXT_SETTINGS, "outputs"}):
                raise UsageError(f"{miss}. If you do mean the plain output, add --set {path}.layer=-1")
            yield miss
        elif isinstance(spec, VaeSpec) and not spec.use and (found := _pipeline_of(spec, "vae")):
            index = found[0]
            if index.is_known and spec.normalize and not spec.config and config_changes(index, spec):
                miss = _about(index, path, "which normalises latents in another way than this VAE's config says")
                if "normalize" not in spec.model_fields_set:
                    raise UsageError(f"{miss}. If you do mean the config's way, add --set {path}.normalize=true")
                yield miss
            elif not (index.is_known and index.family.recipe):
                yield _about(index, path, "whose text conditioning --text cannot give")
