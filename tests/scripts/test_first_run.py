"""`make encode` when the default VAE cannot be had. The Hub is a server on loopback, or a closed port."""

import json
import os
import shutil
import subprocess
import sys

import kit
import pytest

import wdsprep
from scripts import stand_in
from wdsprep import UsageError

FIXES = "--vae FOLDER.*hf auth login.*mirror"


@pytest.fixture
def source(tmp_path):
    return kit.write_tars(tmp_path / "in", 2, 2)


@pytest.fixture
def demonstration(tmp_path, source, encode, monkeypatch):
    monkeypatch.setattr(stand_in, "sd_architecture", kit.small_vae)
    stand_in.write_stand_in(tmp_path / "stand-in")
    return encode(source, {"vae.model": tmp_path / "stand-in"})


def serve_vae(hub, vae_path, without=""):
    hub.commit({path.name: path.read_bytes() for path in vae_path.iterdir() if path.suffix != without})


@pytest.mark.slow
def test_make_encode_demonstrates_offline_and_never_stands_in_for_the_users_shards(tmp_path, source, vae_path, cli):
    if not os.path.exists(f"{sys.prefix}/.run"):
        pytest.skip("needs the .venv that `make test` sets up")
    clone = tmp_path / "clone"
    shutil.copytree(kit.ROOT / "scripts", clone / "scripts")
    shutil.copy(kit.ROOT / "Makefile", clone)
    (clone / ".venv").symlink_to(sys.prefix)
    os.utime(kit.write(clone / "setup.cfg", ""), (0, 0))  # so nothing is installed
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty"), "MAKEFLAGS": ""}

    def make(*settings, flags=""):
        command = ["make", "encode", "NPROC=1", f"ARGS=--size 32 --device cpu {flags}", *settings]
        return subprocess.run(command, cwd=clone, env=environment, capture_output=True, text=True)

    first, out = make(), clone / "sample/demonstration"
    assert first.returncode == 0, first.stderr
    assert "HF_HUB_OFFLINE is set" in first.stderr
    assert "into sample/demonstration" in first.stderr
    assert "only a demonstration" in first.stdout
    assert not (clone / "latents").exists()
    assert "--vae FOLDER" in kit.manifest(out)["demonstration"]
    assert kit.stack(out).shape == (8, 4, 4, 4)
    assert "Good: 8 samples" in cli("verify", out).out

    before, own = kit.digests(out), make(f"SHARDS={source}")
    assert own.returncode
    assert "hf auth login" in own.stderr
    assert kit.digests(out) == before

    assert make(flags=f"--vae {vae_path}").returncode == 0
    assert "demonstration" not in kit.manifest(clone / "latents")
    real = kit.digests(clone / "latents")
    assert real != before
    assert make(flags="--size 16").returncode == 0
    assert kit.digests(clone / "latents") == real


@pytest.mark.parametrize("fault", ["none", "offline", "refused", "no weights", "no network"])
def test_the_stand_in_is_named_only_when_the_default_model_cannot_be_had(
    tmp_path, source, encode, hub, vae_path, monkeypatch, capfd, fault
):
    serve_vae(hub, vae_path, without=".safetensors" if fault == "no weights" else "")
    hub.gated = fault == "refused"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", fault == "offline")
    if fault == "no network":
        closed = f"http://127.0.0.1:{kit.free_port()}"
        for name, value in hub.client_settings(tmp_path).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value.replace(hub.url, closed))
        monkeypatch.setattr("huggingface_hub.utils._http.time", type("NoPause", (), {"sleep": lambda _: None}))
    monkeypatch.setattr(stand_in, "DEFAULT_MODEL", "own/name")
    monkeypatch.setattr(stand_in, "write_stand_in", lambda folder: None)
    monkeypatch.setattr(stand_in, "OUT", tmp_path / "demonstration")
    stand_in.main(["--out", str(tmp_path / "out"), "--vae", "own/name", "--size", "32"])
    flags = f"--set vae.model={stand_in.FOLDER} --out {stand_in.OUT}\n"
    assert capfd.readouterr().out == ("" if fault == "none" else flags)
    stand_in.main(["--out", str(tmp_path / "out"), "--vae", "some/other"])
    assert capfd.readouterr().out == ""
    if fault != "none":
        with pytest.raises(UsageError, match=FIXES):
            encode(source, {"vae.model": "own/name"}, tmp_path / "out")
        assert not (tmp_path / "out").exists()


def test_a_demonstration_says_what_it_is_wherever_it_is_read(demonstration, cli, encode):
    assert kit.manifest(demonstration)["models"]["latent"]["stand_in"]
    assert "only a demonstration" in cli("inspect", demonstration).out
    assert "demonstration" in json.loads(cli("inspect", demonstration, "--json").out)
    with pytest.warns(UserWarning, match="do not train"):
        wdsprep.Loader(demonstration, 2)
    assert "demonstration" in kit.manifest(encode(demonstration, recipe=None))


def test_real_latents_are_never_mixed_into_a_demonstration(source, demonstration, encode):
    before = kit.digests(demonstration)
    with pytest.raises(UsageError, match="another --out"):
        encode(source, out=demonstration)
    assert kit.digests(demonstration) == before
