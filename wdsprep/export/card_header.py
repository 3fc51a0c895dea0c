"""A dataset card's YAML header, which tells `datasets` the files, the types and the counts.

Left to itself, `datasets` may take wdsprep's JSON files for the data, and it guesses the types from five samples.
"""

import json
from collections.abc import Hashable
from typing import Any

import pyarrow
import yaml

from wdsprep.dataset.codecs.state_types import stored_dtype
from wdsprep.dataset.columns import ABSENT, Column
from wdsprep.export.sides import OpenSide, Sides

_PLAIN_TYPES = {"text": "string", "int": "int64", "image": "image"}

Feature = dict[str, Any]


def _arrow_feature(kind: pyarrow.DataType) -> Feature:
    if pyarrow.types.is_struct(kind):
        return {"struct": [{"name": field.name, **_arrow_feature(field.type)} for field in kind]}
    if pyarrow.types.is_list(kind):
        return {"list": _arrow_feature(kind.value_type)}
    if pyarrow.types.is_floating(kind):
        return {"dtype": "float64"}
    return {"dtype": str(kind)}


def _outline(value: Any) -> Hashable:
    """The same for JSON values that have the same fields and types."""
    if isinstance(value, dict):
        return tuple((name, _outline(item)) for name, item in value.items())
    if isinstance(value, list):
        return frozenset(map(_outline, value))
    return type(value).__name__


def _json_feature(column: Column, sides: Sides) -> Feature:
    """The manifest does not list a JSON column's fields, and `datasets` fails at a sample that has one more."""
    examples = {}
    for part in sides.parts:
        for _, (member,) in part.reader.scan([column.name]):
            value = json.loads(member or b"null")
            examples[_outline(value)] = value
    return _arrow_feature(pyarrow.infer_type(list(examples.values())))


def _feature(column: Column, sides: Sides) -> Feature:
    if column.dtype == "json":
        return _json_feature(column, sides)
    if not column.is_array:
        return {"dtype": _PLAIN_TYPES[column.dtype]}
    feature: Feature = {"dtype": stored_dtype(column)}
    for _ in column.shape:
        feature = {"list": feature}
    return feature


def _split_sizes(part: OpenSide) -> dict[str, Any]:
    """`datasets` needs all three. It checks the count, and takes the bytes as a guide to the room that it needs."""
    manifest = part.reader.manifest
    return {"name": part.name, "num_bytes": manifest.total_bytes, "num_examples": manifest.samples}


def card_header(sides: Sides) -> str:
    columns = sides.manifest.columns.values()
    features = [{"name": column.member, **_feature(column, sides)} for column in columns]
    features += [{"name": column.member + ABSENT, "dtype": "binary"} for column in columns if sides.may_lack(column)]
    features += [{"name": name, "dtype": "string"} for name in ("__key__", "__url__")]
    files = [{"split": part.name, "path": f"{part.folder}shard-*.tar"} for part in sides.parts]
    counts = [_split_sizes(part) for part in sides.parts]
    header = {
        "tags": ["webdataset", "wdsprep", *["video"] * bool(sides.manifest.video)],
        "configs": [{"config_name": "default", "data_files": files}],
        "dataset_info": {"features": features, "splits": counts},
    }
    return yaml.safe_dump(header, sort_keys=False)
