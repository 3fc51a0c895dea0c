"""The `winograd`, `fused` and `triton` forms on clips, against torch and diffusers in float64."""

import copy
import functools

import kit
import marks
import pytest
import torch
import video_vaes
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from wdsprep.encoders.vae import VaeSpec, blueprint, chunks
from wdsprep.encoders.vae.cpu import fused, norms, onednn, winograd
from wdsprep.encoders.vae.cpu.encoder import CpuEncoder
from wdsprep.media.images.spec import ImageSpec, View
from wdsprep.media.video.spec import VideoSpec
from wdsprep.records import MAIN

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_bf16 = pytest.mark.skipif(
    not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bf16 on this processor"
)
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
# The last halves time in its first level, where the input still lacks the first convolution's bias.
MODELS = {
    "2.1": ("wan 2.1", {}),
    "2.2": ("wan 2.2", {}),
    "2.2, early": ("wan 2.2", {"temperal_downsample": [True, True, False], "dim_mult": [2, 1, 2, 2]}),
}


@pytest.fixture(autouse=True)
def exact_and_seeded(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(winograd, "MIN_CHANNELS", 8)  # so that the layers are tiled, but for the first
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@functools.cache
def model(name, width=8):
    kind, config = MODELS[name]
    return video_vaes.build(kind, base_dim=width, **config)


def pixels_for(name, *shape):
    return video_vaes.pixels_for(MODELS[name][0], *shape)


def moments(vae, pixels, dtype=torch.float64):
    return video_vaes.posterior(copy.deepcopy(vae).to(dtype), pixels).parameters.double()


def worst_frame(ours, exact):
    """The distance of each cell along time, since one wrong frame of many would hide in the whole."""
    assert ours.shape == exact.shape
    return float(((ours.cpu() - exact).square().sum((1, 3, 4)) / exact.square().sum((1, 3, 4))).sqrt().max())


class OneDnnInFp32(winograd.Fp32):
    """The `fused` form's way through time, in a precision that every processor has."""

    activated_convolution_in_time = fused.Bf16.activated_convolution_in_time

    def convolution_in_time(self, filters):
        return onednn.ConvolutionInTime(filters, torch.float32)


def build(form, vae, dtype=torch.float32, clips=True):
    plan = blueprint.read_blueprint(vae, clips)
    if form == "triton":
        pytest.importorskip("triton")
        from wdsprep.encoders.vae.gpu.encoder import TritonEncoder

        encoder = TritonEncoder(plan, dtype, signed=True).to(DEVICE)
        return lambda pixels: encoder(pixels.to(DEVICE)).cpu()
    arithmetic = {"winograd": winograd.Fp32, "fused": fused.Bf16, "fused in fp32": OneDnnInFp32}[form]
    return CpuEncoder(plan, arithmetic(), "signed")


TRITON = pytest.param("triton", marks=[pytest.mark.gpu, pytest.mark.slow])
CPU_FORMS = ["winograd", pytest.param("fused in fp32", marks=needs_onednn)]


@settings(max_examples=40)
@given(
    st.sampled_from([1, 2, 4]),
    st.tuples(st.integers(1, 21), st.integers(1, 13)),
    st.tuples(st.integers(4, 9), st.integers(4, 9)),
    st.tuples(st.integers(1, 12), st.integers(0, 12)),
    st.booleans(),
)
def test_winograd_in_time_matches_conv3d_at_any_size(monkeypatch, frames, size, widths, at_once, with_residual):
    monkeypatch.setattr(winograd, "_TILES_AT_ONCE", at_once[0])
    monkeypatch.setattr(norms, "_STRIP_VALUES", 2 ** at_once[1])
    monkeypatch.setattr(winograd, "_LARGE_TILES_BELOW", 8)
    weight, bias = torch.randn(*widths, 3, 3, 3), torch.randn(widths[0])
    x, residual = torch.randn(1 + 3 * frames, *size, widths[1]), torch.randn(3 * frames, *size, widths[0])
    padded = functional.pad(functional.silu(x.double()).movedim(-1, 0), (1, 1, 1, 1, 2, 0))
    expected = functional.conv3d(padded, weight.double(), bias.double()).movedim(0, -1)[1:] + residual * with_residual
    filters = blueprint.Filters(weight[:, :, 2], bias, padding=1, earlier=weight.unbind(2)[:2])
    convolve, past = winograd.TiledInTime(filters, winograd.Tiled(filters)), chunks.Past()
    past.window(convolve, functional.silu(x[:1]), filters.remembered)
    pairs = zip(x[1:].split(frames), residual.split(frames), strict=True)
    ours = torch.cat([convolve(chunk, plus if with_residual else None, norms.silu, past) for chunk, plus in pairs])
    assert kit.distance(ours, expected) < 2e-5


@pytest.mark.parametrize("form", CPU_FORMS)
@pytest.mark.parametrize("name", marks.slow_for(["2.2", "2.2, early"], MODELS))
def test_one_model_on_a_cpu_matches_diffusers_at_every_length(name, form):
    encode = build(form, model(name))
    for shape in ((2, 13, 3, 1), (3, 1, 1, 2), (1, 5, 1, 1), (1, 9, 2, 3)):
        pixels = pixels_for(name, *shape)
        assert worst_frame(encode(pixels), moments(model(name), pixels)) < 2e-5


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("name", "chunk_pixels"), [("2.1", 1), ("2.2", 2**22), ("2.2, early", 8 * 16 * 48)])
def test_triton_matches_diffusers_in_chunks_of_any_length(monkeypatch, name, chunk_pixels):
    encode = build("triton", model(name))
    monkeypatch.setattr("wdsprep.encoders.vae.gpu.encoder._CHUNK_PIXELS", chunk_pixels)
    for shape in ((1, 17, 3, 1), (2, 5, 1, 1), (2, 1, 1, 2)):
        pixels = pixels_for(name, *shape)
        assert worst_frame(encode(pixels), moments(model(name), pixels)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["2.1", "2.2"])
@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        pytest.param("fused", torch.bfloat16, marks=needs_bf16),
        pytest.param("triton", torch.float16, marks=pytest.mark.gpu),
    ],
)
def test_half_precision_is_no_further_from_float64_than_diffusers_is(form, dtype, name):
    vae, pixels = model(name, 16), pixels_for(name, 1, 9, 3, 2)
    exact = moments(vae, pixels)
    assert kit.distance(build(form, vae, dtype)(pixels), exact) <= kit.distance(moments(vae, pixels, dtype), exact)


@pytest.mark.parametrize("form", ["winograd", TRITON])
def test_a_still_has_the_bytes_that_it_has_among_stills(form):
    vae, pixels = model("2.2"), pixels_for("2.2", 2, 1, 1, 3)
    assert torch.equal(build(form, vae)(pixels)[:, :, 0], build(form, vae, clips=False)(pixels[:, 0]))


def test_a_clips_bytes_depend_on_no_other_clip_and_no_later_frame():
    encode, pixels = build("winograd", model("2.1")), pixels_for("2.1", 2, 13, 1, 2)
    both = encode(pixels)
    assert torch.equal(encode(pixels[1:, :9]), both[1:, :, :3])


@pytest.mark.parametrize(
    ("form", "dtype", "bound"),
    [
        ("winograd", torch.float32, 2e-5),
        pytest.param("triton", torch.float16, 5e-3, marks=TRITON.marks),
    ],
)
def test_levels_in_float16_are_taken_and_left_as_they_are(form, dtype, bound):
    """Image-to-video pipelines follow a first frame with zeros, which are level 127.5."""
    levels = pixels_for("2.1", 1, 5, 1, 2).half()
    levels[:, 1:] = 127.5
    before, encode = levels.clone(), build(form, model("2.1"), dtype)
    assert worst_frame(encode(levels), moments(model("2.1"), before)) < bound
    assert torch.equal(levels, before)


def test_surplus_frames_are_refused():
    with pytest.raises(ValueError, match=r"4k\+1 frames, and not of 7"):
        build("winograd", model("2.1"))(pixels_for("2.1", 1, 7, 1, 1))


def test_a_longer_clip_makes_no_larger_tensor():
    class Largest(TorchDispatchMode):
        values = 0

        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            result = operator(*arguments, **options or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                self.values = max(self.values, result.numel())
            return result

    encode, largest = build("winograd", model("2.1")), []
    for frames in (5, 17):
        with Largest() as watch:
            encode(pixels_for("2.1", 1, frames, 3, 3))
        largest.append(watch.values)
    assert largest[0] == largest[1]


@pytest.mark.slow
def test_winograd_stays_well_within_the_checks_bound_at_the_published_width():
    from benchmarks.launches import wan_21_architecture

    vae, pixels = wan_21_architecture(), pixels_for("2.1", 1, 9, 3, 2)
    assert worst_frame(build("winograd", vae)(pixels), moments(vae, pixels, torch.float32)) < 2e-5


@pytest.mark.slow
def test_the_form_serves_a_video_dataset_unless_it_is_tiled(tmp_path):
    view, cpu = View(MAIN, MAIN, ImageSpec(size=16), video=VideoSpec(frames=9)), torch.device("cpu")
    folder, pixels = video_vaes.saved("wan 2.1", tmp_path, base_dim=8), pixels_for("2.1", 2, 9, 2, 2)
    whole, tiled = (VaeSpec(model=folder, latent="mean", tiling=x).bind("latent", view) for x in (False, True))
    suited = [[form for form in x.forms if not form.unsuited(x, cpu, torch.float32)] for x in (whole, tiled)]
    names = [[form.name for form in forms if form.name != "triton"] for forms in suited]
    assert (names, len(suited[1])) == ([["winograd", "library"], ["library"]], 1)
    for form in suited[0]:
        latents = form.build(whole, cpu, torch.float32)(pixels, None)
        assert worst_frame(latents, video_vaes.means(model("2.1"), pixels)) < 2e-5
