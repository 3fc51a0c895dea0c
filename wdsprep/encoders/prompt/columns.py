"""The columns of a pipeline's text conditioning, from what it gives for a few captions."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from wdsprep.dataset.columns import Column, Role
from wdsprep.encoders.prompt import NAME
from wdsprep.encoders.prompt.families import Family, Padding

IMAGE_MASK = f"{NAME}_image_mask"  # which of the states are a control's, where the denoiser asks for that
_LAYERED_AXES = {"before the batch": ("layer", "token", "feature"), "after the tokens": ("token", "layer", "feature")}
_BATCHED_AS = {Padding.MASKED: "masked", Padding.ZEROS: "zeros", Padding.NONE: "list"}


def _hidden(name: str, shape: list[int | None], family: Family, store: str, max_length: int | None) -> Column:
    axes: tuple[str, ...] = ("token", "feature")
    if len(shape) == 3:
        axes = _LAYERED_AXES[family.layers]
    settings: dict[str, Any] = {"padding": "computed", "max_length": shape[axes.index("token")]}
    if family.padding is not Padding.SEEN:
        shape[0], mask = None, name.replace("_hidden", "_mask")
        settings = {
            "padding": "trim",
            "max_length": max_length,
            "mask": mask,
            "batched_as": _BATCHED_AS[family.padding],
        }
    if axes[0] == "layer":
        settings["batch_axis"] = 1
    return Column(f"{name}.npy", Role.HIDDEN, store, tuple(shape), axes, NAME, caption=0, settings=settings)


def prompt_columns(
    short: Mapping[str, torch.Tensor],
    longer: Mapping[str, torch.Tensor],
    family: Family,
    store: str,
    limit: int | None,
) -> list[Column]:
    """`short` and `longer` are the results for two batches. `limit` bounds a length in which they differ."""
    columns = []
    for name, value in longer.items():
        shape: list[int | None] = list(value.shape[1:])
        has_one_length = value.shape[1:] == short[name].shape[1:]
        max_length = shape[0] if has_one_length else limit
        if name.endswith("_hidden"):
            columns.append(_hidden(name, shape, family, store, max_length))
        elif name.endswith("_mask"):
            settings = {"batch_dtype": str(value.dtype).removeprefix("torch.")}
            if name == IMAGE_MASK:
                settings |= {"mask": f"{NAME}_mask", "batched_as": _BATCHED_AS[family.padding]}
            columns.append(
                Column.array(name, Role.MASK, "uint8", (max_length,), encoder=NAME, caption=0, settings=settings)
            )
        else:
            columns.append(Column.array(name, Role.POOLED, store, tuple(shape), encoder=NAME, caption=0))
    return columns


def with_controls_seen(column: Column, views: Sequence[str]) -> Column:
    """The states depend on the controls' pixels, and the masks only on their sizes."""
    if column.role is not Role.HIDDEN:
        return column
    several = {"views": list(views)} if len(views) > 1 else {}
    return dataclasses.replace(column, view=views[0], settings={**column.settings, **several})


def name_when_empty(name: str) -> str:
    return name.replace(NAME, f"{NAME}_empty", 1)


def for_empty_instruction(column: Column) -> Column:
    """The column that the Loader reads in this one's place when it drops a sample's caption."""
    settings = {**column.settings, "empty_of": column.name}
    if "mask" in settings:
        settings["mask"] = name_when_empty(settings["mask"])
    member, mirrors = name_when_empty(column.member), column.mirrors and name_when_empty(column.mirrors)
    return dataclasses.replace(column, member=member, caption=None, mirrors=mirrors, settings=settings)
