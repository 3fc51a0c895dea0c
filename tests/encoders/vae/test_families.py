"""Each VAE class against the image encoding of a diffusers pipeline that uses it."""

from types import SimpleNamespace

import diffusers as df
import kit
import models
import numpy as np
import pytest
import torch

import wdsprep
from wdsprep import UsageError

STATS = {"latents_mean": [0.3, -0.2, 0.1, 0.6], "latents_std": [1.5, 0.7, 2.0, 0.9]}
VIDEO = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1, **STATS}
BLOCKS = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}


def pipeline(kind, vae, **attributes):
    """The pipeline's methods, without the rest of its parts."""
    stand_in = object.__new__(kind)
    scheduler = SimpleNamespace(scale_noise=lambda latents, *_: latents, add_noise=lambda latents, *_: latents)
    vars(stand_in).update(vae=vae, scheduler=scheduler, **attributes)
    return stand_in


def img2img(kind, **options):
    return lambda vae, x: pipeline(kind, vae).prepare_latents(x, None, 1, 1, torch.float32, "cpu", **options)


def by_method(kind):
    return lambda vae, x: pipeline(kind, vae)._encode_vae_image(x, None)


def flux2():
    vae = df.AutoencoderKLFlux2(block_out_channels=(8, 8, 8), latent_channels=2, norm_num_groups=4, **BLOCKS)
    vae.bn.running_mean, vae.bn.running_var = torch.linspace(-1, 1, 8), torch.linspace(0.01, 3, 8)
    return vae


def dc():
    sizes = {f"{half}_block_out_channels": (8, 16, 16) for half in ("encoder", "decoder")}
    layers = {f"{half}_layers_per_block": (1, 1, 1) for half in ("encoder", "decoder")}
    scales = {f"{half}_qkv_multiscales": ((), (), ()) for half in ("encoder", "decoder")}
    return df.AutoencoderDC(latent_channels=4, scaling_factor=0.41, **sizes, **layers, **scales)


def sana(vae, x):
    self = pipeline(df.SanaSprintImg2ImgPipeline, vae, vae_scale_factor=4)
    self.scheduler.config = SimpleNamespace(sigma_data=1.0)
    return self.prepare_latents(x, torch.zeros(1), 1, 4, *x.shape[2:], torch.float32, "cpu", None)


def wan(vae, x):
    self = pipeline(df.WanVideoToVideoPipeline, vae, vae_scale_factor_temporal=4, vae_scale_factor_spatial=8)
    return self.prepare_latents(x[:, :, None], 1, 4, *x.shape[2:], torch.float32, "cpu")[:, :, 0]


FAMILIES = {
    "sd": (kit.small_vae, lambda vae, x: img2img(df.StableDiffusionImg2ImgPipeline)(vae, x)),
    "sdxl with statistics": (
        lambda: kit.small_vae(scaling_factor=0.5, force_upcast=False, **STATS),
        lambda vae, x: img2img(df.StableDiffusionXLImg2ImgPipeline, add_noise=False)(vae, x),
    ),
    "sd3": (
        lambda: kit.small_vae(latent_channels=16, scaling_factor=1.5, shift_factor=0.6, use_quant_conv=False),
        lambda vae, x: img2img(df.StableDiffusion3Img2ImgPipeline)(vae, x),
    ),
    "flux": (
        lambda: kit.small_vae(latent_channels=16, scaling_factor=0.36, shift_factor=0.12, use_quant_conv=False),
        lambda vae, x: by_method(df.FluxImg2ImgPipeline)(vae, x),
    ),
    "tiny": (
        lambda: df.AutoencoderTiny(
            encoder_block_out_channels=(8,) * 4,
            decoder_block_out_channels=(8,) * 4,
            scaling_factor=0.7,
            shift_factor=0.2,
        ),
        lambda vae, x: by_method(df.FluxImg2ImgPipeline)(vae, x),
    ),
    "dc": (dc, sana),
    "flux2": (flux2, lambda vae, x: by_method(df.Flux2Pipeline)(vae, x)),
    "qwen": (
        lambda: df.AutoencoderKLQwenImage(**VIDEO),
        lambda vae, x: by_method(df.QwenImageImg2ImgPipeline)(vae, x[:, :, None])[:, :, 0],
    ),
    "wan": (lambda: df.AutoencoderKLWan(**VIDEO), wan),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_its_pipeline(tmp_path, encode, monkeypatch, family):
    from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution as Posterior

    build, reference = FAMILIES[family]
    torch.manual_seed(0)
    vae = models.shaken(build())
    fields = {"vae.model": models.save(tmp_path / "pipeline/vae", vae).parent, "vae.latent": "mean"}
    fields |= {"vae.store": "float32", "image": {"size": "48x32", "keep": True, "flip": True}}
    out = encode(kit.write_tars(tmp_path / "in", 1, 3), fields)
    monkeypatch.setattr(Posterior, "sample", lambda self, generator=None: self.mode())
    for sample in kit.samples(out):
        for name, pixels in (("latent", sample["png"]), ("latent_flip", sample["png"][:, ::-1])):
            with torch.no_grad():
                assert kit.distance(sample[name], reference(vae, kit.signed(pixels))[0]) < 1e-4
    assert kit.manifest(out)["columns"]["latent"]["shape"] == list(sample["latent"].shape)

    with torch.no_grad():
        x = kit.signed(sample["png"])
        raw = vae.encode(x[:, :, None] if family in ("qwen", "wan") else x, return_dict=False)[0]
        expected = vae.decode(raw.mode() if isinstance(raw, Posterior) else raw).sample.reshape(3, 32, 48)
    assert kit.psnr(wdsprep.decode_latents(sample["latent"], out), ((expected + 1) * 127.5).clamp(0, 255)) > 50


def test_moments_need_a_posterior(tmp_path, encode):
    with pytest.raises(UsageError, match="no posterior"):
        encode(
            kit.write_tars(tmp_path / "in", 1, 1),
            {"vae.model": models.save(tmp_path / "v", dc()), "vae.latent": "moments"},
        )


def test_uint8_storage_is_within_one_percent(tmp_path, encode):
    source = kit.write_tars(tmp_path / "in", 1, 4)
    exact, stored = (kit.samples(encode(source, {"image.size": 128, "vae.store": x})) for x in ("float32", "uint8"))
    for reference, sample in zip(exact, stored, strict=True):
        low, high = sample["latent_range"].T[..., None, None]
        assert sample["latent"].dtype == np.uint8
        assert kit.distance(low + sample["latent"] / 255 * (high - low), reference["latent"]) < 0.01


def test_remote_code_runs_only_when_asked(tmp_path, encode, monkeypatch):
    import json

    monkeypatch.setattr(df.utils.dynamic_modules_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    source, model = kit.write_tars(tmp_path / "in", 1, 2), models.save(tmp_path / "v", kit.small_vae())
    code = f"import diffusers\nopen({str(tmp_path / 'ran')!r}, 'w')\nclass Own(diffusers.AutoencoderKL): pass\n"
    kit.write(model / "own.py", code)
    config = json.loads((model / "config.json").read_text())
    kit.write(model / "config.json", json.dumps(config | {"_class_name": "Own", "auto_map": {"AutoModel": "own.Own"}}))
    with pytest.raises(UsageError, match="trust_remote_code"):
        encode(source, {"vae.model": model})
    assert not (tmp_path / "ran").exists()
    assert kit.digests(encode(source, {"vae.model": model, "vae.trust_remote_code": True})) == kit.digests(
        encode(source)
    )
