"""The editing pipelines, which are called as a user would call them to edit a picture."""

import inspect
from unittest import mock

import kit
import pipelines
import pytest
import torch
from PIL import Image, ImageOps

from wdsprep import UsageError

CAPTIONS = ["make it red", "", "把猫换成狗, " * 20 + "好"]
FIELDS = {"image.size": 64, "image.buckets": None, "views.control.file": "source.png", "image.flip": True}


class Reached(Exception):
    pass


def denoiser_inputs(pipeline, caption, picture):
    """The pipelines would scale the picture to a million pixels. Here they scale it to its own size."""
    module, options = inspect.getmodule(pipeline), {"max_area": 64 * 64, "_auto_resize": False}
    sides = getattr(module, "calculate_dimensions", None)
    if sides:
        options = {"true_cfg_scale": 1.0}

    def small_sides(area, ratio):
        return sides(64 * 64 if area == 1024 * 1024 else area, ratio)

    def stop(**arguments):
        raise Reached(arguments)

    with (
        mock.patch.object(module, "calculate_dimensions", small_sides, create=True),
        mock.patch.object(pipeline.transformer, "forward", stop),
        pytest.raises(Reached) as reached,
    ):
        pipeline(image=picture, prompt=caption, height=64, width=64, num_inference_steps=2, **options)
    return reached.value.args[0]


@pytest.fixture
def source(tmp_path):
    files = {}
    for n, caption in enumerate(CAPTIONS):
        files[f"{n}.target.png"] = kit.saved(kit.picture(n, (64, 64)), "PNG")
        files[f"{n}.source.png"] = kit.saved(kit.picture(n + 10, (64, 64)), "PNG")
        files[f"{n}.txt"] = caption
    return kit.write_files(tmp_path / "in", files)


@pytest.mark.parametrize("family", pipelines.EDITORS)
@pytest.mark.slow
def test_an_editing_pair_is_what_the_pipeline_feeds_its_denoiser(tmp_path, encode, cli, source, family):
    pipeline = pipelines.build(family)
    pipeline.save_pretrained(tmp_path / "pipeline")
    out = encode(source, FIELDS | {"model": tmp_path / "pipeline"}, recipe=None)
    samples = kit.samples(out)
    assert len(samples) == len(CAPTIONS)
    for sample in samples:
        picture = Image.open(source / f"{CAPTIONS.index(sample['txt'])}.source.png")
        for suffix, seen in (("", picture), ("_flip", ImageOps.mirror(picture))):
            given = denoiser_inputs(pipeline, sample["txt"], seen)
            hidden = sample.get(f"prompt_hidden{suffix}", sample["prompt_hidden"])
            assert kit.distance(hidden, given["encoder_hidden_states"][0]) < 1e-3
            control = torch.from_numpy(sample[f"control_latent{suffix}"]).float()
            tokens = torch.nn.functional.pixel_unshuffle(control, 2).flatten(1).T
            assert kit.distance(tokens, given["hidden_states"][0, -len(tokens) :]) < 1e-3
    if family != "FLUX.1 Kontext":
        assert kit.distance(sample["prompt_hidden"], sample["prompt_hidden_flip"]) > 3e-3  # so the picture does matter
    cli("verify", out, "--deep", "--device", "cpu")


def test_the_text_can_come_in_a_second_pass(tmp_path, encode, source):
    model = {"model": pipelines.saved(tmp_path / "pipeline", "Qwen-Image-Edit")}
    at_once = kit.samples(encode(source, FIELDS | model, recipe=None))
    later = kit.samples(encode(encode(source, FIELDS | model | {"prompt": "none"}, recipe=None), model, recipe=None))
    for ours, exact in zip(later, at_once, strict=True):
        assert ours.keys() == exact.keys()
        assert kit.distance(ours["prompt_hidden_flip"], exact["prompt_hidden_flip"]) < 1e-3


def test_an_encoder_that_sees_a_picture_needs_one(tmp_path, encode, source):
    with pytest.raises(UsageError, match=r"sees the picture that is to be edited.*views\.control\.file"):
        encode(source, {"model": pipelines.saved(tmp_path / "pipeline", "Qwen-Image-Edit")}, recipe=None)
