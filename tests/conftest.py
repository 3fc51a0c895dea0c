import itertools
from types import SimpleNamespace

import kit
import pytest
import torch
from hypothesis import HealthCheck, settings

import wdsprep
from wdsprep import commands

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the tests run in two processes


@pytest.fixture(scope="session")
def vae_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("vae")
    kit.small_vae().save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def real():
    """Gives back a Hub model's name, or skips the test where the Hub cannot be reached."""
    from huggingface_hub import hf_hub_download

    def check(name):
        try:
            hf_hub_download(name, "config.json")
        except OSError as error:
            pytest.skip(f"{name} cannot be downloaded: {error}")
        return name

    return check


@pytest.fixture
def encode(tmp_path, vae_path):
    """`wdsprep.prepare` with a small VAE at 32 px. Returns the output folder; the result is `encode.result`."""
    numbers = itertools.count()

    def run(sources, fields=None, out=None, complete=True, **options):
        out = out or tmp_path / f"out{next(numbers)}"
        base = {} if "recipe" in options else {"vae.model": vae_path, "image.size": 32}
        options = {"device": "cpu", "precision": "fp32", "threads": 1, "quiet": True} | options
        run.result = wdsprep.prepare(sources, out, set=base | (fields or {}), **options)
        assert run.result.complete == complete, run.result
        return out

    return run


@pytest.fixture
def cli(capfd):
    def run(*arguments, status=0):
        capfd.readouterr()
        actual = commands.run([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        assert actual == status, out + err
        assert "Traceback" not in err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def small(vae_path):
    """The flags that make a command line run as `encode` does."""
    return ["--vae", vae_path, "--size", 32, "--device", "cpu", "--precision", "fp32", "--threads", 1]
