"""The columns of a pipeline's text conditioning, from what it gives for a few captions."""

from collections.abc import Mapping
from typing import Any

import torch

from wdsprep.dataset.columns import Column, Role
from wdsprep.encoders.prompt import NAME
from wdsprep.encoders.prompt.families import Family, Padding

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
            columns.append(
                Column.array(name, Role.MASK, "uint8", (max_length,), encoder=NAME, caption=0, settings=settings)
            )
        else:
            columns.append(Column.array(name, Role.POOLED, store, tuple(shape), encoder=NAME, caption=0))
    return columns
