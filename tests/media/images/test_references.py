"""The crops that follow an editing pipeline, against the pixels that it hands to its VAE."""

import random
from unittest import mock

import editing
import numpy as np
import pipelines
import pytest
import torch
from PIL import Image

from wdsprep.errors import Rejected
from wdsprep.media.images.geometry import choose_crop
from wdsprep.media.images.resize import apply_crop
from wdsprep.media.images.spec import ImageSpec

# For each crop: a family that has it, and the method that is given the pixels.
PIPELINES = {
    "qwen": ("Qwen-Image-Edit Plus", "prepare_latents"),
    "kontext": ("FLUX.1 Kontext", "prepare_latents"),
    "flux2": ("FLUX.2 Klein", "prepare_image_latents"),
}


def pixels_for_the_vae(pipeline, method, picture):
    def stop(*positional, **named):
        raise editing.Reached(positional[0] if positional else named["images"])

    text = (torch.zeros(1, 1, 1),) * (3 if hasattr(pipeline, "tokenizer_2") else 2)
    with (
        mock.patch.object(pipeline, "encode_prompt", return_value=text),
        mock.patch.object(pipeline, method, stop),
        pytest.raises(editing.Reached) as reached,
    ):
        pipeline(image=picture, prompt="", height=64, width=64)
    signed = reached.value.args[0][0].squeeze()
    return ((signed + 1) * 127.5).round().byte().permute(1, 2, 0).numpy()


@pytest.mark.parametrize("crop", PIPELINES)
def test_a_crop_gives_its_pipelines_very_pixels(crop):
    family, method = PIPELINES[crop]
    pipeline, spec, rng = pipelines.build(family), ImageSpec(size=1024, crop=crop), random.Random(crop)
    drawn = [(rng.randint(250, 1800), rng.randint(250, 1800)) for _ in range(8)]
    for size in [(1024, 1024), (64, 500), (1500, 1499), *drawn]:
        pixels = np.random.default_rng(size).integers(0, 256, (*size[::-1], 3), np.uint8)
        exact = pixels_for_the_vae(pipeline, method, Image.fromarray(pixels))
        assert np.array_equal(apply_crop(pixels, choose_crop(spec, size), "lanczos", exact=False), exact), size


@pytest.mark.parametrize(("crop", "size"), [("flux2", (15, 90)), ("qwen", (2, 900)), ("kontext", (900, 2))])
def test_a_sliver_is_skipped(crop, size):
    with pytest.raises(Rejected, match="too narrow"):
        choose_crop(ImageSpec(size=1024, crop=crop), size)
