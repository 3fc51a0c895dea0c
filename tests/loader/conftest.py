import itertools

import kit
import models
import pytest
from faceted import write_faceted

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
def faceted(tmp_path_factory, vae_path):
    return write_faceted(tmp_path_factory.mktemp("faceted"), vae_path)


@pytest.fixture(scope="package")
def plain(tmp_path_factory):
    """Six shards of eight kept images with captions."""
    root = tmp_path_factory.mktemp("plain")
    fields = {"vae": "none", "image.size": 32, "image.keep": "png"}
    wdsprep.prepare(kit.write_tars(root / "in", 6, 8), root / "out", set=fields, device="cpu", threads=1, quiet=True)
    return root / "out"


def _write_bucketed(root, name, counts, sizes):
    """Each caption is the name and a number, and each label is that number modulo 5."""
    numbers = itertools.count()
    for shard, count in enumerate(counts):
        files = {}
        for n in itertools.islice(numbers, count):
            files |= {f"{n}.jpg": kit.jpeg(n, sizes[n % len(sizes)]), f"{n}.txt": f"{name} {n}", f"{n}.cls": str(n % 5)}
        kit.write_tar(root / f"in-{name}/{shard:02d}.tar", files)
    recipe = {"vae": "none", "image": {"size": 8, "buckets": ["8x8", "16x4", "4x16"], "keep": "png", "flip": True}}
    options = {"device": "cpu", "threads": 1, "workers": 1, "quiet": True}
    wdsprep.prepare(root / f"in-{name}", root / name, recipe=recipe, **options)
    return root / name


@pytest.fixture(scope="package")
def trio(tmp_path_factory):
    """Three datasets that can be mixed, of 23, 10 and 4 samples. Some of their buckets hold a single sample."""
    root, square, wide, tall = tmp_path_factory.mktemp("trio"), (16, 16), (32, 8), (8, 32)
    return [
        _write_bucketed(root, "a", [7, 1, 9, 6], [square, wide] * 6 + [tall]),
        _write_bucketed(root, "b", [4, 6], [square, square, tall]),
        _write_bucketed(root, "c", [4], [wide]),
    ]


@pytest.fixture(scope="package")
def sharded(tmp_path_factory):
    """24 shards of five samples, in two buckets."""
    return _write_bucketed(tmp_path_factory.mktemp("sharded"), "s", [5] * 24, [(16, 16), (32, 8)])


@pytest.fixture
def serve(site):
    """Puts a dataset on a web server, in a folder of that name, and gives its URL."""

    def add(dataset, folder=""):
        for path in dataset.rglob("*"):
            if path.is_file():
                site.add(str(folder / path.relative_to(dataset)), path.read_bytes())
        return f"{site.url}/{folder}"

    return add


@pytest.fixture
def served(plain, site, serve):
    """A web server that holds `plain`."""
    serve(plain)
    return site
