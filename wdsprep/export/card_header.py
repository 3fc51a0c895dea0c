"""A dataset card's YAML header, which tells `datasets` the files, the types and the counts.

Left to itself, `datasets` may take wdsprep's JSON files for the data, and it guesses the types from five samples.
"""

import json
from typing import Any

import pyarrow
import yaml

from wdsprep.dataset.columns import Column
from wdsprep.dataset.files import damaged
from wdsprep.dataset.reader import Store
from wdsprep.export.splits import Split, Splits

_PLAIN_TYPES = {"text": "string", "int": "int64", "image": "image"}
_JSON_EXAMPLES = 100

Feature = dict[str, Any]


def _arrow_feature(kind: pyarrow.DataType) -> Feature:
    if pyarrow.types.is_struct(kind):
        return {"struct": [{"name": field.name, **_arrow_feature(field.type)} for field in kind]}
    if pyarrow.types.is_list(kind):
        return {"list": _arrow_feature(kind.value_type)}
    if pyarrow.types.is_floating(kind):
        return {"dtype": "float64"}
    return {"dtype": str(kind)}


def _json_feature(column: Column, store: Store) -> Feature:
    """The manifest does not list a JSON column's fields, so they come from the first sample of some shards."""
    examples = []
    for number, shard in enumerate(store.shards[:_JSON_EXAMPLES]):
        _, (member,) = store.read(number, 0, [column.name])
        store.forget()
        try:
            examples.append(json.loads(member))
        except ValueError:
            raise damaged(shard.name, "cannot be read") from None
    return _arrow_feature(pyarrow.infer_type(examples))


def _feature(column: Column, store: Store) -> Feature:
    if column.dtype == "json":
        return _json_feature(column, store)
    if not column.is_array:
        return {"dtype": _PLAIN_TYPES[column.dtype]}
    feature: Feature = {"dtype": column.dtype}
    for _ in column.shape:
        feature = {"list": feature}
    return feature


def _split_sizes(part: Split) -> dict[str, Any]:
    """`datasets` needs all three. It checks the count, and takes the bytes as a guide to the room that it needs."""
    manifest = part.store.manifest
    return {"name": part.name, "num_bytes": manifest.total_bytes, "num_examples": manifest.samples}


def card_header(splits: Splits, store: Store) -> str:
    """`store` is a local copy of one of the splits."""
    features = [{"name": column.member, **_feature(column, store)} for column in store.columns.values()]
    features += [{"name": name, "dtype": "string"} for name in ("__key__", "__url__")]
    files = [{"split": part.name, "path": f"{part.folder}shard-*.tar"} for part in splits.parts]
    counts = [_split_sizes(part) for part in splits.parts]
    header = {
        "tags": ["webdataset", "wdsprep"],
        "configs": [{"config_name": "default", "data_files": files}],
        "dataset_info": {"features": features, "splits": counts},
    }
    return yaml.safe_dump(header, sort_keys=False)
