"""Energon, MosaicML streaming and LitData read their exports, set up as docs/exports.md shows."""

import os
import pickle
import shutil
import subprocess

import kit
import numpy as np
import pytest
from made_up import assert_same_samples

import wdsprep

PYTHON = kit.ROOT / ".venv/readers/bin/python"
SPLITS = ("train", "val", "test")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON.exists(), reason="`make test-slow` installs the readers")]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(reader, jobs):
    """`jobs` maps a folder and split, as `outside.py` takes them, to the dataset that they must equal."""
    settings = {"HOME": os.getcwd(), "TMPDIR": os.getcwd(), "LITDATA_DISABLE_VERSION_CHECK": "1", "HF_HUB_OFFLINE": "1"}
    command = [PYTHON, kit.ROOT / "tests/export/outside.py", reader, "result", *jobs]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    with open("result", "rb") as file:
        found = pickle.load(file)
    for job, dataset in jobs.items():
        assert_same_samples(found[job], dataset, booleans="bool" if reader == "energon" else "uint8")
    return found


def test_energon(encoded, faceted, split, cli):
    shutil.copytree(encoded, "latents")
    cli("export", faceted, "--format", "energon", "--out", "faceted")
    for dataset, out in (("latents", "linked"), ("latents", "latents"), (split, "linked-split"), (split, split)):
        cli("export", dataset, "--format", "energon", "--out", out)
    jobs = {f"{folder}={name}": split / name for folder in ("split", "linked-split") for name in SPLITS}
    found = read("energon", jobs | {"latents=": encoded, "linked=": encoded, "faceted=": faceted})

    latents = {sample["key"]: sample["latent"] for sample in wdsprep.Dataset(encoded)}
    assert len({batch.shape for _, batch in found["batches"]}) == 3
    for keys, batch in found["batches"]:
        np.testing.assert_array_equal(batch, np.stack([latents[key] for key in keys]), strict=True)


@pytest.mark.parametrize("reader", ["streaming", "litdata"])
def test_mds(reader, encoded, faceted, split, cli, monkeypatch, tmp_path):
    monkeypatch.setattr("wdsprep.export.mds._SHARD_BYTES", 200_000)
    cli("export", encoded, "--format", "mds", "--out", "latents-mds")
    cli("export", split, "--format", "mds", "--out", "split-mds")
    cli("export", faceted, "--format", "mds", "--out", "faceted")
    before = kit.everything_in("latents-mds")
    jobs = {f"{tmp_path}/split-mds={name}": split / name for name in SPLITS}
    read(reader, jobs | {"latents-mds=": encoded, "faceted=": faceted})
    assert kit.everything_in("latents-mds") == before
