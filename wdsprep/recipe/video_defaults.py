"""Fills in what a video dataset's recipe leaves open: the rate, the lengths, and what is stored of the first frame."""

from wdsprep.encoders.prompt.families import FAMILIES, USUAL_LENGTHS, Clips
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


def _clips_of(index: PipelineIndex) -> Clips:
    if not index.family.clips:
        known = ", ".join(dict.fromkeys(family.name for family in FAMILIES.values() if family.clips))
        raise UsageError(
            f"{index.root.model} is a {index.family.name} pipeline, which makes pictures; leave --frames and the "
            f"recipe's `video` out, or name a pipeline of {known}"
        )
    return index.clips()


def with_video(recipe: Recipe, index: PipelineIndex | None = None) -> Recipe:
    """The recipe of a video dataset. Whatever the user has set stays as it is.

    A caller that has the pipeline's `index` spares the Hub a request.
    """
    index = index or (PipelineIndex.find(recipe.model) if recipe.model else None)
    clips, given = _clips_of(index) if index else _WITHOUT_A_PIPELINE, recipe.video or VideoSpec()
    changes: list[Change] = [("video.frames", given.frames or clips.frames), ("video.fps", given.fps or clips.fps)]
    return load_recipe(recipe.model_dump(exclude_unset=True), changes)
