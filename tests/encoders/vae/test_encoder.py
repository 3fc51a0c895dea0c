import io
import json

import diffusers
import kit
import models
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

from wdsprep import UsageError

EXACT = {"image.keep": True, "vae.store": "float32"}


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("latent", ["sample", "mean", "moments"])
def test_latents_match_diffusers(tmp_path, encode, latent, normalize):
    fields = EXACT | {"vae.latent": latent, "vae.normalize": normalize, "seed": 5}
    vae, stored = kit.small_vae(), kit.samples(encode(kit.write_tars(tmp_path / "in", 2, 3), fields))
    assert len(stored) == 6
    for sample in stored:
        with torch.no_grad():
            posterior = vae.encode(kit.signed(sample["png"])).latent_dist
        mean, std = posterior.mean[0].numpy(), posterior.std[0].numpy()
        halves = int(sample["key"][:12], 16), int(sample["key"][12:], 16)
        noise = np.random.default_rng([5, *halves, 0]).standard_normal(mean.shape, "f4")
        expected = {"sample": mean + std * noise, "mean": mean, "moments": np.concatenate([mean, std])}[latent]
        assert kit.distance(sample["latent"], expected * (0.18215 if normalize else 1)) < 1e-5


def test_the_real_vae_matches_pillow_and_diffusers(tmp_path, encode, real):
    import skimage.data

    model = real("stabilityai/sd-vae-ft-mse")
    files = {f"{n}.jpg": kit.saved(Image.fromarray(getattr(skimage.data, n)())) for n in ("astronaut", "coffee")}
    source = kit.write_tar(tmp_path / "a.tar", files)
    fields = {"vae.model": model, "vae.latent": "mean", "image.size": 96, "image.keep": True}
    vae = diffusers.AutoencoderKL.from_pretrained(model)

    @torch.no_grad()
    def reference(pixels):
        return vae.encode(kit.signed(pixels)).latent_dist.mean[0] * 0.18215

    for sample, data in zip(kit.samples(encode(source, fields)), files.values(), strict=True):
        assert kit.distance(sample["latent"], reference(sample["png"])) < 0.001
        assert kit.distance(sample["latent"], reference(kit.center_crop(Image.open(io.BytesIO(data)), 96))) < 0.015


@pytest.mark.parametrize("size", ["32x32", "44x20", "10x6"])
def test_winograd_matches_diffusers(tmp_path, encode, size):
    vae = kit.small_vae((64, 96))
    vae.save_pretrained(tmp_path / "vae")
    fields = EXACT | {"vae.model": tmp_path / "vae", "vae.latent": "mean", "image.size": size}
    out = encode(kit.write_tars(tmp_path / "in", 1, 3), fields)
    assert kit.manifest(out)["runtimes"][0]["forms"] == {"latent": "winograd"}
    for sample in kit.samples(out):
        with torch.no_grad():
            expected = vae.encode(kit.signed(sample["png"])).latent_dist.mean[0] * 0.18215
        assert kit.distance(sample["latent"], expected) < 2e-5


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bf16 on this processor")
class TestFusedBf16:
    @given(
        st.sampled_from(["Direct", "RowPairs"]),
        st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 5)),
        st.integers(0, 9),
        st.booleans(),
    )
    def test_a_layer_matches_conv2d_at_any_size(self, monkeypatch, form, shape, strip_bits, with_residual):
        from wdsprep.encoders.vae.cpu import onednn

        monkeypatch.setattr(onednn, "_STRIP_VALUES", 2**strip_bits)
        torch.manual_seed(0)
        conv = torch.nn.Conv2d(16, 24, 3, padding=1).requires_grad_(False)
        x, residual = torch.randn(*shape, 16).bfloat16(), torch.randn(*shape, 24).bfloat16() / 8
        expected = conv(torch.nn.functional.silu(x.float()).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        expected += residual * with_residual
        actual = getattr(onednn, form)(conv)(x, residual if with_residual else None)
        assert kit.distance(actual.float(), expected) < 0.01

    @pytest.mark.parametrize("winograd", [True, False])
    @pytest.mark.parametrize(("size", "attention"), [("72x64", True), ("10x6", True), ("20x44", False)])
    def test_the_whole_encoder_matches_diffusers(self, tmp_path, encode, monkeypatch, size, attention, winograd):
        monkeypatch.setattr("wdsprep.encoders.vae.cpu.fused._WINOGRAD_FROM", 64)
        monkeypatch.setattr("wdsprep.encoders.vae.cpu.fused.gains_from_winograd", lambda: winograd)
        vae = models.shaken(kit.small_vae((64, 96), mid_block_add_attention=attention))
        vae.save_pretrained(tmp_path / "vae")
        fields = EXACT | {"vae.model": tmp_path / "vae", "vae.latent": "mean", "image.size": size}
        out = encode(kit.write_tars(tmp_path / "in", 1, 3), fields, precision="bf16")
        assert kit.manifest(out)["runtimes"][0]["forms"] == {"latent": "fused"}
        pixels = torch.cat([kit.signed(sample["png"]) for sample in kit.samples(out)])
        with torch.no_grad():
            exact = vae.encode(pixels).latent_dist.mean
        assert kit.distance(kit.stack(out) / 0.18215, exact) < 0.02

    @torch.no_grad()
    @pytest.mark.slow
    def test_the_real_vae_is_closer_to_fp32_than_diffusers_in_bf16(self, tmp_path, encode, real):
        import skimage.data

        model, photos = real("stabilityai/sd-vae-ft-mse"), ("astronaut", "coffee", "chelsea")
        files = {f"{n}.jpg": kit.saved(Image.fromarray(getattr(skimage.data, n)())) for n in photos}
        fields = EXACT | {"vae.model": model, "vae.latent": "mean", "vae.normalize": False, "image.size": 96}
        out = encode(kit.write_tar(tmp_path / "a.tar", files), fields, precision="bf16")
        pixels = torch.cat([kit.signed(sample["png"]) for sample in kit.samples(out)])
        vae = diffusers.AutoencoderKL.from_pretrained(model)
        exact = vae.encode(pixels).latent_dist.mean
        plain = vae.bfloat16().encode(pixels.bfloat16()).latent_dist.mean.float()
        assert kit.distance(kit.stack(out), exact) < min(0.015, kit.distance(plain, exact))


def test_only_the_encoder_half_goes_to_the_device(vae_path):
    from wdsprep.recipe import Recipe

    net = Recipe(vae={"model": str(vae_path)}).bind()[0].load(torch.device("cpu"), torch.float32)
    assert {name.split(".")[2] for name, _ in net.named_parameters()} & {"encoder", "decoder"} == {"encoder"}


def test_unusable_models_are_refused_before_anything_is_written(tmp_path, encode):
    source, model, out = kit.write_tars(tmp_path / "in", 1, 1), tmp_path / "vae", tmp_path / "out"
    kit.small_vae().save_pretrained(model)
    with pytest.raises(UsageError, match="divide by 8.*image.size"):
        encode(source, {"image.size": 36}, out)
    with pytest.raises(UsageError, match="does not exist"):
        encode(source, {"vae.model": tmp_path / "nowhere"}, out)

    weights = load_file(model / "diffusion_pytorch_model.safetensors")
    del weights["encoder.conv_in.weight"]
    save_file(weights, model / "diffusion_pytorch_model.safetensors")
    with pytest.raises(UsageError, match="encoder.conv_in.weight"):
        encode(source, {"vae.model": model}, out)

    kit.write(model / "config.json", json.dumps({"_class_name": "AutoencoderKLMochi"}))
    with pytest.raises(UsageError, match="AutoencoderKLMochi.*AutoencoderKL"):
        encode(source, {"vae.model": model}, out)
    assert not out.exists()
