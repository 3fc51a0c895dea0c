import contextlib
import ctypes
import errno
import functools
import gc
import importlib
import itertools
import json
import multiprocessing
import os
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
from stress.storm.store import StoreProxy, client_environment, moto_server
from wdsprep import commands
from wdsprep.storage import retry

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or huggingface_hub makes a request of its own, once a day
torch.set_num_threads(1)  # the tests run in two processes
gc.set_threshold(100_000)  # as the command does; a pass over the model libraries' objects takes a second


@pytest.fixture(scope="module", autouse=True)
def _small_heap():
    """A job keeps freed memory for its next layer. Here that adds up to gigabytes, which slow each later fork."""
    yield
    gc.collect()
    gc.freeze()  # so the next pass is over new objects alone
    with contextlib.suppress(OSError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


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


@pytest.fixture(autouse=True)
def _forget_the_hubs_address():
    """transformers keeps its first Hub client, and would spend 47 s on retries once that loopback Hub has closed."""
    yield
    if module := sys.modules.get("transformers.utils.hub"):
        module._hf_api = None


@pytest.fixture
def hub(monkeypatch, tmp_path):
    # Imported before its address is changed, or the default client would keep this Hub's for ever.
    importlib.import_module("huggingface_hub.hf_api")
    with contextlib.closing(servers.Hub()) as server:
        for name, value in server.client_settings(tmp_path).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)  # it took its address at import
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)  # this Hub is on loopback
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        yield server


@pytest.fixture(scope="session")
def s3_server():
    with moto_server() as url:
        yield url


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """A new bucket's URL and a client for it."""
    import s3fs

    for name, value in client_environment(s3_server).items():
        monkeypatch.setenv(name, value)
    client, name = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True), uuid.uuid4().hex
    client.mkdir(name)
    return SimpleNamespace(url=f"s3://{name}", client=client)


@pytest.fixture
def proxy(s3_server, bucket, monkeypatch):
    """Jobs reach the bucket through this, and its `rule` decides what becomes of each request."""
    with contextlib.closing(StoreProxy(s3_server)) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture
def fetch(bucket, tmp_path):
    """Copies the bucket to a new local folder."""
    numbers = itertools.count()

    def copy():
        folder = tmp_path / f"copy{next(numbers)}"
        bucket.client.get(f"{bucket.url}/", str(folder), recursive=True)
        return folder

    return copy


@pytest.fixture(params=[pytest.param(7, id="some"), pytest.param(1, id="all", marks=pytest.mark.slow)])
def steps(request):
    """For `kit.die_at`."""
    return itertools.count(0, request.param)


@pytest.fixture
def forked():
    """Starts a function in a process of its own, which does not outlive the test."""
    processes = []

    def start(function, *arguments, **options):
        processes.append(multiprocessing.get_context("fork").Process(target=function, args=arguments, kwargs=options))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()


@pytest.fixture
def on_decoding(monkeypatch):
    """Has `action(seed)` called just before `kit.jpeg(seed)` is decoded, in whichever process does that."""
    import simplejpeg

    def arrange(seeds, action):
        marked, decode = {kit.jpeg(seed): seed for seed in seeds}, simplejpeg.decode_jpeg

        def spy(data, *arguments, **options):
            unpadded = bytes(data).rstrip(b"\0")
            if unpadded in marked:
                action(marked[unpadded])
            return decode(data, *arguments, **options)

        monkeypatch.setattr(simplejpeg, "decode_jpeg", spy)

    return arrange


@pytest.fixture
def no_locks(monkeypatch):
    """As on some network file systems."""

    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("fcntl.flock", refuse)
