"""One shard's part of the table of samples, from its indexes. A column that is a field has that field's name."""

import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from wdsprep.dataset import arrow
from wdsprep.dataset.columns import CAPTION, LABEL, MEASURES, RECORD, REPEATS, Role, with_role
from wdsprep.dataset.field_columns import KEY_LISTS, METADATA, OBJECT, as_array, as_values, inside
from wdsprep.dataset.fields import CLIP_FIELDS, CLIP_MOTION, named_fields
from wdsprep.dataset.shard_fields import Part, ShardFields
from wdsprep.dataset.shard_reader import ShardReader
from wdsprep.text import storable

Table = dict[str, pa.Array]  # as field_columns.py types them

SCALE, BUCKET = "scale", ("bucket_width", "bucket_height")
META = "meta"  # and a dot stand before the name of each field of the metadata


def as_column(parts: Sequence[Part], count: int) -> pa.Array:
    """With null for each sample that has no value, or an object."""
    parts = [part for part in parts if part.values.type != OBJECT]
    if len(parts) == 1 and len(parts[0].rows) == count:
        return parts[0].values
    values: list[Any] = [None] * count
    for part in parts:
        for row, value in zip(part.rows.tolist(), as_values(part.values), strict=True):
            values[row] = value
    return as_array(values)


def add_column(table: Table, name: str, values: pa.Array) -> None:
    """Under another name, if a column of the user's has that one."""
    while name in table:
        name += "_"
    table[name] = values


def caption_names(shard: ShardReader) -> list[str]:
    count = len(with_role(shard.columns.values(), Role.CAPTION))
    return [CAPTION.of_caption(number).name for number in range(max(1, count))]


def longest_caption(shard: ShardReader) -> tuple[str, str]:
    """The sample's name or KEY, and the caption with the most bytes."""
    fields, row, longest = ShardFields(shard), 0, ""
    for rows, texts in (part for name in caption_names(shard) for part in fields.values(name)):
        at = int(np.diff(arrow.bounds(texts)).argmax())
        if len(texts[at].as_py().encode()) > len(longest.encode()):
            row, longest = int(rows[at]), texts[at].as_py()
    name = as_values(as_column(fields.values("source_key"), shard.record.samples)[row : row + 1])[0]
    return name or shard.keys[row], longest


def _field_names(shard: ShardReader, is_video: bool) -> list[str]:
    columns = shard.columns
    names = ["key", "source_key", *caption_names(shard), *named_fields(columns.values())]
    names += ["cls", "class"] * (LABEL.name in columns) + ["sharpness", "contrast", "phash"] * (
        MEASURES.name in columns
    )
    if is_video:
        names += [name for name in CLIP_FIELDS if name != CLIP_MOTION or MEASURES.name in columns]
    return [*names, "width", "height", "min_side", "aspect", "url", "sha256"]


def metadata_of(shard: ShardReader) -> Table:
    """A column for each value, however deep it lies in objects."""
    table: Table = {}
    tar = shard.tars[0]
    for name in tar.field_names:
        if name.startswith(METADATA) and not name.endswith(KEY_LISTS) and (values := tar.field(name)).type != OBJECT:
            path = ".".join(unquote(key, errors="replace") for key in name.split("/")[1:])
            add_column(table, re.sub(r"\s+", " ", storable(path)).strip(), values)
    return table


def table_of(shard: ShardReader, is_cut: bool, is_video: bool = False) -> Table:
    """All but the metadata. `is_cut` says that the dataset stores something of its pictures' crops."""
    fields, count = ShardFields(shard), shard.record.samples
    table = {name: as_column(fields.values(name), count) for name in _field_names(shard, is_video)}
    for name in ("source", "replaced_caption", "source_captions", *[SCALE] * is_cut):
        if (parts := fields.stored(inside(RECORD.member, name))) or name == "source":
            add_column(table, name, as_column(parts, count))
    for name, sides in zip(BUCKET * is_cut, shard.tars[0].index.sizes[:, 0].T, strict=False):
        add_column(table, name, arrow.of_numbers(sides.astype(np.int64)))
    add_column(table, REPEATS, arrow.of_numbers(np.ones(count, np.int64) if shard.repeats is None else shard.repeats))
    add_column(table, "shard", as_array([shard.record.name] * count))
    return table
