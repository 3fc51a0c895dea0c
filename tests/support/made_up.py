"""Datasets of random values with any columns, and what every reader must give for a dataset."""

import hashlib
import json
from collections import Counter

import kit
import numpy as np
import torch

import wdsprep
from wdsprep.dataset import layout
from wdsprep.dataset.codecs.arrays import to_npy
from wdsprep.dataset.columns import CAPTION, CUT_FROM, CUT_STEP, LABEL, RECORD, TIME, TIME_STRIDE, Column, Role
from wdsprep.dataset.manifest import Manifest, ShardEntry
from wdsprep.dataset.shard import ShardWriter
from wdsprep.dataset.view_sizes import cells_of
from wdsprep.records import CLIP, MAIN, frames_in

LATENT = {"content": "sample", "input_range": "signed", "stride": 8}
LATENT |= {"normalization": {"shift": [0.5, 0], "scale": [2, 2]}}
PLAIN = [Column.array("latent", Role.LATENT, "float16", (2, 3, 3), view="image", settings=LATENT), CAPTION]
# Every kind of column, under names that say little about them.
EVERY_KIND = [
    Column.array("hi_latent", Role.LATENT, "uint8", (2, None, None), view="hi", settings=LATENT),
    Column.array("bounds", Role.RANGE, "float32", (2, 2), view="hi", range_of="hi_latent"),
    Column.array("mask_weights", Role.OUTPUT, "float16", (1, None, None), view="mask"),
    Column.array("t_hidden_1", Role.HIDDEN, "float16", (None, 3), caption=1, settings={"padding": "trim"}),
    Column.array("t_tokens_1", Role.TOKENS, "int32", (None,), caption=1, settings={"padding": "trim"}),
    Column.array("odd_range", Role.OUTPUT, "int64", (300,)),
    Column.array("score", Role.OUTPUT, "float32", ()),
    Column.array("flags", Role.OUTPUT, "bool", (2,)),
    Column("control.png", Role.IMAGE, "image", view="control"),
    Column("jpg", Role.IMAGE, "image", view="image"),
    Column("caption_1.txt", Role.CAPTION, "text", caption=1),
    Column("measures.json", Role.RECORD, "json"),
    CAPTION,
    LABEL,
]
CLIP_LATENT = LATENT | {TIME_STRIDE: 4, CUT_STEP: 4, CUT_FROM: 0}
CLIPS = [
    Column.array("latent", Role.LATENT, "float16", (2, None, None, None), view=MAIN, settings=CLIP_LATENT),
    CAPTION,
]
CLIP_SHAPES = [(16, 8), (16, 8, 5), (16, 8, 9), (8, 16, 9)]
CAPTIONS = ["", " ", "null", "007", "a\r\nb\0", "猫 🐈", '"; ```\n---\n<b>']


def _array(column, random, position, pixels):
    shape = [side or int(random.integers(1, 4)) for side in column.shape]
    if TIME in column.axes:  # another view may also be a single picture
        cells = cells_of(column, pixels if column.view == MAIN or random.integers(2) else pixels[:2])
        shape = [cells.get(axis, side) for axis, side in zip(column.axes, shape, strict=True)]
    if column.settings.get("padding") == "trim" and position < 6:  # `datasets` would guess its types from these
        shape[0] = 0
    if column.dtype.startswith("float"):
        return np.asarray(random.normal(size=shape), column.dtype)
    if column.dtype == "bool":
        return random.random(shape) < 0.5
    return random.integers(0, np.iinfo(column.dtype).max, shape, column.dtype, endpoint=True)


def _record(position, shape):
    record = {"size": shape[:2], "source_key": str(position), "meta": "{}"}
    if frames_in(shape) > 1:
        record[CLIP] = {"start": position / 2, "frames": frames_in(shape), "fps": 16.0, "source_fps": 30.0}
    return record


def _member(column, random, position, shape):
    if column.is_array:
        return to_npy(_array(column, random, position, shape))
    if column.dtype == "image":
        return kit.saved(kit.picture(random.integers(99), (8, 6)), "PNG" if column.member.endswith("png") else "JPEG")
    if column.dtype == "text":
        return CAPTIONS[random.integers(len(CAPTIONS))].encode()
    if column.dtype == "int":
        return b"%d" % random.integers(-1, 5)
    if column == RECORD:
        return json.dumps(_record(position, shape)).encode()
    return json.dumps({"sha256": random.bytes(4).hex(), "sharpness": random.random()}).encode()


def key_of(seed, unit, position):
    return hashlib.sha256(f"{seed} {unit} {position}".encode()).hexdigest()[:24]


def write_dataset(folder, counts, columns=PLAIN, seed=0, shapes=((8, 6),), **fields):
    """A shard for each count. The samples take the `shapes` in turn. `fields` are the manifest's."""
    random, columns, shards = np.random.default_rng(seed), [*columns, RECORD], []
    (folder / layout.INDEX).mkdir(parents=True)
    for unit, count in enumerate(counts):
        name = layout.shard_name(unit, 0)
        with open(folder / name, "wb") as file:
            writer = ShardWriter(name, file, columns)
            for position in range(count):
                shape = shapes[position % len(shapes)]
                writer.add(key_of(seed, unit, position), shape, [_member(x, random, position, shape) for x in columns])
            shard, index = writer.finish()
        (folder / layout.index_name(name)).write_bytes(index)
        shards.append(ShardEntry(source="made-up", **vars(shard)))
    total = sum(counts)
    empty = dict.fromkeys(("skipped", "notes", "recipe", "models"), {}) | {"latent_statistics": None}
    empty |= dict.fromkeys(("damaged", "classes", "runtimes"), [])
    buckets = sum((Counter(shard.buckets) for shard in shards), Counter())
    described = {"columns": {x.name: x for x in columns}, "buckets": buckets, "shards": shards}
    manifest = Manifest(samples=total, read=total, **empty | described | fields)
    (folder / layout.MANIFEST).write_text(json.dumps(manifest.as_json()))
    return folder


def write_clips(folder, counts, columns=CLIPS, shapes=CLIP_SHAPES, **more):
    """A video dataset, with stills among its clips."""
    video = {"frames": sorted({frames_in(shape) for shape in shapes} - {1}), "fps": 16.0}
    return write_dataset(folder, counts, columns, shapes=shapes, **{"recipe": {"video": video}} | more)


def assert_same_samples(found, dataset, booleans="bool"):
    """`found` must hold the keys, values, shapes and types of `wdsprep.Dataset`, in its order."""
    for theirs, ours in zip(found, wdsprep.Dataset(dataset), strict=True):
        assert theirs.keys() == ours.keys()
        for name, value in ours.items():
            if not isinstance(value, torch.Tensor):
                assert theirs[name] == value, name
                continue
            expected = value.numpy()
            if expected.dtype == bool:
                expected = expected.astype(booleans)
            np.testing.assert_array_equal(np.asarray(theirs[name]), expected, name, strict=True)
