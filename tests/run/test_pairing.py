"""Each image's colour and each caption spell the sample's id, so that a column in the wrong place shows."""

import json

import kit
import models
import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image

SHAPES = [(60, 30), (30, 60), (40, 40), (61, 30)]


def image(number, size):
    """Green and blue are flat and spell the number. Red has texture, so that a missing flip shows."""
    flat = [Image.new("L", size, level) for level in (number * 5, 255 - number * 5)]
    return Image.merge("RGB", [kit.picture(number, size).getchannel(0), *flat])


@pytest.fixture(scope="module")
def setting(tmp_path_factory):
    root = tmp_path_factory.mktemp("pairing")
    for part in range(3):
        files = {}
        for n in range(part * 16, part * 16 + 16):
            data = kit.saved(image(n, (5, 5) if n % 11 == 3 else SHAPES[n % 7 % 4]), "PNG")
            files |= {f"{n}.png": data[:50] if n % 5 == 4 else data, f"{n}.txt": f"id {n}" + " x" * (n % 4)}
            files |= {f"{n}.cls": str(n), f"{n}.json": json.dumps({"url": f"u{n}"})}
        kit.write_tar(root / "in" / f"{part}.tar", files)
    torch.manual_seed(0)
    vision = models.shaken(tf.ViTModel(tf.ViTConfig(**models.TINY, image_size=16, patch_size=8)))
    fields = {
        "image": {"size": 16, "buckets": ["32x16", "16x32", "16x16"], "keep": True, "flip": True, "crop": "random"},
        "filter.min_side": 10,
        "vae.latent": "mean",
        "vae.store": "float32",
        "text.t": {
            "model": str(models.save(root / "t", models.t5(), models.t5_tokenizer())),
            "padding": "trim",
            "store": "float32",
        },
        "vision.v": {"model": str(models.save(root / "v", vision)), "store": "float32"},
    }
    return root / "in", fields, vision


@pytest.mark.parametrize(("batch_size", "workers"), [(1, 1), (3, 2), (64, 7)])
@torch.no_grad()
def test_no_column_is_paired_with_another_sample(setting, encode, batch_size, workers):
    source, fields, vision = setting
    vae, t5 = kit.small_vae(), models.t5()
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    stored = kit.samples(encode(source, fields, batch_size=batch_size, workers=workers))
    assert sorted(s["cls"] for s in stored) == [n for n in range(48) if n % 5 != 4 and n % 11 != 3]
    for sample in stored:
        n, info = sample["cls"], sample["json"]
        assert (sample["txt"].split()[1], info["url"], info["source_key"]) == (str(n), f"u{n}", str(n))
        assert (info["width"], info["height"]) == SHAPES[n % 7 % 4]
        assert info["size"] == {60: [32, 16], 61: [32, 16], 30: [16, 32], 40: [16, 16]}[info["width"]]
        assert (sample["png"][..., 1:] == (n * 5, 255 - n * 5)).all()
        ids = models.t5_tokenizer()(sample["txt"], return_tensors="pt").input_ids
        np.testing.assert_array_equal(sample["t_tokens"], ids[0])
        assert kit.distance(sample["t_hidden"], t5(ids).last_hidden_state[0]) < 1e-4
        for flip, x in (("", kit.signed(sample["png"])), ("_flip", kit.signed(sample["png"]).flip(3))):
            patches = vision(((x + 1) / 2 - mean) / std, interpolate_pos_encoding=True).last_hidden_state
            assert kit.distance(sample[f"latent{flip}"], vae.encode(x).latent_dist.mean[0] * 0.18215) < 1e-4
            assert kit.distance(sample[f"v_patches{flip}"], patches[0, 1:]) < 1e-4


def test_a_limit_with_buckets_takes_the_first_samples_of_the_source(setting, encode):
    stored = kit.samples(encode(setting[0], {"image": setting[1]["image"], "filter.min_side": 10, "limit": 17}))
    assert sorted(s["cls"] for s in stored) == [n for n in range(48) if n % 5 != 4 and n % 11 != 3][:17]


def test_a_random_crop_follows_the_seed(tmp_path, encode):
    source = kit.write_tars(tmp_path / "in", 1, 12)
    boxes = [
        [
            sample["json"]["crop"]
            for sample in kit.samples(encode(source, {"image.crop": "random", "seed": seed}, batch_size=size))
        ]
        for seed, size in ((0, 1), (0, 5), (1, 5))
    ]
    assert boxes[0] == boxes[1] != boxes[2]
    assert len({tuple(box) for box in boxes[0]}) > 2
