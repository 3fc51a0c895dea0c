"""In format 1, a sample needed every view's file, and an aligned file needed the main image's very aspect ratio.

A file that was not aligned was cut to one size, and a photo whose alpha was its mask was laid on the background.
A pipeline's controls were cut and scaled like any other view, and a text encoder saw one of them at most.
Every small photo was enlarged.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from wdsprep.media.images import references

Json = Mapping[str, Any]

_STRICT = {"optional": False, "max_stretch": 0.0}


def _earlier_defaults(view: Json) -> dict[str, Any]:
    """The values that an earlier release went by where a view left these fields open."""
    if view.get("file") and view.get("aligned") is False:
        return _STRICT | {"buckets": False}
    return _STRICT | {"aligned": True}


def recipe_as_today(recipe: Json) -> Json:
    views = {
        name: view | {field: value for field, value in _earlier_defaults(view).items() if view.get(field) is None}
        for name, view in recipe.get("views", {}).items()
    }
    if "image" in recipe:
        recipe = {**recipe, "image": {"upscale": True, **recipe["image"]}}
    return {**recipe, "views": views} if views else recipe


def _controls_as_before(stored: Json, given: Json) -> Iterator[tuple[str, Any]]:
    """Takes back what `recipe/controls.py` has filled in."""
    views = given.get("views", {})
    old = {name: view for name, view in stored["views"].items() if view["file"] and _STRICT.items() <= view.items()}
    if not (given.get("model") and old):
        return
    for name in old.keys() & views.keys():
        if views[name].get("crop") in references.RULES:
            yield f"views.{name}.crop", old[name]["crop"]
    if given["image"].get("resample") == "lanczos" and stored["image"]["resample"] == "bicubic":
        yield "image.resample", "bicubic"
    seen = (given.get("prompt") or {}).get("view") or ()
    if stored["prompt"] and seen and views.keys() == stored["views"].keys():
        before = stored["prompt"]["view"]
        if before is None or (not isinstance(seen, str) and before in seen):
            yield "prompt.view", before


def defaults_to_keep(stored: Json, given: Json) -> Iterator[tuple[str, Any]]:
    """Paths and values with which the call that began a dataset under an earlier release means what it meant then.

    `given` has only the fields that the call sets.
    """
    yield from _controls_as_before(stored, given)
    for name, view in given.get("views", {}).items():
        old = stored["views"].get(name, {})
        if not _STRICT.items() <= old.items():
            continue
        for field, value in _earlier_defaults(view).items():
            if view.get(field) is None and old[field] == value:
                yield f"views.{name}.{field}", value
        if old["store"] == "weights" and not old["file"] and "background" not in given.get("image", {}):
            yield "image.background", stored["image"]["background"]
