"""A dataset with views, weights, pixels, three captions and measures, for the readers and the exports."""

import json

import kit
import models

import wdsprep

SIZES = [(64, 64), (74, 60), (60, 74), (84, 60), (120, 60), (60, 96), (66, 64)]


def _captions(n):
    """Some samples lack their first or their second caption, and one has none."""
    if n == 5:
        return {}
    texts = {"short": f"id {n}", "long": f"id {n} " + "of a fox " * (1 + n % 3), "tags": f"x, {n}"}
    texts.pop({1: "short", 2: "long"}.get(n % 4), None)
    return texts


def write_faceted(root, vae_path, fields=None):
    """24 samples in three shards. The buckets of the view `hi` cut across the main view's."""
    for shard in range(3):
        files = {}
        for n in range(8 * shard, 8 * shard + 8):
            size = SIZES[n % 7]
            files |= {f"{n}.jpg": kit.jpeg(n, size), f"{n}.source.jpg": kit.jpeg(30 + n, size)}
            files |= {f"{n}.ref.jpg": kit.jpeg(60 + n), f"{n}.json": json.dumps(_captions(n)), f"{n}.cls": str(n % 3)}
            files[f"{n}.mask.png"] = kit.saved(kit.picture(90 + n, size).convert("L"), "PNG")
        kit.write_tar(root / f"in/{shard}.tar", files)
    text = {"model": str(models.save(root / "t5", models.t5(), models.t5_tokenizer())), "max_length": 24}
    clip = models.save(root / "clip", models.clip_text(max_position_embeddings=24), models.clip_tokenizer())
    recipe = {
        "source": {"captions": ["short", "long", "tags"]},
        "image": {"size": 32, "buckets": ["32x32", "32x16", "16x32"], "flip": True, "crop": "random"},
        "vae": {"model": str(vae_path), "latent": "moments", "store": "uint8"},
        "views": {
            "hi": {"size": 40, "buckets": ["40x40", "48x32", "32x48"]},
            "small": {"size": 16, "buckets": False},
            "control": {"file": "source.jpg"},
            "mask": {"file": "mask.png", "store": "weights"},
            "ref": {"file": "ref.jpg", "store": "pixels", "aligned": False, "size": 12, "buckets": False},
        },
        "text": {
            "t": text | {"padding": "trim", "outputs": ["tokens", "hidden"]},
            "u": {"model": str(clip), "max_length": 24, "outputs": ["tokens", "hidden", "pooled"]},
        },
        "measure": True,
    }
    options = {"device": "cpu", "threads": 1, "workers": 1, "quiet": True}
    wdsprep.prepare(root / "in", root / "out", recipe=recipe, set=fields or {}, **options)
    return root / "out"
