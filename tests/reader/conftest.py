import kit
import models
import pytest

import wdsprep

COUNTS = [13, 2, 21, 7, 1, 17]
SIZES = [(64, 32), (40, 40), (30, 70), (40, 40), (90, 30)]


@pytest.fixture(scope="package")
def rich(tmp_path_factory, vae_path):
    """61 samples in uneven shards, with every option that the reader has to undo."""
    root = tmp_path_factory.mktemp("rich")
    for number, count in enumerate(COUNTS):
        files = {}
        for n in range(sum(COUNTS[:number]), sum(COUNTS[:number]) + count):
            files |= {f"{n}.jpg": kit.jpeg(n, SIZES[n % 5]), f"{n}.txt": f"id {n}" + " x" * (n % 3), f"{n}.cls": str(n)}
        kit.write_tar(root / f"in/{number}.tar", files)
    text = {"model": str(models.save(root / "t5", models.t5(), models.t5_tokenizer())), "max_length": 16}
    recipe = {
        "image": {"size": 32, "buckets": ["32x32", "32x16", "16x32"], "flip": True, "keep": True, "crop": "random"},
        "vae": {"model": str(vae_path), "latent": "moments", "store": "uint8"},
        "text": {"t": text | {"padding": "trim", "outputs": ["tokens", "hidden"]}},
        "shard_bytes": 200_000,
    }
    wdsprep.prepare(root / "in", root / "out", recipe=recipe, device="cpu", threads=1, quiet=True)
    return root / "out"


@pytest.fixture(scope="package")
def plain(tmp_path_factory):
    """Six shards of eight kept images with captions."""
    root = tmp_path_factory.mktemp("plain")
    fields = {"vae": "none", "image.size": 32, "image.keep": "png"}
    wdsprep.prepare(kit.write_tars(root / "in", 6, 8), root / "out", set=fields, device="cpu", threads=1, quiet=True)
    return root / "out"


@pytest.fixture
def served(plain, site):
    """A web server that holds `plain`."""
    site.files = {str(path.relative_to(plain)): path.read_bytes() for path in plain.rglob("*") if path.is_file()}
    return site
