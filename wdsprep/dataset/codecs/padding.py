"""Gives text that was stored without its padding back in the form that a model takes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wdsprep.dataset.codecs.members import Members, UnreadArray, decode_columns
from wdsprep.dataset.columns import Column, Role, numbered

_FRESH_PAGES_FROM_BYTES = 2**25  # glibc takes so large a block from the kernel, whose zeros cost nothing until used


def is_trimmed(column: Column) -> bool:
    return column.settings.get("padding") == "trim" and "token" in column.axes


def _padded_rows(rows: Sequence[np.ndarray], length: int = 0) -> np.ndarray:
    """Masks, with zeros after each one's end."""
    mask = np.zeros((len(rows), max(length, *map(len, rows))), np.uint8)
    for padded, row in zip(mask, rows, strict=True):
        padded[: len(row)] = row
    return mask


def _spread_states(rows: Sequence[UnreadArray], mask: np.ndarray) -> np.ndarray:
    """They are most of a batch's bytes, so they go straight from their members to their places."""
    shape, dtype, is_real = (*mask.shape, *rows[0].shape[1:]), rows[0].dtype, mask != 0
    is_zeroed = math.prod(shape) * dtype.itemsize >= _FRESH_PAGES_FROM_BYTES
    padded = np.zeros(shape, dtype) if is_zeroed else np.empty(shape, dtype)
    firsts, ends = is_real.argmax(1).tolist(), (mask.shape[1] - is_real[:, ::-1].argmax(1)).tolist()
    for sample, places, row, first, end in zip(padded, is_real, rows, firsts, ends, strict=True):
        if end - first != row.shape[0]:  # it has no tokens, or padding between them
            sample[~places], sample[places] = 0, row.read()
            continue
        row.read_into(sample[first:end])
        if not is_zeroed:
            as_bytes = sample.view(np.uint8)  # which are filled faster
            as_bytes[:first] = as_bytes[end:] = 0
    return padded


def _spread(rows: Sequence[Any], mask: np.ndarray, filler: int = 0) -> np.ndarray:
    """Puts each sample's tokens at the places that its mask marks."""
    if isinstance(rows[0], UnreadArray):
        return _spread_states(rows, mask)
    padded = np.full((*mask.shape, *rows[0].shape[1:]), filler, rows[0].dtype)
    padded[mask != 0] = np.concatenate(rows)
    return padded


def _pad_text(batch: dict[str, Any], column: Column, pad: str) -> None:
    """A column of the recipe's `text` section. Its tokens come first, so their number gives the mask."""
    rows = batch[column.name]
    lengths = [row.shape[0] for row in rows]
    length = max(column.settings["max_length"] if pad == "max_length" else 0, *lengths)
    mask = (np.arange(length) < np.array(lengths)[:, None]).view(np.uint8)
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
        batch[column.name] = [row.read() if isinstance(row, UnreadArray) else row for row in rows]
    else:
        batch[column.name] = _spread(rows, mask)


def pad_text_columns(batch: dict[str, Any], columns: Mapping[str, Column], pad: str = "max_length") -> dict[str, Any]:
    """For a decoded batch. A pipeline's states stay as they are."""
    for column in [columns[name] for name in batch]:
        if is_trimmed(column) and "mask" not in column.settings:
            _pad_text(batch, column, pad)
    return batch


def with_masks(names: Sequence[str], columns: Mapping[str, Column]) -> list[str]:
    """The columns to read so that `names` can be padded."""
    masks = [columns[name].settings.get("mask") for name in names]
    return list(dict.fromkeys([*names, *filter(None, masks)]))


def _restore_padding(batch: dict[str, Any], columns: Sequence[Column], pad: str) -> None:
    for column in columns:
        if "mask" in column.settings:
            _pad_prompt(batch, column, pad)
        elif is_trimmed(column):
            _pad_text(batch, column, pad)
    for column in columns:
        if "batch_dtype" in column.settings:
            rows = batch[column.name]
            batch[column.name] = _padded_rows(rows).astype(column.settings["batch_dtype"])
        if "batch_axis" in column.settings:
            batch[column.name] = np.moveaxis(batch[column.name], 0, column.settings["batch_axis"])


def decode_padded(members: Mapping[str, Members], columns: Mapping[str, Column], pad: str) -> dict[str, Any]:
    """As `decode_columns`, with the padding restored. `members` must have the masks that `with_masks` names."""
    read = [columns[name] for name in members]
    states = [column.name for column in read if column.role is Role.HIDDEN and is_trimmed(column)]
    batch = decode_columns(members, columns, unread=states)
    _restore_padding(batch, [column for column in read if column.name in batch], pad)
    return batch
