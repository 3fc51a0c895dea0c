"""Whole jobs on videos: what they store, against diffusers on the same frames, and the way back to pixels."""

import sys

import kit
import numpy as np
import pipelines
import pytest
import torch
import video_vaes
import videos
from PIL import Image
from torch.nn.modules.module import register_module_forward_pre_hook
from video_vaes import KINDS

import wdsprep
from wdsprep import UsageError

pytestmark = pytest.mark.slow
EXACT = {"image.size": "64x32", "video.frames": "9,17", "vae.store": "float32"}


def lossless(seed, frames):
    """The frames, and a file that gives exactly those."""
    pixels = videos.scene(seed, frames, (64, 32))
    if frames == 1:
        return pixels, "png", kit.saved(Image.fromarray(pixels[0]), "PNG")
    return pixels, "webp", videos.animation(pixels, format="WEBP")


@pytest.mark.parametrize("kind", KINDS)
def test_clips_stills_flips_and_controls_are_diffusers_and_decode_as_it_does(tmp_path, encode, kind):
    files, expected, vae = {}, {}, video_vaes.build(kind)
    for name, frames, kept, control_frames in (("long", 20, 17, 20), ("short", 12, 9, 1), ("still", 1, 1, 1)):
        (main, suffix, data), (control, its_suffix, its_data) = lossless(name, frames), lossless(frames, control_frames)
        files |= {f"{name}.{suffix}": data, f"{name}.control.{its_suffix}": its_data, f"{name}.txt": name}
        expected[name] = {"latent": main[:kept], "latent_flip": main[:kept, :, ::-1], "control_latent": control[:kept]}
    fields = EXACT | {
        "vae.model": video_vaes.saved(kind, tmp_path / "vae"),
        "vae.latent": "moments",
        "image.flip": True,
    }
    out = encode(kit.write_tar(tmp_path / "in.tar", files), fields | {"views.control.file": "control.*"})
    samples = {sample["txt"]: sample for sample in kit.samples(out)}
    assert samples.keys() == expected.keys()
    for name, sample in samples.items():
        for column, frames in expected[name].items():
            means = video_vaes.means(vae, frames[None].copy())[0]
            assert sample[column].shape == (8, *means.shape[1:])
            assert kit.distance(sample[column][:4], means) < 1e-4, (name, column)
        raw = video_vaes.posterior(vae, expected[name]["latent"][None]).mean
        options = {"temb": torch.zeros(1)} if kind == "ltx 0.9.5" else {}
        theirs = ((vae.decode(raw, **options).sample[0].transpose(0, 1) + 1) * 127.5).clamp(0, 255)
        ours = wdsprep.decode_latents(sample["latent"], out)
        assert (ours.dtype, ours.shape) == (torch.uint8, (len(expected[name]["latent"]), 3, 32, 64))
        assert kit.psnr(ours, theirs) > 50
    both = wdsprep.decode_latents(np.stack([samples["short"][x] for x in ("latent_flip", "latent")]), out)
    assert both[1].equal(wdsprep.decode_latents(samples["short"]["latent"], out))
    with pytest.raises(UsageError, match=r"4 channels as \[C, T, h, w\]"):
        wdsprep.decode_latents(samples["still"]["latent"][:, 0], out)


def test_hunyuanvideos_decoder_never_holds_a_whole_clip(tmp_path, encode):
    source = kit.write_tar(tmp_path / "in.tar", {"a.mp4": videos.mp4(0), "a.txt": "a"})
    out = encode(source, EXACT | {"vae.model": video_vaes.saved("hunyuanvideo 1.5", tmp_path / "vae")})
    lengths = []
    with register_module_forward_pre_hook(lambda x, given: lengths.append((type(x), given[0].shape[2]))):
        assert len(wdsprep.decode_latents(kit.samples(out)[0]["latent"], out)) == 17
    assert max(frames for kind, frames in lengths if kind is torch.nn.Conv3d) == 4 + 2  # a cell's, and the two before


@pytest.mark.parametrize("model", ["HunyuanVideo 1.5 I2V", "Wan I2V", "LTX"])
def test_a_video_pipeline_on_the_hub_gives_what_its_folder_does(tmp_path, encode, hub, model):
    source = kit.write_tar(tmp_path / "in.tar", {"a.mp4": videos.mp4(0, fps=24), "a.txt": 'a sign that says "OPEN"'})
    hub.commit(kit.read_files(folder := pipelines.saved(tmp_path / "model", model)))
    fields = {"image.size": 32, "video.frames": 9}
    local, remote = (encode(source, fields | {"model": name}, recipe=None) for name in (folder, "own/name"))
    assert kit.digests(local) == kit.digests(remote)
    assert not [entry.path for entry in hub.log if "/transformer/diffusion" in entry.path]


@pytest.fixture
def refusal(tmp_path, cli):
    """The last line of a job that must write nothing."""

    def run(*flags):
        source = kit.write_tar(tmp_path / "in.tar", {"a.mp4": videos.mp4(0), "a.txt": "a"})
        error = cli("encode", source, "--out", tmp_path / "out", "--size", 32, *flags, status=2).err
        assert not list(tmp_path.glob("out/*.tar"))
        print(error)
        return error.splitlines()[-1]

    return run


@pytest.mark.parametrize(
    ("family", "flag", "more", "words"),
    [
        ("Wan", "--model", ["--frames", 80], "use 77 or 81 in --frames"),
        ("Wan", "--vae", ["--frames", 17, "--form", "compiled"], "--form compiled cannot run"),
        ("SD 1.5", "--model", ["--frames", 17], "which makes pictures; leave --frames"),
        ("SD 1.5", "--vae", ["--frames", 17], "AutoencoderKL, which wdsprep does not run on clips"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(tmp_path, refusal, family, flag, more, words):
    assert words in refusal(flag, pipelines.saved(tmp_path / "model", family), *more)


def test_without_pyav_the_job_says_what_to_install(tmp_path, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert "[video]" in refusal("--model", pipelines.saved(tmp_path / "model", "Wan"))
