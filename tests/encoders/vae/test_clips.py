"""The VAEs on clips, held against diffusers' own `encode` on small random models."""

import functools

import kit
import models
import numpy as np
import pipelines
import pytest
import torch
import video_vaes
from video_vaes import KINDS

from wdsprep import UsageError
from wdsprep.dataset.columns import CLIP_AXES, CUT_FROM, CUT_STEP, TIME_STRIDE
from wdsprep.dataset.noise import latent_noise
from wdsprep.encoders.base import Rows
from wdsprep.encoders.vae import VaeSpec, streaming
from wdsprep.media.images.spec import ImageSpec, View
from wdsprep.media.video.spec import VideoSpec
from wdsprep.records import MAIN

pytestmark = pytest.mark.slow
CPU, CLOSE = torch.device("cpu"), 2e-5


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda kind: video_vaes.saved(kind, tmp_path_factory.mktemp("vae")))


def bound(model, frames=(1, 9, 17), flip=False, **fields):
    video = None if frames is None else VideoSpec(frames=frames)
    view = View(MAIN, MAIN, ImageSpec(size=64, flip=flip), video=video)
    return VaeSpec(**{"model": model, "latent": "mean", "store": "float32"} | fields).bind("latent", view)


@torch.inference_mode()
def encoded(encoder, net, pixels):
    """The columns, as a worker, the device and the writer make them."""
    frames = pixels.shape[1] if encoder.view.has_time else 1
    seeds = [(0, n) for n in range(len(pixels))]
    rows = Rows((pixels.shape[-2], pixels.shape[-3]), [""] * len(pixels), seeds, frames=frames)
    tensors = {name: torch.as_tensor(x) for name, x in encoder.prepare(rows).tensors.items()}
    outputs = encoder.encode(net, tensors | {encoder.view.tensor: pixels})
    return encoder.finish({name: x.numpy() for name, x in outputs.items()}, tensors)


def loaded(model, **fields):
    encoder = bound(model, **fields)
    return functools.partial(encoded, encoder, encoder.load(CPU, torch.float32))


@pytest.mark.parametrize("kind", KINDS)
def test_moments_are_diffusers_own_and_prefixes_are_as_the_column_says(folder_of, kind):
    vae, step = video_vaes.build(kind), KINDS[kind].step
    pixels = video_vaes.pixels_for(kind, 2, 1 + 3 * step, 2, 3)
    whole, [column] = video_vaes.posterior(vae, pixels), bound(folder_of(kind)).columns()
    run = loaded(folder_of(kind), latent="moments")
    mean, deviation = np.split(run(pixels)["latent"], 2, 1)
    assert kit.distance(mean, video_vaes.normalized(vae, whole.mean)) < CLOSE
    assert kit.distance(mean + deviation, video_vaes.normalized(vae, whole.mean + whole.std)) < CLOSE

    settings = column.settings
    assert (column.axes, column.shape[:2], settings["stride"]) == (CLIP_AXES, (4, None), KINDS[kind].stride)
    assert (settings[TIME_STRIDE], settings[CUT_STEP]) == (KINDS[kind].time_stride, step)
    for k in range(3):
        prefix = pixels[:, : 1 + k * step]
        alone = video_vaes.means(vae, prefix)
        assert alone.shape[2] == 1 + k * step // settings[TIME_STRIDE]
        assert kit.distance(run(prefix)["latent"][:, :4], alone) < CLOSE
        assert (kit.distance(mean[:, :, : alone.shape[2]], alone) < CLOSE) == (k >= settings[CUT_FROM])


@pytest.mark.parametrize("kind", KINDS)
def test_a_still_is_the_same_in_both_kinds_of_dataset(folder_of, kind):
    pixels, vae = video_vaes.pixels_for(kind, 2, 1, 2, 3), video_vaes.build(kind)
    still = loaded(folder_of(kind), frames=None, latent="sample")(pixels[:, 0])["latent"]
    posterior, noise = video_vaes.posterior(vae, pixels), [latent_noise((0, n), MAIN, False, (4, 2, 3)) for n in (0, 1)]
    drawn = posterior.mean + posterior.std * torch.tensor(np.stack(noise))[:, :, None]
    assert kit.distance(still, video_vaes.normalized(vae, drawn)[:, :, 0]) < CLOSE
    assert kit.distance(loaded(folder_of(kind), latent="sample")(pixels)["latent"][:, :, 0], still) < CLOSE


def test_a_drawn_latent_begins_with_the_shorter_clips(folder_of):
    pixels, run = video_vaes.pixels_for("wan 2.1", 2, 13, 2, 3), loaded(folder_of("wan 2.1"), latent="sample")
    whole = run(pixels)["latent"]
    assert kit.distance(whole[:, :, :2], run(pixels[:, :5])["latent"]) < CLOSE
    vae = video_vaes.build("wan 2.1")
    spread = video_vaes.posterior(vae, pixels).std / torch.tensor(vae.config.latents_std).view(-1, 1, 1, 1)
    noise = (torch.tensor(whole) - video_vaes.means(vae, pixels)) / spread
    assert 0.8 < noise.std(2).square().mean() < 1.2  # no two frames share theirs


def test_flips_and_uint8(folder_of):
    pixels, vae = video_vaes.pixels_for("wan 2.2", 2, 9, 2, 3), video_vaes.build("wan 2.2")
    arrays = loaded(folder_of("wan 2.2"), flip=True, store="uint8")(pixels)
    for name, seen in (("latent", pixels), ("latent_flip", pixels.flip(3))):
        expected, ranges = video_vaes.means(vae, seen).numpy(), arrays[f"{name}_range"]
        assert (arrays[name].dtype, arrays[name].shape, ranges.shape) == (np.uint8, (2, 4, 3, 2, 3), (2, 4, 2))
        low, high = ranges.transpose(2, 0, 1)[..., None, None, None]
        assert np.all(np.abs(low + arrays[name] / 255 * (high - low) - expected) < 0.51 * (high - low) / 255)


@pytest.mark.parametrize("kind", ["wan 2.1", "hunyuanvideo 1.5", "ltx 0.9.5", "cogvideox"])
def test_no_layer_sees_a_whole_clip_and_a_failed_call_leaves_nothing_behind(folder_of, kind):
    encoder, step = bound(folder_of(kind)), KINDS[kind].step
    net, pixels, lengths = encoder.load(CPU, torch.float32), video_vaes.pixels_for(kind, 1, 1 + 4 * step, 1, 2), []

    def fail_on_the_third_chunk(layer, inputs):
        lengths.append(inputs[0].shape[2])
        if len(lengths) == 3:
            raise torch.OutOfMemoryError

    [first_layer] = (x for name, x in net.named_modules() if name.endswith(".conv_in"))
    first_layer.register_forward_pre_hook(fail_on_the_third_chunk)
    with pytest.raises(torch.OutOfMemoryError):
        encoded(encoder, net, 255 - pixels)
    assert not any(x is not None for x in getattr(net.raw.vae, "_enc_feat_map", []))
    expected = video_vaes.means(video_vaes.build(kind), pixels)
    assert kit.distance(encoded(encoder, net, pixels)["latent"], expected) < CLOSE
    assert max(lengths) <= step + 1


def test_layers_that_no_longer_stream_exactly_are_refused(folder_of, monkeypatch):
    monkeypatch.delitem(streaming._STAND_INS, "HunyuanVideo15AttnBlock")  # as if diffusers had renamed it
    with pytest.raises(UsageError, match="this version of diffusers has changed the layers"):
        loaded(folder_of("hunyuanvideo 1.5"))


@pytest.mark.parametrize(
    ("kind", "columns"), [("wan 2.1", 34), ("hunyuanvideo 1.5", 18), ("ltx", 18), ("cogvideox", 48)]
)
def test_tiles_only_when_asked_and_then_as_diffusers_does(folder_of, kind, columns):
    vae, pixels = video_vaes.build(kind), video_vaes.pixels_for(kind, 1, 9, 1, columns)
    whole = video_vaes.means(vae, pixels)
    vae.enable_tiling()
    tiled = video_vaes.means(vae, pixels)
    assert kit.distance(tiled, whole) > 10 * CLOSE
    assert kit.distance(loaded(folder_of(kind))(pixels)["latent"], whole) < CLOSE
    assert kit.distance(loaded(folder_of(kind), tiling=True)(pixels)["latent"], tiled) < CLOSE
    assert [bound(folder_of(kind), tiling=x).columns()[0].settings.get("tiling") for x in (False, True)] == [None, True]


def test_ltx_finds_its_statistics_among_shards(tmp_path):
    vae = video_vaes.build("ltx", scaling_factor=0.5)
    vae.save_pretrained(tmp_path, max_shard_size="100KB")
    pixels = video_vaes.pixels_for("ltx", 1, 9, 1, 2)
    assert kit.distance(loaded(str(tmp_path))(pixels)["latent"], video_vaes.means(vae, pixels)) < CLOSE


@pytest.mark.parametrize(
    ("kind", "frames", "message"),
    [
        ("wan 2.1", (17, 80), r"4k\+1 frames, and 80 is not one; use 77 or 81 in --frames"),
        ("hunyuanvideo 1.5", (2,), "use 1 or 5"),
        ("ltx", (21,), "use 17 or 25"),
        ("cogvideox", (13,), "use 9 or 17"),
        ("wan 2.1", (), "give their lengths, as in --frames"),
    ],
)
def test_a_bad_length_is_refused(folder_of, kind, frames, message):
    with pytest.raises(UsageError, match=message):
        bound(folder_of(kind), frames)


def test_a_surplus_frame_is_never_dropped(folder_of):
    with pytest.raises(UsageError, match="6 is not one"):
        loaded(folder_of("wan 2.1"))(video_vaes.pixels_for("wan 2.1", 1, 6, 1, 1))


@pytest.mark.parametrize(
    "name", ["AutoencoderKL", "AutoencoderKLQwenImage", "AutoencoderKLHunyuanVideo", "AutoencoderKLLTX2Video"]
)
def test_other_vaes_are_refused_for_clips_by_name(tmp_path, name):
    pipelines.recent(name)
    (tmp_path / "config.json").write_text(f'{{"_class_name": "{name}"}}')
    with pytest.raises(UsageError, match=f"is an {name}, which wdsprep does not run on clips"):
        bound(str(tmp_path))


def test_a_plug_in_is_refused_for_clips_and_a_picture_vae_does_not_tile(tmp_path):
    plugin = models.encoder_fields("plug-in vae", tmp_path / "own")["vae"]
    with pytest.raises(UsageError, match="is a plug-in, which wdsprep does not run on clips"):
        VaeSpec(**plugin).bind("latent", View(MAIN, MAIN, ImageSpec(), video=VideoSpec(frames=5)))
    with pytest.raises(UsageError, match="vae.tiling is for the VAE of Wan"):
        bound(models.encoder_fields("kl", tmp_path / "kl")["vae"], frames=None, tiling=True)
