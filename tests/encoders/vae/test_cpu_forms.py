"""The `winograd` and `fused` forms, and the fp32 reference, against torch and diffusers in float64."""

import copy

import kit
import models
import pytest
import torch
import wan_models
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from wdsprep.encoders.vae import blueprint
from wdsprep.encoders.vae.cpu import fused, norms, winograd
from wdsprep.encoders.vae.cpu.encoder import CpuEncoder
from wdsprep.recipe import Recipe

needs_bf16 = pytest.mark.skipif(
    not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bf16 on this processor"
)
SHAPES = st.tuples(st.integers(1, 3), st.integers(1, 21), st.integers(1, 13))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def activated(norm, x):
    source, activate = norm.with_silu(x)
    activate(source, out := torch.full_like(x, torch.nan))
    return out


@given(SHAPES, st.tuples(st.integers(4, 9), st.integers(4, 9)), st.integers(1, 12), st.booleans())
def test_winograds_convolution_matches_conv2d_at_any_size(monkeypatch, shape, widths, tiles_at_once, with_residual):
    monkeypatch.setattr(winograd, "_TILES_AT_ONCE", tiles_at_once)
    monkeypatch.setattr(winograd, "_LARGE_TILES_BELOW", 8)
    weight, bias = torch.randn(*widths, 3, 3), torch.randn(widths[0])
    x, residual = torch.randn(*shape, widths[1]), torch.randn(*shape, widths[0])
    expected = functional.conv2d(functional.silu(x.double()).permute(0, 3, 1, 2), weight.double(), bias.double(), 1, 1)
    expected = expected.permute(0, 2, 3, 1) + residual * with_residual
    convolve = winograd.Tiled(blueprint.Filters(weight, bias, padding=1))
    assert kit.distance(convolve(x, residual if with_residual else None, norms.silu), expected) < 5e-6


@settings(max_examples=50)
@given(SHAPES, st.integers(0, 10), st.sampled_from([(torch.float32, 1e-6), (torch.bfloat16, 2**-8)]))
def test_the_rms_norm_rounds_once_and_leaves_a_pixel_of_zeros(monkeypatch, shape, strip_bits, precision):
    monkeypatch.setattr(norms, "_STRIP_VALUES", 2**strip_bits)
    (dtype, bound), gain = precision, torch.randn(12)
    x = torch.randn(*shape, 12).to(dtype)
    x[0, 0, 0] = 0
    norm, expected = norms.CpuRmsNorm(blueprint.RmsNorm(gain)), functional.normalize(x.double(), dim=-1) * gain
    torch.testing.assert_close(norm(x).double(), expected, rtol=bound, atol=0)
    torch.testing.assert_close(activated(norm, x).double(), functional.silu(expected), rtol=bound, atol=0)


@settings(max_examples=50)
@given(SHAPES, st.integers(0, 10), st.sampled_from([0, 1000]))
def test_the_group_norm_loses_no_more_digits_than_its_input_has_lost(monkeypatch, shape, strip_bits, mean):
    monkeypatch.setattr(norms, "_STRIP_VALUES", 2**strip_bits)
    layer, x = models.shaken(torch.nn.GroupNorm(3, 24)), mean + torch.randn(*shape, 24) + torch.randn(24)
    expected = copy.deepcopy(layer).double()(x.double().permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    norm, bound = norms.ExactGroupNorm(layer), 1e-6 + mean * 2**-23
    assert kit.distance(norm(x), expected) < bound
    assert kit.distance(activated(norm, x), functional.silu(expected)) < bound


@pytest.mark.parametrize("kind", wan_models.KINDS)
def test_winograd_matches_diffusers_on_wans_architecture(monkeypatch, kind):
    monkeypatch.setattr(winograd, "MIN_CHANNELS", 16)  # so that some layers are tiled and some are not
    vae = wan_models.build(kind, 12)
    encoder = CpuEncoder(blueprint.read_blueprint(vae), winograd.Fp32(), "signed")
    for shape in ((3, 5, 3), (1, 1, 1)):
        pixels = wan_models.pixels_for(kind, *shape)
        assert kit.distance(encoder(pixels), wan_models.moments(vae, pixels)) < 1e-5


@needs_bf16
@pytest.mark.parametrize("row_pairs", [False, True])
@pytest.mark.parametrize("kind", wan_models.KINDS)
def test_fused_is_closer_to_float64_than_diffusers_in_bf16_on_wans_architecture(monkeypatch, kind, row_pairs):
    monkeypatch.setattr(fused, "_WINOGRAD_FROM", 24)
    monkeypatch.setattr(fused, "gains_from_winograd", lambda: row_pairs)
    vae, pixels = wan_models.build(kind, 12), wan_models.pixels_for(kind, 3, 5, 3)
    ours, exact = CpuEncoder(blueprint.read_blueprint(vae), fused.Bf16(), "signed"), wan_models.moments(vae, pixels)
    assert kit.distance(ours(pixels), exact) < kit.distance(wan_models.moments(vae, pixels, torch.bfloat16), exact)


@pytest.mark.parametrize(
    ("kind", "form", "precision", "bound"),
    [("qwen-image", "winograd", "fp32", 1e-5), pytest.param("wan 2.2", "fused", "bf16", 0.02, marks=needs_bf16)],
)
def test_a_job_takes_the_fast_form_of_wans_architecture(tmp_path, encode, kind, form, precision, bound):
    vae = wan_models.build(kind, 32)
    fields = {"vae": {"model": str(models.save(tmp_path / "vae", vae)), "latent": "mean", "store": "float32"}}
    fields["image"] = {"size": "24x8", "keep": True}
    out = encode(kit.write_tars(tmp_path / "in", 1, 3), fields, precision=precision)
    assert kit.runtime(out) == (form, precision)
    pixels = torch.cat([kit.signed(sample["png"]) for sample in kit.samples(out)])
    assert kit.distance(kit.stack(out), vae.encode(pixels[:, :, None]).latent_dist.mean[:, :, 0]) < bound


class TestAMeanFarAboveTheDeviation:
    """torch's channels-last GroupNorm subtracts two large sums, and loses digits that its usual one keeps."""

    @pytest.fixture
    def error_of(self, tmp_path):
        vae = models.shaken(kit.small_vae((16, 64)))
        vae.encoder.conv_in.bias += 20
        vae.encoder.mid_block.resnets[0].conv2.bias += 100  # for the norms of the attention and of the last layer
        fields = {"model": str(models.save(tmp_path / "vae", vae)), "latent": "mean", "normalize": False}
        (encoder,) = Recipe(vae=fields).bind()
        pixels = torch.randint(0, 256, (1, 64, 64, 3), dtype=torch.uint8)
        x = pixels.permute(0, 3, 1, 2).double().contiguous() / 127.5 - 1
        exact = copy.deepcopy(vae).double().encode(x).latent_dist.mean

        def error_of(name, dtype):
            if name == "diffusers":
                return kit.distance(copy.deepcopy(vae).to(dtype).encode(x.to(dtype)).latent_dist.mean.double(), exact)
            (form,) = (form for form in encoder.forms if form.name == name)
            return kit.distance(form.build(encoder, torch.device("cpu"), dtype)(pixels, None), exact)

        return error_of

    @pytest.mark.parametrize("form", ["library", "winograd"])
    def test_fp32_stays_close_to_float64(self, error_of, form):
        assert error_of(form, torch.float32) < 1e-5

    @needs_bf16
    def test_bf16_loses_no_more_than_diffusers_does(self, error_of):
        assert error_of("fused", torch.bfloat16) < error_of("diffusers", torch.bfloat16)
