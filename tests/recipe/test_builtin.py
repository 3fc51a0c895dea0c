"""The built-in recipes against the prompt encoding of diffusers' own pipelines."""

import re
from types import SimpleNamespace

import diffusers as df
import kit
import models
import numpy as np
import pytest
import torch
import transformers as tf

from wdsprep.commands.recipes import declared_arrays
from wdsprep.recipe.loading import BUILT_IN, load_recipe

PROMPTS = ["a cat", "wow!!", "many words " * 60]


def parts(recipe):
    """In the pipelines' own order: the model and its tokenizer."""
    first, second = models.clip_tokenizer(), models.clip_tokenizer("!")
    return {
        "sd15": lambda: [(models.clip_text(), first)],
        "sdxl": lambda: [(models.clip_text(), first), (models.clip_text(True, 1), second)],
        "sd3": lambda: [
            (models.clip_text(True), first),
            (models.clip_text(True, 1), second),
            (models.t5(), models.t5_tokenizer()),
        ],
        "flux": lambda: [(models.clip_text(), first), (models.t5(), models.t5_tokenizer())],
    }[recipe]()


def reference(recipe, named):
    common = {"vae": kit.small_vae(), "scheduler": df.FlowMatchEulerDiscreteScheduler(), **named}
    unet = df.UNet2DConditionModel(
        block_out_channels=(32,), down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"]
    )
    guidance = {"device": "cpu", "num_images_per_prompt": 1, "do_classifier_free_guidance": False}
    if recipe == "sd15":
        extras = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        return df.StableDiffusionPipeline(unet=unet, **extras, **common).encode_prompt(PROMPTS, **guidance)[0], None
    if recipe == "sdxl":
        return df.StableDiffusionXLPipeline(unet=unet, **common).encode_prompt(PROMPTS, **guidance)[::2]
    if recipe == "sd3":
        return df.StableDiffusion3Pipeline(transformer=None, **common).encode_prompt(PROMPTS, None, None, **guidance)[
            ::2
        ]
    return df.FluxPipeline(transformer=None, **common).encode_prompt(PROMPTS, device="cpu")[:2]


@pytest.mark.parametrize("recipe", ["sd15", "sdxl", "sd3", "flux"])
@torch.no_grad()
def test_text_matches_the_pipeline(tmp_path, encode, recipe):
    named, root = {}, models.save(tmp_path / "pipeline/vae", kit.small_vae()).parent
    for suffix, (model, tokenizer) in zip(["", "_2", "_3"], parts(recipe), strict=False):
        named |= {f"text_encoder{suffix}": model, f"tokenizer{suffix}": tokenizer}
    for name, part in named.items():
        models.save(root / name, part)
    fields = {"vae.model": root, "image.size": 64}
    for name in load_recipe(recipe).text:
        fields |= {f"text.{name}.model": root, f"text.{name}.store": "float32"}
    fields |= {"text.t5.outputs": "tokens,hidden"} if recipe in ("sd3", "flux") else {}
    files = {n: x for i, text in enumerate(PROMPTS) for n, x in ((f"{i}.jpg", kit.jpeg(i)), (f"{i}.txt", text))}
    out = encode(kit.write_tar(tmp_path / "a.tar", files), fields, recipe=recipe)
    ours = SimpleNamespace(**{name: kit.stack(out, name) for name in kit.manifest(out)["columns"] if "_" in name})

    hidden, pooled = reference(recipe, named)
    clips = np.concatenate([ours.clip_l_hidden, ours.clip_g_hidden], -1) if recipe in ("sdxl", "sd3") else None
    mine = {
        "sd15": lambda: (ours.clip_hidden, None),
        "sdxl": lambda: (clips, ours.clip_g_pooled),
        "sd3": lambda: (
            np.concatenate([clips, ours.t5_hidden], 1),
            np.concatenate([ours.clip_l_pooled, ours.clip_g_pooled], -1),
        ),
        "flux": lambda: (ours.t5_hidden, ours.clip_pooled),
    }[recipe]()
    assert kit.distance(mine[0], hidden) < 1e-4
    assert pooled is None or kit.distance(mine[1], pooled) < 1e-4


# The published models' widths, by recipe and encoder.
WIDTHS = {"clip": 768, "clip_l": 768, "clip_g": 1280}


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_header_lists_the_arrays_that_the_recipe_makes(tmp_path, name):
    recipe = load_recipe(name)
    changes = [("image.buckets", False), ("image.as_is", [])]
    if recipe.vae:
        kit.small_vae(latent_channels=16 if name in ("sd3", "flux") else 4).save_config(tmp_path / "vae")
        changes.append(("vae.model", tmp_path / "vae"))
    for key, spec in recipe.text.items():
        width = 512 if "vit-base" in spec.model else WIDTHS.get(key, 8)
        config = tf.CLIPTextConfig(hidden_size=width, projection_dim=width) if key != "t5" else tf.T5Config()
        changes.append((f"text.{key}.model", models.save(tmp_path / key, config, models.t5_tokenizer())))
    for key in recipe.vision:
        changes.append((f"vision.{key}.model", models.save(tmp_path / key, tf.Dinov2Config(patch_size=14))))
    columns = {c.name: (c.dtype, c.shape) for encoder in load_recipe(name, changes).bind() for c in encoder.columns()}
    assert {key: array[:2] for key, array in declared_arrays(BUILT_IN[name].read_text()).items()} == columns


def test_a_printed_recipe_is_the_recipe(tmp_path, cli):
    assert re.search(r"^dit +32.8 kB a sample", cli("recipes").out, re.MULTILINE)
    assert load_recipe(kit.write(tmp_path / "r.yaml", cli("recipes", "sd3").out)) == load_recipe("sd3")
