"""Each VAE class against the image encoding of a diffusers pipeline that uses it."""

from types import SimpleNamespace

import diffusers as df
import kit
import marks
import models
import numpy as np
import pipelines
import pytest
import torch
import video_vaes
from PIL import Image

import wdsprep
from wdsprep import UsageError
from wdsprep.encoders.vae import families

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


def qwen21(vae, x):
    rgba = torch.cat([x, torch.ones_like(x[:, :1])], 1)[:, :, None]
    return pipeline(df.QwenImage21Pipeline, vae, latent_channels=4)._encode_vae_image(rgba, None)[:, :, 0]


def refiner(vae, x):
    """The pipeline packs two copies of the latent into the channels."""
    first, second = by_method(df.HunyuanImageRefinerPipeline)(vae, x[:, :, None])[:, :, 0].chunk(2, 1)
    assert torch.equal(first, second)
    return first


def h3(name):
    sizes = {"block_out_channels": (8, 8), "spatial_downsample_factors": (2, 2), "temporal_downsample_factors": (1, 2)}
    decoder = {"decoder_num_layers": 1, "decoder_num_attention_heads": 1, "decoder_attention_head_dim": 48}
    config = {"latent_channels": 4, "layers_per_block": 1, "norm_num_groups": 4, **sizes, **decoder, **STATS}
    return lambda: pipelines.recent(name)(**config)


def as_bytes(x):
    return ((x + 1) * 127.5).round().to(torch.uint8)


IS_RENAMED = hasattr(df, "AutoencoderKLPImageOSS")  # in diffusers 0.44


def p_h3(vae, x):
    if IS_RENAMED:
        from diffusers import PImageOSSModularPipeline as kind
        from diffusers.modular_pipelines.p_image_oss.encoders import encode_vae_condition
    else:
        from diffusers import PH3ImageModularPipeline as kind
        from diffusers.modular_pipelines.p_h3_image.encoders import encode_vae_condition

    statistics = kind.pixel_mean.fget(None), kind.pixel_std.fget(None)
    return encode_vae_condition(vae, as_bytes(x)[:, :, None], *statistics, 0)[:, :, 0]


def minimax(vae, x):
    from diffusers.modular_pipelines.minimax_h3_image.encoders import MiniMaxH3ImageEditVaeEncoderStep as Step

    kind, step = df.MiniMaxH3ImageModularPipeline, Step()
    parts = SimpleNamespace(vae=vae, _execution_device="cpu", vae_spatial_compression_ratio=4, patch_size=(1, 1, 1))
    parts.pixel_mean, parts.pixel_std = kind.pixel_mean.fget(None), kind.pixel_std.fget(None)
    state = SimpleNamespace(reference_images=[Image.fromarray(as_bytes(x)[0].permute(1, 2, 0).numpy())], generator=None)
    step.get_block_state, step.set_block_state = lambda _: state, lambda *_: None
    step(parts, None)
    return state.reference_latents[0]


def consistency():
    encoder = {"encoder_block_out_channels": (8, 8), "encoder_down_block_types": ["DownEncoderBlock2D"] * 2}
    decoder = {"decoder_block_out_channels": (8, 8), "decoder_layers_per_block": 1, "decoder_norm_num_groups": 4}
    decoder["decoder_down_block_types"] = ["ResnetDownsampleBlock2D"] * 2
    decoder["decoder_up_block_types"] = ["ResnetUpsampleBlock2D"] * 2
    return df.ConsistencyDecoderVAE(**encoder, encoder_norm_num_groups=4, **decoder)


def rae():
    encoder = {"encoder_hidden_size": 64, "encoder_patch_size": 7, "encoder_num_hidden_layers": 1}
    decoder = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 2}
    statistics = {"latents_mean": torch.randn(64, 4, 4), "latents_std": torch.rand(64, 4, 4) + 1, "noise_tau": 0.8}
    return df.AutoencoderRAE(
        **encoder, **decoder, patch_size=8, encoder_input_size=28, **statistics, scaling_factor=2.0
    )


SD = img2img(df.StableDiffusionImg2ImgPipeline)
FAMILIES = {
    "sd": (kit.small_vae, SD),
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
    "wan 2.2": (
        lambda: df.AutoencoderKLWan(**VIDEO, is_residual=True, in_channels=12, out_channels=12, patch_size=2),
        wan,
    ),
    "qwen 2.1": (pipelines.qwen21_vae, qwen21),
    "hunyuan": (pipelines.hunyuan_vae, SD),  # its pipeline only decodes, and divides by the same factor
    "hunyuan refiner": (
        lambda: df.AutoencoderKLHunyuanImageRefiner(3, 3, 4, (8, 16, 16), 1, 4, temporal_compression_ratio=2),
        refiner,
    ),
    "minimax": (h3("AutoencoderKLMiniMaxH3Image"), minimax),
    "p-h3": (h3("AutoencoderKLPImageOSS" if IS_RENAMED else "AutoencoderKLPH3Image"), p_h3),
    "kvae": (
        lambda: df.AutoencoderKLKVAE(channels=32, num_enc_blocks=1, num_dec_blocks=1, z_channels=4, ch_mult=(1, 2)),
        lambda vae, x: vae.encode(x).latent_dist.mode(),  # no pipeline uses it
    ),
    "rae": (rae, lambda vae, x: vae.encode((x + 1) / 2).latent),
    "asymmetric": (
        lambda: df.AsymmetricAutoencoderKL(
            down_block_out_channels=(8,) * 3, up_block_out_channels=(8,) * 3, norm_num_groups=4, **BLOCKS
        ),
        SD,
    ),
    "temporal decoder": (
        lambda: df.AutoencoderKLTemporalDecoder(3, 3, ["DownEncoderBlock2D"] * 2, (32, 32), layers_per_block=2),
        SD,
    ),
    "consistency": (consistency, SD),
    "vq": (lambda: df.VQModel(block_out_channels=(8,) * 3, norm_num_groups=4, vq_embed_dim=2, **BLOCKS), SD),
}


def round_trip(family, vae, x):
    """Through diffusers alone, in the range from -1 to 1."""
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    shift, scale = {"rae": (-1, 2), "minimax": (2 * mean - 1, 2 * std), "p-h3": (2 * mean - 1, 2 * std)}.get(
        family, (0, 1)
    )
    x = (x - shift) / scale
    if family == "qwen 2.1":
        x = torch.cat([x, torch.ones_like(x[:, :1])], 1)
    has_time = family in ("qwen", "wan", "wan 2.2", "qwen 2.1", "hunyuan refiner", "p-h3")
    raw = vae.encode(x[:, :, None] if has_time else x, return_dict=False)[0]
    options = {"temporal decoder": {"num_frames": 1}, "consistency": {"generator": torch.manual_seed(0)}}.get(
        family, {}
    )
    decoded = vae.decode(raw if isinstance(raw, torch.Tensor) else raw.mode(), **options).sample
    return decoded.reshape(x.shape[1], *x.shape[2:])[:3] * scale + shift


def test_every_class_is_tested():
    tested = {type(build()).__name__ for build, _ in FAMILIES.values()}
    tested |= {kind.name for kind in video_vaes.KINDS.values()}  # in test_clips.py
    assert tested | {"AutoencoderKLPH3Image", "AutoencoderKLPImageOSS"} == families.FAMILIES.keys()  # one is tested


@pytest.mark.parametrize("family", marks.slow_but_for(["sd", "flux", "dc", "flux2", "qwen", "qwen 2.1"], FAMILIES))
def test_a_family_matches_its_pipeline(tmp_path, encode, cli, monkeypatch, family):
    from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution as Posterior

    build, reference = FAMILIES[family]
    torch.manual_seed(0)
    vae = models.shaken(build())
    fields = {"vae.model": models.save(tmp_path / "pipeline/vae", vae).parent, "vae.latent": "mean"}
    fields |= {
        "vae.store": "float32",
        "image": {"size": 32 if family == "rae" else "48x32", "keep": True, "flip": True},
    }
    out = encode(kit.write_tars(tmp_path / "in", 1, 3), fields)
    monkeypatch.setattr(Posterior, "sample", lambda self, generator=None: self.mode())
    tolerance = 1e-3 if family in ("minimax", "p-h3") else 1e-4  # those two pipelines round to float16
    for sample in kit.samples(out):
        for name, pixels in (("latent", sample["png"]), ("latent_flip", sample["png"][:, ::-1])):
            with torch.no_grad():
                assert kit.distance(sample[name], reference(vae, kit.signed(pixels))[0]) < tolerance
    assert kit.manifest(out)["columns"]["latent"]["shape"] == list(sample["latent"].shape)

    with torch.no_grad():
        expected = round_trip(family, vae, kit.signed(sample["png"]))
    assert kit.psnr(wdsprep.decode_latents(sample["latent"], out), ((expected + 1) * 127.5).clamp(0, 255)) > 50
    cli("preview", out, "--out", tmp_path / "sheet.png", "--device", "cpu")


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"image.size": "48x32"}, "takes squares .* use --size 32"), ({"vae.normalize": False}, "normalises its latents")],
)
def test_an_rae_refuses_what_it_would_get_wrong(tmp_path, encode, fields, message):
    with pytest.raises(UsageError, match=message):
        encode(kit.write_tars(tmp_path / "in", 1, 1), {"vae.model": models.save(tmp_path / "v", rae())} | fields)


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
