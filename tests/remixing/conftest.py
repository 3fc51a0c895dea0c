import io
import itertools
import json
import tarfile

import kit
import pytest
from PIL import Image

import wdsprep
from scripts.make_sample import write_sample

SCORER = """
import torch

class Brightness(torch.nn.Module):
    def forward(self, images):
        return images.mean((1, 2, 3))

def make(options):
    return Brightness()
"""


def _prepare(source, out, fields):
    options = {"device": "cpu", "precision": "fp32", "threads": 1, "quiet": True}
    assert wdsprep.prepare(source, out, set={"image.size": 32} | fields, **options).complete
    return out


@pytest.fixture(scope="session")
def sorted_set(tmp_path_factory, vae_path):
    """Twenty classes in order, with five samples each, in shards of uneven size."""
    folder = tmp_path_factory.mktemp("sorted")
    for number in range(100):
        stem = folder / "in" / f"class{number // 5:02d}" / f"{number:03d}"
        kit.write(stem.with_suffix(".jpg"), kit.jpeg(number, (48 + number, 40)))
        kit.write(stem.with_suffix(".txt"), f"caption {number}")
    return _prepare(folder / "in", folder / "set", {"vae.model": vae_path, "measure": True, "shard_bytes": 150_000})


@pytest.fixture(scope="session")
def web_set(tmp_path_factory):
    """Forty samples with metadata and no latents. From number 30 on they repeat the files of the first ten."""
    folder = tmp_path_factory.mktemp("web")
    for tar, numbers in enumerate((range(7), range(7, 25), range(25, 40))):
        members = {}
        for n in numbers:
            metadata = {"url": f"https://photos.example/{n}.jpg", "aesthetic": n % 10, "owner": f"secret{n}"}
            members |= {f"p{n}.jpg": kit.jpeg(n % 30), f"p{n}.txt": f"caption {n}", f"p{n}.json": json.dumps(metadata)}
        kit.write_tar(folder / "in" / f"private{tar}.tar", members)
    scorer = kit.write(folder / "scorer.py", SCORER)
    return _prepare(folder / "in", folder / "set", {"vae": None, "measure": True, "custom.light.use": f"{scorer}:make"})


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    path = tmp_path_factory.mktemp("photos") / "photos.tar"
    write_sample(path)
    with tarfile.open(path) as tar:
        files = [tar.extractfile(member).read() for member in tar if member.name.endswith(".jpg")]
    return [Image.open(io.BytesIO(data)).convert("RGB") for data in files]


@pytest.fixture
def release(tmp_path):
    """The datasets that version 0.2.0 stored."""
    with tarfile.open(kit.ROOT / "tests/releases/0.2.0.tar.xz") as tar:
        tar.extractall(tmp_path / "release", filter="data")
    return tmp_path / "release"


@pytest.fixture
def remix(tmp_path):
    """`wdsprep.remix`. Returns the output folder; the result is `remix.result`."""
    numbers = itertools.count()

    def run(datasets, out=None, **options):
        out = out or tmp_path / f"remix{next(numbers)}"
        run.result = wdsprep.remix(datasets, out, quiet=True, **options)
        assert run.result.complete, run.result
        return out

    return run
