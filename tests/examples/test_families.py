"""Each family's function against its pipeline's own call. test_editing_sets.py does that with controls."""

import math
from functools import partial

import diffusers as df
import families
import models
import noising
import pipelines
import pytest
import torch
import training_steps
import video_families

import wdsprep
from wdsprep.encoders.prompt.families import FAMILIES

OWN_UNCONDITIONAL = ("SDXL", "Sana", "Lumina 2")  # their guidance does not use the states of an empty prompt
GUIDED_ABOVE_ZERO = ("Z-Image", "Krea 2")
SHIFTED_BY_TOKENS = ("SD3", "FLUX.1", "Chroma", "Qwen-Image", "Qwen-Image 2.1", "Z-Image", "Krea 2")
# A photo of 240 x 128 is halved, and then loses 12 px on each side.
SIZES = {"height": 64, "width": 96, "original_size": (128, 240), "crops_coords_top_left": (0, 12)}


def small_pipeline(family, **changes):
    """`changes` go into the denoiser's config."""
    pipeline = pipelines.build(family)
    denoiser = training_steps.denoiser_of(pipeline)
    if family == "HiDream":  # it pads a picture that is not square to this size
        changes["max_resolution"] = (12, 12)
    if changes:
        config = {name: value for name, value in denoiser.config.items() if not name.startswith("_")}
        denoiser = models.shaken(type(denoiser)(**config | changes))
        pipeline.register_modules(**{"unet" if hasattr(pipeline, "unet") else "transformer": denoiser})
    if family == "SDXL":  # Euler's would scale the noise
        pipeline.scheduler = df.DDIMScheduler()
    if family in (*SHIFTED_BY_TOKENS, "FLUX.2"):
        pipeline.scheduler = df.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    if family == "HiDream":  # it scales every size to this side's area
        pipeline.default_sample_size = math.sqrt(96 * 64) / 8 + 0.01
    return pipeline


@torch.no_grad()
def check(family, pipeline, dataset):
    dropout = 0 if family in OWN_UNCONDITIONAL else 0.3
    loaders = [wdsprep.Loader(dataset, 4, pad=pad, caption_dropout=dropout) for pad in ("max_length", "longest")]
    batch, shorter = (next(iter(loader)) for loader in loaders)
    assert len(set(batch["txt"])) > 2
    scale = float(family not in GUIDED_ABOVE_ZERO)
    wanted = SIZES | {"guidance_scale": scale, "distilled_guidance_scale": 1.0, "use_kv_cache": False}
    options = training_steps.call_options(pipeline, **wanted)
    calls = [partial(pipeline, prompt=caption, **options) for caption in batch["txt"]]
    return training_steps.check(pipeline, loaders[0].manifest, batch, calls, shorter)


def test_every_family_has_a_function():
    assert {*families.FAMILIES, *video_families.FAMILIES} == {family.name for family in FAMILIES.values()}


SLOW = [pytest.param(family, marks=pytest.mark.slow) for family in pipelines.BUILDERS if family != "FLUX.1"]


@pytest.mark.parametrize("family", ["FLUX.1", *SLOW])
def test_the_denoiser_gets_what_the_pipeline_gives_it(prepared, family):
    pipeline = small_pipeline(family)
    step, tokens = check(family, pipeline, prepared(family).dataset)
    if family in SHIFTED_BY_TOKENS:
        assert noising.noising_for(pipeline.scheduler).shift(tokens) == pytest.approx(math.exp(step.mu))
    if family == "FLUX.2":  # its own shift falls with the number of steps
        mu = df.pipelines.flux2.pipeline_flux2.compute_empirical_mu
        assert step.mu == mu(tokens, 2)
        assert noising.noising_for(pipeline.scheduler).shift(tokens) == pytest.approx(math.exp(mu(tokens, 200)), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("SD 1.5", {"time_cond_proj_dim": 8}),
        ("FLUX.1", {"guidance_embeds": True}),
        ("Sana", {"timestep_scale": 0.001, "out_channels": 8}),
        ("PixArt-Alpha", {"sample_size": 128, "num_attention_heads": 3, "cross_attention_dim": 24}),
        ("HunyuanImage", {"guidance_embeds": True, "use_meanflow": True}),
    ],
)
def test_other_published_models_of_a_family(prepared, family, changes):
    check(family, small_pipeline(family, **changes), prepared(family).dataset)


@pytest.mark.slow
def test_wan_with_a_timestep_for_each_token(prepared):
    pipeline = small_pipeline("Wan")
    pipeline.register_to_config(expand_timesteps=True)
    check("Wan", pipeline, prepared("Wan").dataset)


@pytest.mark.slow
@torch.no_grad()
def test_hidream_predicts_the_same_while_it_trains(prepared):
    """Its output then has another layout."""
    pipeline, loader = small_pipeline("HiDream"), wdsprep.Loader(prepared("HiDream").dataset, 1)
    batch = next(iter(loader))
    given = (pipeline, loader.manifest, batch, training_steps.distinct_noise(batch["latent"]), torch.tensor(300.0))
    exact, _, _ = training_steps.our_step(*given)
    pipeline.transformer.train()
    torch.testing.assert_close(training_steps.our_step(*given)[0], exact)
