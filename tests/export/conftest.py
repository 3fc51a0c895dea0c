import kit
import made_up
import models
import pytest
from faceted import write_faceted

import wdsprep

SIZES = [(64, 32), (40, 40), (30, 70)]


@pytest.fixture(scope="package")
def encoded(tmp_path_factory, vae_path):
    """Buckets, flips, uint8 latents, text of varying length, labels and kept images, in shards of several parts."""
    root = tmp_path_factory.mktemp("encoded")
    for number, ids in enumerate([range(17), range(17, 18), range(18, 24)]):
        files = {}
        for n in ids:
            files |= {f"{n}.jpg": kit.jpeg(n, SIZES[n % 3]), f"{n}.txt": f"id {n}" + " x" * (n % 4), f"{n}.cls": str(n)}
        kit.write_tar(root / f"in/{number}.tar", files)
    text = {"model": str(models.save(root / "t5", models.t5(), models.t5_tokenizer())), "max_length": 16}
    recipe = {
        "image": {"size": 32, "buckets": ["32x32", "32x16", "16x32"], "flip": True, "keep": True},
        "vae": {"model": str(vae_path), "store": "uint8"},
        "text": {"t": text | {"padding": "trim", "outputs": ["tokens", "hidden"]}},
        "shard_bytes": 100_000,
    }
    wdsprep.prepare(root / "in", root / "out", recipe=recipe, device="cpu", threads=1, quiet=True)
    return root / "out"


@pytest.fixture(scope="package")
def faceted(tmp_path_factory, vae_path):
    return write_faceted(tmp_path_factory.mktemp("faceted"), vae_path)


@pytest.fixture
def split(tmp_path):
    """As `remix --split` leaves it, with every kind of column."""
    for seed, (name, counts) in enumerate({"train": [9, 1, 4], "val": [8], "test": [2, 1]}.items()):
        made_up.write_dataset(tmp_path / "split" / name, counts, made_up.EVERY_KIND, seed)
    return tmp_path / "split"
