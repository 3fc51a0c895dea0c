"""Datasets whose samples have the fields that a test chooses."""

import json

import numpy as np
from made_up import key_of

from wdsprep.dataset import layout
from wdsprep.dataset.codecs.arrays import to_npy
from wdsprep.dataset.columns import RECORD
from wdsprep.dataset.manifest import Manifest, ShardEntry
from wdsprep.dataset.shard import ShardWriter

_RECORD = {"source": "in.tar", "source_key": "a", "url": "", "sha256": "", "width": 16, "height": 12, "meta": "{}"}
_RECORD |= {"crop": [0, 0, 16, 12], "size": [8, 6]}


def _member(column, sample):
    value = sample.get(column.name)
    if column == RECORD:
        return json.dumps(_RECORD | (value or {})).encode()
    if value is None:
        return b""
    if column.is_array:
        return to_npy(np.full(column.shape, value, column.dtype))
    return (value if column.dtype == "text" else json.dumps(value)).encode()


def write_samples(folder, columns, shards, **fields):
    """Each shard is a list of samples, which give values by the columns' names. `fields` are the manifest's."""
    columns, entries = [*columns, RECORD], []
    (folder / layout.INDEX).mkdir(parents=True)
    for unit, samples in enumerate(shards):
        name = layout.shard_name(unit, 0)
        with open(folder / name, "wb") as file:
            writer = ShardWriter(name, file, columns)
            for position, sample in enumerate(samples):
                writer.add(key_of(0, unit, position), (8, 6), [_member(column, sample) for column in columns])
            shard, index = writer.finish()
        (folder / layout.index_name(name)).write_bytes(index)
        entries.append(ShardEntry(source="in.tar", **vars(shard)))
    total = sum(map(len, shards))
    empty = dict.fromkeys(("skipped", "notes", "recipe", "models"), {}) | {"latent_statistics": None}
    empty |= dict.fromkeys(("damaged", "classes", "runtimes"), [])
    described = {"columns": {x.name: x for x in columns}, "buckets": {"8x6": total}, "shards": entries}
    manifest = Manifest(samples=total, read=total, **empty | described | fields)
    (folder / layout.MANIFEST).write_text(json.dumps(manifest.as_json()))
    return folder
