"""Fills in what a video dataset's recipe leaves open: the rate, the lengths, and what is stored of the first frame."""

from wdsprep.dataset.columns import FIRST_HIDDEN, FIRST_LATENT
from wdsprep.encoders.prompt.clips import USUAL_LENGTHS, Clips
from wdsprep.encoders.prompt.families import FAMILIES
from wdsprep.encoders.prompt.index import PipelineIndex
from wdsprep.errors import UsageError
from wdsprep.media.video.spec import VideoSpec
from wdsprep.recipe import Recipe
from wdsprep.recipe.controls import Change
from wdsprep.recipe.loading import load_recipe

_WITHOUT_A_PIPELINE = Clips("native", USUAL_LENGTHS)


def takes_clips(recipe: Recipe) -> bool:
    """Whether its `model` is a video pipeline."""
    return bool(recipe.model and PipelineIndex.find(recipe.model).family.clips)


def needs_video(recipe: Recipe, index: PipelineIndex) -> bool:
    """Only a video dataset has what an image-to-video pipeline makes of the first frame."""
    if recipe.video or not (index.family.clips and index.clips().needs_first_frame):
        return bool(recipe.video)
    if "video" in recipe.model_fields_set:
        raise UsageError(
            f"{index.root.model} makes a video from its first frame, which a dataset of stills does not store; encode "
            "from the original sources with no `video: none`, or name a text-to-video pipeline"
        )
    return True


def check_rate(recipe: Recipe) -> None:
    """For a pipeline that is named after the clips were cut."""
    if not (recipe.model and recipe.video):
        return
    fps = _clips_of(PipelineIndex.find(recipe.model)).fps
    if fps not in ("native", recipe.video.fps):
        own = f"{recipe.video.rate:g} frames a second" if recipe.video.rate else "their files' own rates"
        raise UsageError(
            f"the dataset's clips have {own}, and {recipe.model} plays {fps}, so their motion would have another "
            f"speed. Encode from the original sources or, if you mean that, add --set video.fps={recipe.video.fps}"
        )


def _clips_of(index: PipelineIndex) -> Clips:
    if not index.family.clips:
        known = ", ".join(dict.fromkeys(family.name for family in FAMILIES.values() if family.clips))
        raise UsageError(
            f"{index.root.model} is a {index.family.name} pipeline, which makes pictures; leave --frames and the "
            f"recipe's `video` out, or name a pipeline of {known}"
        )
    return index.clips()


def _first_latent(recipe: Recipe, clips: Clips) -> list[Change]:
    """Where the start of the clip's own latent is what the pipeline takes, no column is needed."""
    if not (recipe.vae and clips.first_latent):
        return []
    if clips.first_latent == "mean" and (recipe.vae.latent == "mean" or "latent" not in recipe.vae.model_fields_set):
        return [("vae.latent", "mean")]
    return [(FIRST_LATENT, clips.first_latent)]


def with_video(recipe: Recipe, index: PipelineIndex | None) -> Recipe:
    """`index` is that of the recipe's `model`. Whatever the user has set stays as it is."""
    clips, given = _clips_of(index) if index else _WITHOUT_A_PIPELINE, recipe.video or VideoSpec()
    changes: list[Change] = [("video.frames", given.frames or clips.frames), ("video.fps", given.fps or clips.fps)]
    if FIRST_LATENT not in recipe.model_fields_set:
        changes += _first_latent(recipe, clips)
    if FIRST_HIDDEN not in recipe.model_fields_set and clips.image_states:
        changes.append((FIRST_HIDDEN, {}))
    return load_recipe(recipe.model_dump(exclude_unset=True), changes)
