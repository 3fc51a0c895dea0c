import contextlib
import functools
import gc
import itertools
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import kit
import pytest
import servers
import torch
from hypothesis import HealthCheck, settings

import wdsprep
from wdsprep import commands
from wdsprep.storage import retry

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
torch.set_num_threads(1)  # the tests run in two processes
gc.set_threshold(100_000)  # as the command does; a pass over the model libraries' objects takes a second


@pytest.fixture(scope="session")
def vae_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("vae")
    kit.small_vae().save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def real():
    """Gives back a Hub model's name, or skips the test if the model cannot be had."""
    from huggingface_hub import hf_hub_download

    @functools.cache
    def can_be_had(name):
        try:
            config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
            hf_hub_download(name, f"{'diffusion_pytorch_' * ('_class_name' in config)}model.safetensors")
        except Exception:  # the Hub's client has many ways to say that there is no network
            return False
        return True

    def check(name):
        if not can_be_had(name):
            pytest.skip(f"{os.environ['PYTEST_CURRENT_TEST'].split(' (')[0]} needs {name}, which cannot be downloaded")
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


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.002)


@pytest.fixture
def site():
    with contextlib.closing(servers.Site()) as server:
        yield server


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with contextlib.closing(servers.Hub()) as server:
        for name, value in server.client_settings(tmp_path).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)  # this Hub is on loopback
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        yield server


@pytest.fixture(scope="session")
def s3_server():
    port = kit.free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            kit.wait_for(lambda: kit.is_listening(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """A new bucket's URL and a client for it."""
    import s3fs

    settings = {"ENDPOINT_URL": s3_server, "ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret"}
    for name, value in (settings | {"DEFAULT_REGION": "us-east-1", "EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    client, name = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True), uuid.uuid4().hex
    client.mkdir(name)
    return SimpleNamespace(url=f"s3://{name}", client=client)
