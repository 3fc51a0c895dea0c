"""The buckets' step for a small size, at which the usual one would cut most photos to a square."""

from wdsprep.media.images.spec import BucketSpec, ImageSpec
from wdsprep.recipe import Recipe
from wdsprep.recipe.loading import load_recipe

_STEPS = 64, 32, 16, 8  # the larger, the more VAEs' strides divide it
_USUAL_ASPECT = 2  # few photos are longer than this


def _suits_photos(image: ImageSpec, buckets: BucketSpec, step: int) -> bool:
    changes = {"buckets": buckets.model_copy(update={"step": step}), "as_is": (), "upscale": True}
    sizes = image.model_copy(update=changes).sizes
    return any(1 < max(size) / min(size) < _USUAL_ASPECT for size in sizes)


def with_fitting_step(recipe: Recipe) -> Recipe:
    """For a recipe with no pipeline, which would choose its own."""
    image, buckets = recipe.image, recipe.image.buckets
    if not buckets or buckets.sizes or "step" in buckets.model_fields_set or buckets.max_aspect < _USUAL_ASPECT:
        return recipe
    step = next((step for step in _STEPS if _suits_photos(image, buckets, step)), buckets.step)
    if step == buckets.step:
        return recipe
    return load_recipe(recipe.model_dump(exclude_unset=True), [("image.buckets.step", step)])
