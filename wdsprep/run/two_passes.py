"""What to do when a job's models do not fit the device together: the images first, and then the text."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from wdsprep.recipe import Recipe, differences
from wdsprep.recipe.loading import load_recipe
from wdsprep.recipe.pipeline_defaults import with_pipeline_defaults


def _assignments(base: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """The `--set` flags that turn one recipe into another."""
    changes = differences((), base, wanted)
    return [word for path, _, value in changes for word in ("--set", f"{path}={json.dumps(value, ensure_ascii=False)}")]


def _without_text(recipe: Recipe) -> Recipe:
    fields = recipe.model_dump(mode="json")
    if recipe.model:
        fields["prompt"] = None
    for name, path, spec, _ in recipe.encoder_entries():
        if not spec.reads_pixels and "." in path:
            del fields[path.partition(".")[0]][name]
    return load_recipe(fields)


def _by_default(model: str | None) -> dict[str, Any]:
    return with_pipeline_defaults(load_recipe({"model": model})).model_dump(mode="json")


def flags_for(recipe: Recipe) -> list[str]:
    """Those of `encode` that give this recipe."""
    model = ["--model", recipe.model] if recipe.model else []
    return [*model, *_assignments(_by_default(recipe.model), recipe.model_dump(mode="json"))]


def describe_two_passes(recipe: Recipe, sources: Sequence[str], out: str) -> str:
    """The second command fills `out`, from the dataset that the first one writes beside it."""
    model, images_only = ["--model", recipe.model] if recipe.model else [], f"{out}-images"
    first_recipe, whole = _without_text(recipe), recipe.model_dump(mode="json")
    first = ["wdsprep", "encode", *sources, "--out", images_only, *flags_for(first_recipe)]
    # Naming the model again brings its prompt back.
    inherited = first_recipe.model_dump(mode="json") | {"prompt": _by_default(recipe.model)["prompt"]}
    second = ["wdsprep", "encode", images_only, "--out", out, *model, *_assignments(inherited, whole)]
    return (
        "The models may fit one at a time, in two passes that you start as you started this job. "
        f"First: {shlex.join(first)} ; then: {shlex.join(second)}"
    )
