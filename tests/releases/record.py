"""Records what a release stores: `PYTHONPATH=.:tests:tests/support python tests/releases/record.py`.

It writes VERSION.tar.xz, which holds finished and unfinished datasets, remixes and changes, their sources and models,
and loaders' states. The tests hold every later version to all such archives, so never change one that was released.
"""

import contextlib
import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import kit
import models
import servers
import video_vaes
import videos
from huggingface_hub import constants

import wdsprep

HERE = Path(__file__).parent
SOURCES = ("a.tar", "folder", "b.zip", "c.parquet", "coco/annotations/captions.json")
RECIPE = {
    "image": {"size": 8, "buckets": ["8x8", "16x4"], "flip": True, "keep": True},
    "vae": {"model": "own/name", "latent": "sample", "store": "uint8"},
    "text": {"t": {"model": "own/name", "max_length": 8, "padding": "trim"}},
}
OPTIONS = {"device": "cpu", "precision": "fp32", "threads": 1, "quiet": True}
READING = {"batch_size": 2, "flip": True, "caption_dropout": 0.5, "seed": 3}
VIEWS = {
    "source": {"captions": ["short", "long"]},
    "image": {"size": 8},
    "vae": {"model": "own/name"},
    "text": RECIPE["text"],
    "views": {"hi": {"size": 16}, "mask": {"file": "-mask.png", "store": "weights"}},
    "measure": True,
}
REMIXING = {"shuffle": 1, "shard_samples": 2, "split": {"val": 2}, "dedup": "exact", "quiet": True}
MIXING = {"batch_size": 1, "view": "hi", "caption_weights": [1, 1], "every_sample": True, "rank": 0, "seed": 3}
PLAIN = {"source": {"unit_size": 3}, "image": {"size": 8}, "vae": "own/name"}
ADDING = {"text.t": {"model": "own/name", "max_length": 8, "store": "int8"}, "measure": True}
CLIPS = {
    "source": {"unit_size": 2},
    "image": {"size": 16},
    "video": {"frames": [5, 9], "fps": 16, "clips": "chunk"},
    "vae": {"model": "own/name", "subfolder": "wan"},
    "measure": True,
}
READINGS = {  # by dataset
    "changed": {"batch_size": 2, "where": "source_key != '0'", "seed": 3},
    "clips": {"batch_size": 2, "frames": [1, 5], "seed": 3},
}


def serve_models(hub, root):
    folder = root / "models"
    hub.commit({str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()})


def plain(batches):
    return [[batch["key"], batch["flipped"].tolist(), batch["txt"]] for batch in batches]


def mix(root, world_size):
    return wdsprep.Loader({root / "views": 1, root / "remixed/train": 2}, world_size=world_size, **MIXING)


def draws(batches):
    return [[batch["dataset"].tolist(), batch["key"], batch["txt"]] for batch in batches]


def _write_views_and_remixes(root):
    for n in range(8):
        captions = json.dumps({"short": f"short {n}", "long": f"a longer caption {n}"})
        mask = kit.saved(kit.picture(n).convert("L"), "PNG")
        kit.write_files(root / "masked", {f"{n}.jpg": kit.jpeg(n % 7), f"{n}-mask.png": mask, f"{n}.json": captions})
    wdsprep.prepare(root / "masked", root / "views", recipe=VIEWS, **OPTIONS)
    wdsprep.remix(root / "views", root / "remixed", **REMIXING)
    wdsprep.remix(root / "views", root / "half-remixed", part=(0, 2), **REMIXING)
    loader = mix(root, 2)
    next(iter(loader))
    state, alone = loader.state_dict(), mix(root, 1)
    alone.load_state_dict(state)
    kit.write(root / "mix.json", json.dumps({"state": state, "rest": {2: draws(loader), 1: draws(alone)}}))


def shapes(batches):
    return [[batch["key"], list(batch["latent"].shape)] for batch in batches]


def _write_state(root, name, change=lambda: None):
    loader = wdsprep.Loader(root / name, **READINGS[name])
    next(iter(loader))
    state = loader.state_dict()
    change()
    loader = wdsprep.Loader(root / name, **READINGS[name])
    loader.load_state_dict(state)
    kit.write(root / f"{name}.json", json.dumps({"state": state, "rest": shapes(loader)}))


def _write_changes(root):
    for name, part in (("changed", None), ("half-added", (0, 2))):
        wdsprep.prepare(root / "described", root / name, recipe=PLAIN, **OPTIONS)
        wdsprep.add(root / name, set=ADDING, part=part, **OPTIONS)
    takedown = kit.write(root / "takedown.txt", "4.jpg\n")
    _write_state(root, "changed", lambda: wdsprep.drop(root / "changed", list=takedown, quiet=True))


def _write_clips(root):
    for name, part in (("clips", None), ("half-clips", (0, 2))):
        wdsprep.prepare(root / "videos", root / name, recipe=CLIPS, part=part, **OPTIONS)
    _write_state(root, "clips")


def _write_inputs(root):
    kit.small_vae((4, 4)).save_pretrained(root / "models/vae")
    models.save(root / "models/text_encoder", models.t5(8))
    models.save(root / "models/tokenizer", models.t5_tokenizer())
    wide = {"wide.jpg": kit.jpeg(9, (64, 16)), "wide.txt": "wide", "broken.jpg": b""}
    kit.write_tar(root / SOURCES[0], kit.pairs(range(3)) | wide)
    kit.write_files(root / SOURCES[1], {f"{'ab'[int(name[4]) % 2]}/{name}": x for name, x in kit.pairs([3, 4]).items()})
    kit.write(root / SOURCES[2], kit.zip_bytes(kit.pairs([5, 6])))
    kit.write(root / SOURCES[3], kit.parquet_bytes({"image": [kit.jpeg(7)], "text": ["seven"]}))
    coco = {"images": [{"id": 8, "file_name": "8.jpg"}], "annotations": [{"image_id": 8, "caption": "eight"}]}
    kit.write_files(root, {SOURCES[4]: json.dumps(coco), "coco/images/8.jpg": kit.jpeg(8)})
    video_vaes.saved("wan 2.1", root / "models/wan")
    for n in range(8):
        kit.write_files(root / "described", {f"{n}.jpg": kit.jpeg(n), f"{n}.txt": f"caption {n}"})
    for n in range(4):
        kit.write_files(root / "videos", {f"{n}.mp4": videos.mp4(n, 12 + 5 * n, (32, 32), 24), f"{n}.txt": f"clip {n}"})
    kit.write(root / "videos/still.jpg", kit.jpeg(0))
    for path in root.rglob("*"):
        os.utime(path, (1e9, 1e9))


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    root = Path(tempfile.gettempdir(), "release")
    root.mkdir()
    with contextlib.closing(servers.Hub()) as hub, contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, root)
        vars(constants).update(hub.client_settings(stack.enter_context(tempfile.TemporaryDirectory())))
        _write_inputs(root)
        serve_models(hub, root)
        for name, part in (("finished", None), ("even", (0, 2)), ("odd", (1, 2))):
            wdsprep.prepare([root / source for source in SOURCES], root / name, recipe=RECIPE, part=part, **OPTIONS)
        loader = wdsprep.Loader(root / "finished", **READING)
        next(iter(loader))
        kit.write(root / "loader.json", json.dumps({"state": loader.state_dict(), "rest": plain(loader)}))
        _write_views_and_remixes(root)
        _write_changes(root)
        _write_clips(root)
        with tarfile.open(HERE / f"{wdsprep.__version__}.tar.xz", "w:xz") as tar:
            tar.add(root, ".", filter=_anonymous)


if __name__ == "__main__":
    main()
