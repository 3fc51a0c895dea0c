"""What `--model` fills in for each published video pipeline, from the entries of its configs that decide it."""

import json

import kit
import numpy as np
import pytest
from safetensors.numpy import save_file

from wdsprep.deriving.recipe import resolve_recipe
from wdsprep.errors import UsageError
from wdsprep.media.video.spec import VideoSpec
from wdsprep.recipe.loading import load_recipe
from wdsprep.recipe.pipeline_defaults import as_video_dataset, with_pipeline_defaults
from wdsprep.recipe.video_defaults import takes_clips

WAN_VAE = {"_class_name": "AutoencoderKLWan", "dim_mult": [1, 2, 4, 4], "z_dim": 16}
WAN_VAE |= {"temperal_downsample": [False, True, True]}
WAN_5B_VAE = WAN_VAE | {"patch_size": 2, "in_channels": 12, "z_dim": 48, "is_residual": True}
HUNYUAN_VAE = {"_class_name": "AutoencoderKLHunyuanVideo15", "latent_channels": 32, "scaling_factor": 1.03682}
HUNYUAN_VAE |= {"spatial_compression_ratio": 16, "temporal_compression_ratio": 4}
COG_VAE = {"_class_name": "AutoencoderKLCogVideoX", "latent_channels": 16, "block_out_channels": [128, 256, 256, 512]}
COG_VAE |= {"temporal_compression_ratio": 4}
# That of 0.9.0 is older than the entries that name the kinds of its blocks.
LTX_VAE = {"_class_name": "AutoencoderKLLTXVideo", "latent_channels": 128, "block_out_channels": [128, 256, 512, 512]}
LTX_VAE |= {"spatio_temporal_scaling": [True] * 3 + [False], "patch_size": 4, "patch_size_t": 1, "encoder_causal": True}
LTX_095_VAE = LTX_VAE | {
    "block_out_channels": [128, 256, 512, 1024, 2048],
    "spatio_temporal_scaling": [True] * 4,
    "down_block_types": ["LTXVideo095DownBlock3D"] * 4,
    "downsample_type": ["spatial", "temporal", "spatiotemporal", "spatiotemporal"],
}
WAN = {"patch_size": [1, 2, 2], "image_dim": None}
COG = {"patch_size": 2, "sample_width": 90, "sample_height": 60, "sample_frames": 49}
COG_15 = COG | {"patch_size_t": 2, "sample_width": 170, "sample_height": 96, "sample_frames": 81}
COG_15_SQUARE = COG_15 | {"sample_width": 300, "sample_height": 300}
# The pipeline's class, the VAE's config, the denoiser's, and further entries of the index.
PUBLISHED = {
    "Wan 2.1": ("WanPipeline", WAN_VAE, WAN, {}),
    "Wan 2.1 I2V": ("WanImageToVideoPipeline", WAN_VAE, WAN | {"image_dim": 1280}, {}),
    "Wan 2.1 FLF2V": ("WanImageToVideoPipeline", WAN_VAE, WAN | {"image_dim": 1280, "pos_embed_seq_len": 514}, {}),
    "Wan 2.2 I2V": ("WanImageToVideoPipeline", WAN_VAE, WAN, {"image_encoder": [None, None]}),
    "Wan 2.2 5B": ("WanPipeline", WAN_5B_VAE, WAN, {"expand_timesteps": True}),
    "Wan 2.2 5B, saved for I2V": ("WanImageToVideoPipeline", WAN_5B_VAE, WAN, {"expand_timesteps": True}),
    "Hunyuan 480p": ("HunyuanVideo15Pipeline", HUNYUAN_VAE, {"target_size": 640}, {}),
    "Hunyuan 720p I2V": ("HunyuanVideo15ImageToVideoPipeline", HUNYUAN_VAE, {"target_size": 960}, {}),
    "CogVideoX": ("CogVideoXPipeline", COG_VAE, COG, {}),
    "CogVideoX I2V": ("CogVideoXImageToVideoPipeline", COG_VAE, COG | {"use_learned_positional_embeddings": True}, {}),
    "CogVideoX 1.5": ("CogVideoXPipeline", COG_VAE, COG_15, {}),
    "CogVideoX 1.5, as first converted": ("CogVideoXPipeline", COG_VAE, COG_15_SQUARE, {}),
    "CogVideoX 1.5 I2V": ("CogVideoXImageToVideoPipeline", COG_VAE, COG_15_SQUARE, {}),
    "LTX 0.9.0": ("LTXPipeline", LTX_VAE, {"patch_size": 1}, {}),
    "LTX 0.9.7": ("LTXConditionPipeline", LTX_095_VAE, {"patch_size": 1}, {}),
    "Qwen-Image": ("QwenImagePipeline", WAN_VAE | {"_class_name": "AutoencoderKLQwenImage"}, {}, {}),
}  # fmt: skip


def once_videos_are_found(recipe):
    return recipe if recipe.video else as_video_dataset(recipe, VideoSpec())


@pytest.fixture
def recipe_for(tmp_path):
    def resolve(model, fields=None, kind=None):
        own_kind, vae, denoiser, more = PUBLISHED[model]
        index = {"_class_name": kind or own_kind, "transformer": ["diffusers", "Any"], **more}
        files = {"model_index.json": index, "vae/config.json": vae, "transformer/config.json": denoiser}
        folder = kit.write_files(tmp_path / model, {name: json.dumps(config) for name, config in files.items()})
        statistics = dict.fromkeys(("latents_mean", "latents_std"), np.ones(128))  # LTX's lie among its weights
        save_file(statistics, folder / "vae/diffusion_pytorch_model.safetensors")
        return resolve_recipe(None, ({"model": folder} | (fields or {})).items())

    return resolve


@pytest.mark.parametrize(
    ("model", "fps", "longest", "size", "has_buckets", "latent", "first_latent", "has_states"),
    [
        ("Wan 2.1", 16, 81, (832, 480), True, "sample", None, False),
        ("Wan 2.1 I2V", 16, 81, (832, 480), True, "sample", "padded", True),
        ("Wan 2.2 I2V", 16, 81, (832, 480), True, "sample", "padded", False),
        ("Wan 2.2 5B", 24, 121, (1280, 704), True, "mean", None, False),
        ("Wan 2.2 5B, saved for I2V", 24, 121, (1280, 704), True, "mean", None, False),
        ("Hunyuan 480p", 24, 121, (848, 480), True, "sample", None, False),
        ("Hunyuan 720p I2V", 24, 121, (1280, 720), True, "mean", None, True),
        ("CogVideoX", 8, 49, (720, 480), False, "sample", None, False),
        ("CogVideoX I2V", 8, 49, (720, 480), False, "sample", "alone", False),
        ("CogVideoX 1.5", 16, 81, (1360, 768), False, "sample", None, False),
        ("CogVideoX 1.5, as first converted", 16, 81, (1360, 768), False, "sample", None, False),
        ("CogVideoX 1.5 I2V", 16, 81, (1360, 768), True, "sample", "alone", False),
        ("LTX 0.9.0", "native", 161, (704, 512), True, "sample", None, False),
        ("LTX 0.9.7", "native", 161, (704, 512), True, "sample", None, False),
    ],
)
def test_the_defaults(recipe_for, model, fps, longest, size, has_buckets, latent, first_latent, has_states):
    assert takes_clips(recipe_for(model))
    recipe = once_videos_are_found(recipe_for(model))
    assert (recipe.video.fps, recipe.video.longest, recipe.image.size) == (fps, longest, size)
    assert (len(recipe.image.sizes) > 1, recipe.vae.latent) == (has_buckets, latent)
    assert (recipe.first_latent, bool(recipe.first_hidden)) == (first_latent, has_states)
    stored = load_recipe(recipe.model_dump(mode="json"))
    assert recipe == recipe_for(model, {"video": True}) == with_pipeline_defaults(stored)
    assert recipe == as_video_dataset(recipe_for(model), stored.video)  # as when the job goes on
    assert recipe.image.output_size(size) == size


@pytest.mark.parametrize(
    ("fields", "of_clips", "of_stills"),
    [
        ({"image.size": "1280x720"}, (1280, 720), (1248, 720)),
        ({"image.size": "1280x720", "image.buckets.step": 64}, (1280, 704), (1280, 704)),
        ({"image.size": "1280x720", "image.buckets.step": 48}, (1248, 720), (1248, 720)),  # the default for stills
        ({"image.size": 500}, (672, 368), (672, 368)),
    ],
)
def test_a_wide_video_gets_the_size_itself_and_stills_keep_their_buckets(recipe_for, fields, of_clips, of_stills):
    stills = recipe_for("Wan 2.1", fields)
    assert once_videos_are_found(stills) == recipe_for("Wan 2.1", fields | {"video": True})
    assert once_videos_are_found(stills).image.output_size((1920, 1080)) == of_clips
    assert stills.image.output_size((1920, 1080)) == of_stills


def test_a_wide_video_gets_each_of_several_sizes_itself(recipe_for):
    fields = {"image.size": "832x480,1280x720"}
    found = once_videos_are_found(recipe_for("Wan 2.1", fields))
    assert found == recipe_for("Wan 2.1", fields | {"video": True})
    assert [view.spec.output_size((1920, 1080)) for view in found.all_views().values()] == [(832, 480), (1280, 720)]


def test_stills_under_a_video_pipeline_keep_their_recipe(recipe_for):
    recipe = recipe_for("Wan 2.2 5B")
    assert (recipe.video, recipe.vae.latent, recipe.first_latent) == (None, "sample", None)


def test_what_the_user_has_set_stays(recipe_for):
    fields = {"video.frames": "9,5", "video.fps": "native", "first_hidden": "none", "first_latent": "none"}
    recipe = recipe_for("Wan 2.1 I2V", fields)
    assert (recipe.video.frames, recipe.video.rate) == ((5, 9), None)
    assert [entry.name for entry in recipe.encoder_entries()] == ["latent", "prompt"]


@pytest.mark.parametrize("latent", ["sample", "moments"])
def test_the_first_frames_mean_is_stored_where_no_slice_has_it(recipe_for, latent):
    recipe = once_videos_are_found(recipe_for("Wan 2.2 5B", {"vae.latent": latent}))
    assert (recipe.vae.latent, recipe.first_latent) == (latent, "mean")


def test_another_pipeline_on_top_of_a_recipe_says_what_it_needs(recipe_for):
    stored = recipe_for("Wan 2.1 I2V").model_dump(mode="json")
    recipe = resolve_recipe(stored, [("model", recipe_for("Wan 2.1").model)])
    assert (recipe.first_latent, recipe.first_hidden) == (None, None)


@pytest.mark.parametrize(
    ("model", "fields", "words"),
    [
        ("Qwen-Image", {"video.frames": 17}, "Qwen-Image pipeline, which makes pictures"),
        ("Wan 2.1 FLF2V", {}, "Wan first-last-frame pipeline"),
        ("Wan 2.1 I2V", {"video": "none"}, "from its first frame"),
        ("Wan 2.1", {"video": True, "image.keep": True}, "leave image.keep out"),
        ("Wan 2.1", {"video": True, "views.small.store": "pixels"}, "leave views.small.store out"),
        ("Wan 2.1", {"first_latent": "padded"}, "`video` is off"),
        ("CogVideoX I2V", {"image.size": 512}, "takes only 720x480"),
        ("CogVideoX 1.5", {"image.size": "768x1360"}, "up to 1360 by 768"),
    ],
)
def test_refusals(recipe_for, model, fields, words):
    with pytest.raises(UsageError, match=words):
        recipe_for(model, fields)


@pytest.mark.parametrize(
    "kind", ["HunyuanVideoPipeline", "LTX2Pipeline", "WanVACEPipeline", "WanAnimatePipeline", "MochiPipeline"]
)
def test_other_video_pipelines_are_refused_by_name(recipe_for, kind):
    with pytest.raises(UsageError, match=f"is a {kind}, and wdsprep does not know"):
        recipe_for("Wan 2.1", kind=kind)
