"""Gives text that was stored without its padding back in the form that a model takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wdsprep.dataset.columns import Column, Role, numbered


def _padded_rows(rows: Sequence[np.ndarray], length: int = 0) -> np.ndarray:
    """Masks, with zeros after each one's end."""
    mask = np.zeros((len(rows), max(length, *map(len, rows))), np.uint8)
    for padded, row in zip(mask, rows, strict=True):
        padded[: len(row)] = row
    return mask


def _spread(rows: Sequence[np.ndarray], mask: np.ndarray, filler: int = 0) -> np.ndarray:
    """Puts each sample's tokens at the places that its mask marks."""
    padded = np.zeros((*mask.shape, *rows[0].shape[1:]), rows[0].dtype)
    if filler:
        padded.fill(filler)
    for sample, places, row in zip(padded, mask, rows, strict=True):
        sample[places != 0] = row
    return padded


def _pad_text(batch: dict[str, Any], column: Column, pad: str) -> None:
    """A column of the recipe's `text` section. Its tokens come first, so their number gives the mask."""
    rows = batch[column.name]
    length = column.settings["max_length"] if pad == "max_length" else 0
    mask = _padded_rows([np.ones(len(row)) for row in rows], length)
    batch[column.name] = _spread(rows, mask, column.settings["pad_id"] if column.role is Role.TOKENS else 0)
    batch.setdefault(numbered(f"{column.encoder}_mask", column.caption or 0), mask)


def _pad_prompt(batch: dict[str, Any], column: Column, pad: str) -> None:
    """A pipeline's states. Their stored mask says where each token goes."""
    rows, mask_name, batched_as = batch[column.name], column.settings["mask"], column.settings["batched_as"]
    mask = _padded_rows(batch[mask_name])
    if pad == "longest" and batched_as != "zeros":  # a model that takes no mask was trained with all the zeros
        needed = np.flatnonzero(mask.any(0))
        mask = mask[:, needed] if len(needed) else mask[:, :1]
    batch[mask_name] = mask
    if batched_as == "list":
        batch[column.name] = list(rows)
    else:
        batch[column.name] = _spread(rows, mask)


def with_masks(names: Sequence[str], columns: Mapping[str, Column]) -> list[str]:
    """The columns to read so that `names` can be padded."""
    masks = [columns[name].settings.get("mask") for name in names]
    return list(dict.fromkeys([*names, *filter(None, masks)]))


def restore_padding(batch: dict[str, Any], columns: Sequence[Column], pad: str) -> None:
    for column in columns:
        if "mask" in column.settings:
            _pad_prompt(batch, column, pad)
        elif column.settings.get("padding") == "trim" and "token" in column.axes:
            _pad_text(batch, column, pad)
    for column in columns:
        if "batch_dtype" in column.settings:
            rows = batch[column.name]
            batch[column.name] = _padded_rows(rows).astype(column.settings["batch_dtype"])
        if "batch_axis" in column.settings:
            batch[column.name] = np.moveaxis(batch[column.name], 0, column.settings["batch_axis"])
