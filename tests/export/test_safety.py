import os
import tracemalloc
import zipfile

import kit
import numpy as np
import pytest
import torch
from made_up import write_dataset

import wdsprep
from wdsprep.export.sinks import zip_sink


@pytest.fixture
def source(tmp_path):
    return kit.write_tars(tmp_path / "in", 2, 3)


@pytest.mark.parametrize(
    ("fields", "format", "change"),
    [
        ({}, "npz", "text.NAME.outputs=tokens"),
        ({}, "features", "vision.NAME.outputs=patches"),
        ({}, "edm2", "vae.latent=moments"),
        ({"vae.latent": "moments"}, "pt", "vae.latent=sample"),
        ({"vae.latent": "moments"}, "repa", "image.keep=png"),
        ({"vae": "none"}, "pt", "vae.model"),
        ({"image.buckets": ["32x32", "16x32"]}, "pt", "image.buckets=false"),
        ({}, "tfrecord", "choose one of npz"),
    ],
)
def test_an_unsuitable_dataset_is_told_what_to_change(tmp_path, source, encode, cli, fields, format, change):
    kit.write_tar(source / "tall.tar", {"a.jpg": kit.jpeg(0, (20, 40))})
    assert change in cli("export", encode(source, fields), "--format", format, "--out", tmp_path / "x", status=2).err
    assert not (tmp_path / "x").exists()


def test_only_its_own_unchanged_files_are_replaced(tmp_path, source, encode, cli):
    first, second, target = encode(source), encode(source, {"seed": 1}), tmp_path / "x/shard_00000.pt"
    notes = kit.write(tmp_path / "x/notes.txt", "mine")
    for _ in range(2):
        cli("export", first, "--format", "pt", "--out", target.parent)
    exported = target.read_bytes()
    cli("export", second, "--format", "pt", "--out", target.parent, status=2)
    assert target.read_bytes() == exported
    kit.write(target, "edited")
    cli("export", first, "--format", "pt", "--out", target.parent, status=2)
    assert (target.read_text(), notes.read_text()) == ("edited", "mine")

    moments = encode(source, {"vae.latent": "moments", "vae.input_range": "unit"})
    for _ in range(2):
        cli("export", moments, "--format", "edm2", "--out", tmp_path / "ours.zip")
    with zipfile.ZipFile(tmp_path / "ours.zip", "a") as archive:
        archive.writestr("notes.txt", "mine")
    cli("export", moments, "--format", "edm2", "--out", tmp_path / "ours.zip", status=2)
    assert zipfile.ZipFile(tmp_path / "ours.zip").read("notes.txt") == b"mine"
    cli("export", moments, "--format", "edm2", "--out", kit.write(tmp_path / "theirs.zip", "mine"), status=2)
    assert (tmp_path / "theirs.zip").read_text() == "mine"


def test_choices_that_do_not_fit_the_format_are_pointed_out(tmp_path, source, encode, cli):
    out = encode(source, {"vae.input_range": "unit"})
    assert "vae.input_range" in cli("export", out, "--format", "pt", "--out", tmp_path / "x").err
    assert "cannot be a zip" in cli("export", out, "--format", "pt", "--out", tmp_path / "x.zip", status=2).err
    flags = "--format", "features", "--encoder", "latent", "--out", tmp_path / "y"
    assert "the vision encoders are none" in cli("export", out, *flags, status=2).err


@pytest.mark.parametrize("damage", ["is missing", "checksum"])
def test_a_failure_halfway_leaves_nothing(tmp_path, cli, monkeypatch, damage):
    monkeypatch.setattr("wdsprep.export.arrays._PT_SAMPLES", 2)
    out = write_dataset(tmp_path / "out", [3, 3], recipe={"image": {}, "vae": {"normalize": True}})
    data = bytearray((shard := out / "shard-000001.tar").read_bytes())
    shard.unlink()
    if damage == "checksum":
        data[641] ^= 1
        shard.write_bytes(data)
    error = cli("export", out, "--format", "pt", "--out", tmp_path / "x", status=1).err
    assert "shard-000001.tar" in error
    assert damage in error
    assert list((tmp_path / "x").iterdir()) == []


def test_an_export_syncs_its_own_files_and_no_others(tmp_path, source, encode, cli, monkeypatch):
    out, synced = encode(source, {"vae.latent": "moments", "vae.input_range": "unit"}), set()
    monkeypatch.delattr(os, "sync")
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    cli("export", out, "--format", "edm2", "--out", tmp_path / "x")
    assert synced == {path.stat().st_ino for path in (tmp_path / "x").rglob("*.[nj]*")}
    assert len(synced) == 7


def test_a_zips_directory_takes_no_memory_as_it_would_with_zipfile(tmp_path):
    def peak(put, count=5000):
        tracemalloc.start()
        try:
            for number in range(count):
                put(f"{number:08d}.npy")
            return tracemalloc.get_traced_memory()[1] / count
        finally:
            tracemalloc.stop()

    with zipfile.ZipFile(tmp_path / "theirs.zip", "w") as theirs:
        assert peak(lambda name: theirs.writestr(name, b"x")) > 300
    with zip_sink(tmp_path / "ours.zip", lambda size: b"") as put:
        assert peak(lambda name: put(name, [b"x"])) < 10
    with zipfile.ZipFile(tmp_path / "ours.zip") as ours:
        assert (ours.namelist(), ours.testzip()) == (theirs.namelist(), None)


def test_the_fixed_range_mapping():
    latents = np.array([-99, -20, -0.01, 0, 19.99, 20, 99], np.float16)
    codes = wdsprep.to_fixed_uint8(latents)
    np.testing.assert_array_equal(codes, np.array([0, 0, 127, 127, 254, 255, 255], np.uint8), strict=True)
    np.testing.assert_array_equal(
        wdsprep.from_fixed_uint8(codes), (codes / 255 * 40 - 20).astype(np.float16), strict=True
    )
    assert torch.equal(wdsprep.to_fixed_uint8(torch.from_numpy(latents)), torch.from_numpy(codes))


@pytest.mark.slow
def test_wandb_gets_settings_and_progress_but_no_token(tmp_path, source):
    arguments = (
        f"pipe:TOKEN=s3cret cat {source}/000.tar",
        "--out",
        tmp_path / "out",
        "--vae",
        "none",
        "--wandb",
        "trial",
    )
    places = {f"WANDB_{name}": str(tmp_path / "w") for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")}
    (tmp_path / "w").mkdir()
    kit.finish(kit.start(*arguments, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", **places))
    (log,) = (tmp_path / "w").glob("wandb/offline-run-*/*.wandb")
    assert all(word in log.read_bytes() for word in (b"trial", b"images_per_second", b"bicubic"))
    assert b"s3cret" not in kit.everything_in(tmp_path / "w")
