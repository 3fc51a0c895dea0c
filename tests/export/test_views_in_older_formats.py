"""The older scripts' formats take the main view and the first caption, whatever else a dataset holds."""

import os

import h5py
import kit
import models
import numpy as np
import pytest
import torch
from faceted import write_faceted
from PIL import Image

import wdsprep

ONE_SIZE = {"image.buckets": False, "image.keep": "png", "vae.store": "float16"}


@pytest.fixture(autouse=True)
def no_sync(monkeypatch):
    """It would wait for every other process's writes."""
    monkeypatch.setattr(os, "sync", lambda: None)


@pytest.fixture(scope="module")
def sampled(tmp_path_factory, vae_path):
    return write_faceted(tmp_path_factory.mktemp("sampled"), vae_path, ONE_SIZE | {"vae.latent": "sample"})


@pytest.fixture
def export(cli, tmp_path):
    def run(dataset, format, *flags):
        said = cli("export", dataset, "--format", format, "--out", tmp_path / format, *flags).err
        assert "leaves out the view hi, " in said
        assert "the view ref, all captions but the first" in said
        return tmp_path / format

    return run


def test_latents_with_text(sampled, export):
    latents, equal = kit.stack(sampled), np.testing.assert_array_equal
    files = [np.load(path) for path in sorted(export(sampled, "npz", "--encoder", "u").glob("*.npz"))]
    equal(np.concatenate([file["latents"] for file in files]), latents)
    equal(np.concatenate([file["tokens"] for file in files]), kit.stack(sampled, "u_tokens"))

    saved = torch.load(export(sampled, "pt") / "shard_00000.pt")
    equal(saved["latents"], latents)
    assert saved["captions"] == kit.captions(sampled)

    folder = export(sampled, "npy")
    for name, column in {"latents": "latent", "text_seq": "u_hidden", "text_pool": "u_pooled"}.items():
        equal(np.load(folder / f"{name}.npy"), kit.stack(sampled, column))
    equal(np.load(folder / "null_pool.npy")[0], wdsprep.Dataset(sampled).empty_caption()["u_pooled"])

    folder = export(sampled, "hdf5")
    for name, column in {"image_latents": "latent", "text_encodings": "u_pooled"}.items():
        with h5py.File(folder / f"{name}.hdf5") as file:
            equal(file[name][:], kit.stack(sampled, column))


@pytest.mark.parametrize(("format", "input_range"), [("edm2", "unit"), ("repa", "signed")])
def test_moments_features_and_images(tmp_path, vae_path, export, format, input_range):
    vision = {"vision.v": models.fields_for("dino", tmp_path / "dino")["vision.v"]}
    fields = ONE_SIZE | vision | {"vae.input_range": input_range, "vae.normalize": False, "text": "none"}
    dataset = write_faceted(tmp_path, vae_path, fields)
    folder = export(dataset, format)
    np.testing.assert_array_equal([np.load(x) for x in sorted(folder.rglob("*.npy"))], kit.stack(dataset))
    if format == "repa":
        images = [np.asarray(Image.open(path)) for path in sorted(folder.rglob("*.png"))]
        np.testing.assert_array_equal(images, kit.stack(dataset, "png"))
    features = [np.load(path)[0] for path in sorted(export(dataset, "features").rglob("*.npy"))]
    np.testing.assert_array_equal(features, kit.stack(dataset, "v_patches"))
