"""The Triton form against torch and diffusers: on a CUDA device if there is one, and else in Triton's interpreter."""

import contextlib
import copy
import ctypes
import gc

import diffusers
import kit
import marks
import models
import pytest
import torch
import wan_models
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

pytest.importorskip("triton")
from wdsprep.encoders.vae.blueprint import read_blueprint
from wdsprep.encoders.vae.gpu import operations
from wdsprep.encoders.vae.gpu.encoder import TritonEncoder

pytestmark = pytest.mark.gpu
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALVES = [torch.float16, *[torch.bfloat16] * (DEVICE == "cpu" or torch.cuda.get_device_capability()[0] >= 8)]


@pytest.fixture(autouse=True)
def exact_and_seeded(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def random(*shape):
    return torch.randn(shape).to(DEVICE)


def distance(ours, exact):
    return kit.distance(ours.double().cpu(), exact.double().cpu())


def exact_norm(x, norm):
    """In fp64, on [B, H, W, C]."""
    return copy.deepcopy(norm).double()(x.double().permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def photos(count, width, height):
    pixels = [kit.signed(kit.picture(seed, (width, height))) for seed in range(count)]
    x = torch.cat(pixels).to(DEVICE)
    return x, ((x + 1) * 127.5).round().byte().permute(0, 2, 3, 1).contiguous()


@settings(max_examples=25 if DEVICE == "cpu" else 8)  # a card compiles each new width
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(2, 40)),
    st.sampled_from([(1, 3), (3, 1), (5, 6), (2, 75), (32, 4)]),
    st.booleans(),
)
def test_group_norm_matches_torch_at_any_shape(shape, grouping, with_residual):
    groups, channels = grouping[0], grouping[0] * grouping[1]
    shape = (*shape[:2], shape[2] if channels < 100 else 3)
    norm = models.shaken(torch.nn.GroupNorm(groups, channels, eps=1e-6)).to(DEVICE)
    x, residual, bias = random(*shape, channels), random(*shape, channels), random(channels)
    total = x + bias + residual * with_residual
    if with_residual:
        measured = operations.add_and_measure(x, bias, residual, torch.zeros_like(bias))
    else:
        measured = operations.measure(x, bias)
    assert distance(measured.values + measured.owed_bias, total) < 1e-6
    expected = exact_norm(total, norm)
    assert distance(operations.group_norm(measured, norm, silu=False), expected) < 1e-5
    assert distance(operations.group_norm(measured, norm, silu=True), functional.silu(expected)) < 1e-5


def test_statistics_stay_right_when_the_mean_is_far_above_the_deviation():
    """Here a sum of squares in fp32 would lose the variance altogether."""
    norm = torch.nn.GroupNorm(1, 128, eps=1e-6).to(DEVICE)
    x = 10_000 + random(1, 37, 41, 128)  # twelve chunks, which the combining kernel takes in two turns
    x[0, 0, 0] += 100
    normal = operations.group_norm(operations.measure(x, torch.zeros(128, device=DEVICE)), norm, silu=False)
    assert abs(float(normal.double().std()) - 1) < 1e-4
    assert distance(normal, exact_norm(x, norm)) < 2e-3  # fp32 holds a mean of 10,000 to 0.001


AXES = st.lists(st.integers(1, 5), min_size=2, max_size=4)  # with four, they are images, frames, rows and columns
WIDTHS = st.sampled_from([1, 12, 96, 136, 160, 384, 640])


@settings(max_examples=25 if DEVICE == "cpu" else 8)
@given(AXES, WIDTHS, st.booleans(), st.booleans())
def test_rms_norm_matches_torch_with_any_axes(axes, channels, with_residual, silu):
    axes = axes if channels < 100 else [min(length, 3) for length in axes]
    x, residual, bias, gain = random(*axes, channels), random(*axes, channels), random(channels), random(channels)
    before, total = x.clone(), x.double() + bias + residual * with_residual
    expected = functional.normalize(total, dim=-1) * gain
    normal = operations.rms_norm(x, bias, residual if with_residual else None, gain, silu)
    assert distance(normal, functional.silu(expected) if silu else expected) < 1e-6
    assert distance(x, total if with_residual else before) < 1e-6


@settings(max_examples=6 if DEVICE == "cpu" else 4)
@given(AXES, WIDTHS)
def test_each_frame_is_padded_on_its_own(axes, channels):
    x, residual, bias = random(*axes, channels), random(*axes, channels), random(channels)
    expected = functional.pad(x + bias + residual, (0, 0, 0, 1, 0, 1))
    assert distance(operations.add_and_pad(x, bias, residual), expected) < 1e-6


def test_rms_norm_of_a_video_matches_diffusers():
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanRMS_norm

    norm, video = models.shaken(WanRMS_norm(96, images=False)).to(DEVICE), random(2, 96, 3, 5, 7)
    video[1, :, 2, 4, 6] = 0
    x, gain = video.permute(0, 2, 3, 4, 1).contiguous(), norm.gamma.flatten() * norm.scale
    normal = operations.rms_norm(x, torch.zeros_like(gain), None, gain, silu=False)
    assert distance(normal.permute(0, 4, 1, 2, 3), norm(video)) < 1e-6


def test_rms_norm_keeps_squares_that_fp16_cannot_hold():
    x, gain = (10_000 * random(5, 96)).half(), random(96)
    normal = operations.rms_norm(x, torch.zeros_like(gain), None, gain, silu=False)
    assert distance(normal, functional.normalize(x.double(), dim=-1) * gain) < 2**-11


@pytest.mark.parametrize("channels", [96, 192, 384, 768, 160, 320, 640])
def test_no_thread_idles_at_a_published_width(monkeypatch, channels):
    launches, x = [], random(1, 1, channels)
    monkeypatch.setattr(operations, "launch", lambda *_, **constants: launches.append(constants))
    operations.rms_norm(x, x[0, 0], None, x[0, 0], silu=True)
    operations.add_and_pad(x, x[0, 0], x)
    assert [constants["TILES"] * constants["TILE_CHANNELS"] for constants in launches] == [channels] * 2


@pytest.mark.parametrize(("images", "count", "scores_at_once"), [(3, 35, 2**27), (3, 48, 5000), (1, 1030, 2**19)])
def test_attention_matches_torch(monkeypatch, images, count, scores_at_once):
    monkeypatch.setattr(operations, "_SCORES_AT_ONCE", scores_at_once)
    queries, keys, values = random(images, count, 72).chunk(3, 2)
    expected = functional.scaled_dot_product_attention(queries.double(), keys.double(), values.double(), scale=0.7)
    assert distance(operations.attend(queries, keys, values, 0.7), expected) < 1e-5


def test_attention_keeps_scores_that_fp16_cannot_hold():
    queries, keys, values = (x.half() for x in (300 + random(1, 16, 8), 300 + random(1, 16, 8), random(1, 16, 8)))
    expected = functional.scaled_dot_product_attention(queries.double(), keys.double(), values.double(), scale=0.001)
    assert distance(operations.attend(queries, keys, values, 0.001), expected) < 2e-3


def flux2():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKLFlux2(block_out_channels=(8, 24), latent_channels=2, norm_num_groups=4, **blocks)


MODELS = {
    "odd widths": (lambda: kit.small_vae((24, 40, 136), layers_per_block=2), (44, 20)),
    "five groups": (lambda: kit.small_vae((10, 30), norm_num_groups=5), (18, 34)),
    "flux": (lambda: kit.small_vae((16, 32), latent_channels=16, use_quant_conv=False), (16, 24)),
    "no attention": (lambda: kit.small_vae((8, 8), mid_block_add_attention=False), (2, 6)),
    "flux2": (flux2, (20, 12)),
}


@pytest.mark.parametrize("name", marks.slow_for(["five groups", "flux"], MODELS))
def test_the_encoder_matches_diffusers_in_fp32(name):
    build, size = MODELS[name]
    vae, (x, pixels) = models.shaken(build()).to(DEVICE), photos(2, *size)
    expected = vae.encode(x).latent_dist.parameters
    assert distance(TritonEncoder(read_blueprint(vae), torch.float32, signed=True)(pixels), expected) < 2e-5


@pytest.mark.parametrize("kind", wan_models.KINDS)
def test_wans_architecture_matches_diffusers_in_fp32(kind):
    vae, pixels = wan_models.build(kind, 8), wan_models.pixels_for(kind, 2, 3, 1)
    encoder = TritonEncoder(read_blueprint(vae), torch.float32, signed=True).to(DEVICE)
    assert distance(encoder(pixels.to(DEVICE)), wan_models.moments(vae, pixels)) < 1e-5


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", ["qwen-image", "wan 2.2"])
@pytest.mark.slow
def test_wans_architecture_in_half_precision_is_no_further_from_float64_than_diffusers_is(kind, dtype):
    vae, pixels = wan_models.build(kind, 24).to(DEVICE), wan_models.pixels_for(kind, 2, 5, 3).to(DEVICE)
    exact, encoder = wan_models.moments(vae, pixels), TritonEncoder(read_blueprint(vae), dtype, signed=True)
    ours = encoder(pixels)
    assert distance(ours, exact) <= distance(wan_models.moments(vae, pixels, dtype), exact)
    assert torch.equal(encoder(pixels), ours)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.slow
def test_half_precision_is_no_further_from_fp32_than_diffusers_is(dtype):
    vae, (x, pixels) = models.shaken(MODELS["odd widths"][0]()).to(DEVICE), photos(2, 44, 20)
    exact = vae.encode(x).latent_dist.parameters
    theirs = copy.deepcopy(vae).to(dtype).encode(x.to(dtype)).latent_dist.parameters
    encoder = TritonEncoder(read_blueprint(vae), dtype, signed=True)
    ours = encoder(pixels)
    assert distance(ours, exact) <= distance(theirs, exact)
    assert torch.equal(encoder(pixels), ours)


@pytest.mark.parametrize(("model", "input_range"), [("five groups", "unit"), ("flux2", "signed")])
@pytest.mark.slow
def test_a_whole_job_with_buckets_and_flips_matches_the_librarys_form(tmp_path, encode, model, input_range):
    sizes = [(48, 24), (24, 48), (48, 24)]
    source = kit.write_tar(tmp_path / "a.tar", {f"{n}.jpg": kit.jpeg(n, size) for n, size in enumerate(sizes)})
    fields = {"vae.model": models.save(tmp_path / "vae", models.shaken(MODELS[model][0]())), "vae.store": "float32"}
    fields |= {"vae.input_range": input_range, "image": {"buckets": ["20x12", "12x20"], "flip": True}}
    ours, exact = (encode(source, fields, device=DEVICE, form=form, batch_size=2) for form in ("triton", "library"))
    assert kit.runtime(ours) == ("triton", "fp32")
    for sample, expected in zip(kit.samples(ours), kit.samples(exact), strict=True):
        assert max(kit.distance(sample[name], expected[name]) for name in ("latent", "latent_flip")) < 2e-5


@pytest.fixture
def mapped_memory():
    """Gives a test's huge tensors back, or the process could fork no more. A job tells malloc to keep such blocks."""
    with contextlib.suppress(OSError):
        most_mappings = -4
        ctypes.CDLL("libc.so.6").mallopt(most_mappings, 65536)
    yield
    gc.collect()  # the interpreter keeps a kernel's arguments in a cycle


def test_offsets_stay_right_past_two_to_the_31(monkeypatch, mapped_memory):
    """Only the last image is filled and compared. Interpreted, only its programs run, and the rest is never mapped."""
    shape = 2**31 // 2**15 + 2, 16, 16, 128
    if DEVICE == "cpu":
        from triton.runtime.interpreter import interpreter_builder as builder

        def last_image_only(kernel, grid, *arguments, **constants):
            place = type(builder).set_grid_idx

            def shifted(*index):
                builder.set_grid_dim(*(*grid, 1)[:3])
                place(builder, *(shape[0] - 1 if axis == len(grid) - 1 else x for axis, x in enumerate(index)))

            with monkeypatch.context() as patch:
                patch.setattr(builder, "set_grid_idx", shifted)
                kernel[(*grid[:-1], 1)](*arguments, **constants)

        monkeypatch.setattr(operations, "launch", last_image_only)
    else:
        shape = 2**31 // 2**20 + 2, 64, 128, 128  # a grid's last axis holds at most 65,535
        if torch.cuda.mem_get_info()[0] < 20e9:
            pytest.skip("needs 20 GB of free memory on the device")
    x, residual = (torch.empty(shape, dtype=torch.float16, device=DEVICE) for _ in range(2))
    assert x[:-1].numel() >= 2**31
    x[-1], residual[-1], bias = random(*shape[1:]), random(*shape[1:]), random(128)
    total, norm = x[-1:].float() + bias + residual[-1:].float(), torch.nn.GroupNorm(4, 128).to(DEVICE)
    assert distance(operations.add_and_pad(x, bias, residual)[-1:], functional.pad(total, (0, 0, 0, 1, 0, 1))) < 1e-3
    measured = operations.add_and_measure(x, bias, residual, torch.zeros_like(bias))
    assert distance(operations.group_norm(measured, norm, silu=False)[-1:], exact_norm(total, norm)) < 1e-3


def test_rms_norms_offsets_stay_right_past_two_to_the_31(monkeypatch, mapped_memory):
    """Only the last pixels are filled and compared. Interpreted, only the last program runs."""
    if DEVICE == "cpu":
        from triton.runtime.interpreter import interpreter_builder as builder

        def last_program_only(kernel, grid, *arguments, **constants):
            def shifted(*_):
                builder.set_grid_dim(*grid, 1, 1)
                type(builder).set_grid_idx(builder, grid[0] - 1, 0, 0)

            monkeypatch.setattr(builder, "set_grid_idx", shifted)
            kernel[(1,)](*arguments, **constants)

        monkeypatch.setattr(operations, "launch", last_program_only)
    elif torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB of free memory on the device")
    x, residual = (torch.empty(2**31 // 96 // 1024 * 1024 + 1027, 96, dtype=torch.float16, device=DEVICE) for _ in "12")
    assert x[:-3].numel() >= 2**31
    x[-3:], residual[-3:], bias, gain = random(3, 96), random(3, 96), random(96), random(96)
    expected = functional.normalize(x[-3:].double() + bias + residual[-3:], dim=-1) * gain
    assert distance(operations.rms_norm(x, bias, residual, gain, silu=False)[-3:], expected) < 1e-3


@pytest.mark.slow
def test_qwen_images_architecture_matches_diffusers():
    from benchmarks.launches import qwen_image_architecture

    vae, (_, pixels) = qwen_image_architecture().to(DEVICE), photos(1, 24, 16)
    for norm in (module for module in vae.modules() if hasattr(module, "gamma")):
        models.shaken(norm.cpu()).to(DEVICE)
    exact = wan_models.moments(vae, pixels, torch.float32)
    assert distance(TritonEncoder(read_blueprint(vae), torch.float32, signed=True)(pixels), exact) < 2e-5


@pytest.mark.slow
def test_sds_architecture_matches_diffusers():
    from scripts.stand_in import sd_architecture

    vae, (x, pixels) = sd_architecture().to(DEVICE), photos(1, 56, 40)
    exact = vae.encode(x).latent_dist.parameters
    assert distance(TritonEncoder(read_blueprint(vae), torch.float32, signed=True)(pixels), exact) < 2e-5
    ours = TritonEncoder(read_blueprint(vae), torch.float16, signed=True)(pixels)
    assert distance(ours, exact) <= distance(vae.half().encode(x.half()).latent_dist.parameters, exact)


@pytest.mark.slow
def test_the_real_vae_matches_diffusers(real):
    vae = diffusers.AutoencoderKL.from_pretrained(real("stabilityai/sd-vae-ft-mse")).to(DEVICE)
    x, pixels = photos(1, 56, 40)
    exact = vae.encode(x).latent_dist.mean
    assert distance(TritonEncoder(read_blueprint(vae), torch.float32, signed=True)(pixels)[:, :4], exact) < 1e-3
    assert distance(TritonEncoder(read_blueprint(vae), torch.float16, signed=True)(pixels)[:, :4], exact) < 0.015
