"""Works out a new dataset's columns."""

import json
from collections.abc import Sequence
from typing import Any

from wdsprep.dataset.columns import (
    CAPTION,
    CUT_FROM,
    CUT_STEP,
    LABEL,
    MEASURES,
    RECORD,
    TIME_STRIDE,
    Column,
    Role,
    main_latent,
)
from wdsprep.dataset.meaning import is_same
from wdsprep.encoders.base import Encoder
from wdsprep.errors import UsageError
from wdsprep.media.images.spec import View
from wdsprep.recipe import Recipe
from wdsprep.records import MAIN

# Readers add these to a sample or a batch, or know them as a kind of file.
_RESERVED = ("key", "flipped", "dropped", "txt", "cls", "json", "png", "jpg")


def _kept_image(view: View) -> Column:
    suffix = "jpg" if view.spec.keep == "jpg" else "png"
    member = suffix if view.name == MAIN else f"{view.name}.{suffix}"
    return Column(member, Role.IMAGE, "image", view=view.name, optional=view.is_optional)


def _weights(view: View, latent: Column | None) -> Column:
    assert latent, "a recipe with weights has a VAE"
    stride, height, width = latent.settings["stride"], None, None
    if any(side % stride for size in view.spec.sizes for side in size):
        raise UsageError(f"the sides of {view.section} must divide by {stride}, as a latent's do")
    if len(view.spec.sizes) == 1:
        width, height = (side // stride for side in view.spec.sizes[0])
    name, settings = f"{view.name}_weights", {"stride": stride}
    shape: tuple[int | None, ...] = 1, height, width
    if view.has_time:  # the first cells of a clip's weights are those of any shorter clip
        time_stride, shape = latent.settings[TIME_STRIDE], (1, None, height, width)
        settings |= {TIME_STRIDE: time_stride, CUT_STEP: time_stride, CUT_FROM: 0}
    return Column.array(name, Role.WEIGHTS, "float16", shape, view=view.name, settings=settings)


def _check_names(columns: Sequence[Column]) -> None:
    owners = dict.fromkeys(_RESERVED, "wdsprep itself")
    for column in columns:
        if column.is_array and column.name in owners:
            raise UsageError(
                f"the column {column.name} of {column.encoder} has a name that {owners[column.name]} uses; "
                f"rename {column.encoder}, or its output"
            )
        owners.setdefault(column.name, column.encoder or "wdsprep itself")


def work_out_columns(
    recipe: Recipe, encoders: Sequence[Encoder], kept: Sequence[Column], captions: bool, labels: bool
) -> list[Column]:
    """Those to compute, in the order of a sample's members. `kept` are those that a prepared dataset already has."""
    columns = [column for encoder in encoders for column in encoder.columns()]
    views, latent = recipe.all_views().values(), main_latent([*kept, *columns])
    plain = [_weights(view, latent) for view in views if view.store == "weights"]
    plain += [_kept_image(view) for view in views if view.spec.keep]
    plain += [MEASURES] if recipe.measure else []
    columns += [column for column in plain if column not in kept]
    if captions:
        columns += map(CAPTION.of_caption, range(recipe.source.caption_count))
    if labels:
        columns.append(LABEL)
    _check_names([*kept, *columns])
    return [*columns, RECORD]


def changed_settings(stored: Sequence[Column], encoders: Sequence[Encoder]) -> list[tuple[str, Any, Any]]:
    """Name, stored value and new value of each setting that the encoders now resolve in another way."""
    now = {column.name: column for encoder in encoders for column in encoder.columns()}
    changes = []
    for column in stored:
        if column.name in now:
            old, new = (json.loads(json.dumps(x.as_json())) for x in (column, now[column.name]))
            changes += [(f"{column.name}.{key}", old.get(key), new.get(key)) for key in old | new]
    return [change for change in changes if not is_same(*change[1:])]
