"""The first frame's columns where they meet flips, stills, other latents, and changes of a dataset."""

import shutil

import kit
import numpy as np
import pipelines
import pytest
import torch
import video_sets
from PIL import Image
from torchvision.transforms.functional import normalize
from video_sets import FIELDS, SIZE

import wdsprep
from wdsprep.encoders.vae import pretrained

pytestmark = pytest.mark.slow

CAPTIONS = ["0", "1"]
CPU = "--device", "cpu", "--precision", "fp32", "--threads", 1


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return pipelines.saved(tmp_path_factory.mktemp("wan"), "Wan I2V")


@pytest.fixture
def source(tmp_path):
    return video_sets.write(tmp_path / "videos", "Wan", CAPTIONS)


@torch.no_grad()
def wans_own(pipeline, frame, length):
    """The latent without its mask, and the states."""
    picture, (width, height) = Image.fromarray(frame), SIZE
    pixels = pipeline.video_processor.preprocess(picture, height, width)
    _, condition = pipeline.prepare_latents(pixels, 1, 4, height, width, length, torch.float32, "cpu")
    return {"first_latent": condition[0, 4:], "first_hidden": pipeline.encode_image(picture, "cpu")[0]}


def check_wan(out, lengths, suffixes=("",)):
    """`lengths` are by caption."""
    pipeline, samples = pipelines.build("Wan I2V"), list(wdsprep.Dataset(out))  # with the columns that were added
    assert sorted(sample["txt"] for sample in samples) == sorted(lengths)
    for sample in samples:
        frame = video_sets.frames_of(int(sample["txt"]))[0]
        for suffix in suffixes:
            own = wans_own(pipeline, frame[:, ::-1] if suffix else frame, lengths[sample["txt"]])
            for name, exact in own.items():
                assert sample[name + suffix].shape == exact.shape
                assert kit.distance(sample[name + suffix], exact) < 1e-3, name + suffix


def test_flips_stills_and_fresh_latents_on_one_copy_of_the_vae(wan, source, encode, cli, monkeypatch):
    kit.write_files(source, {"2.png": kit.saved(Image.fromarray(video_sets.frames_of(2)[0]), "PNG"), "2.txt": "2"})
    loads, load_vae = [], pretrained.load_vae
    monkeypatch.setattr(pretrained, "load_vae", lambda *given: loads.append(given) or load_vae(*given))
    fields = FIELDS | {"model": wan, "image.flip": True, "vae.latent": "moments", "video.frames": "9,17"}
    out = encode(source, fields, recipe=None, form="library")
    assert len(loads) == 1
    check_wan(out, {"0": 17, "1": 17, "2": 1}, ("", "_flip"))
    cli("verify", out, "--deep")

    pipeline, seen = pipelines.build("Wan I2V"), set()
    loader = wdsprep.Loader(out, 1, flip=True, draw=True, frames=9)
    for batch in (batch for _ in range(4) for batch in loader):
        frame, is_flipped = video_sets.frames_of(int(batch["txt"][0]))[0], bool(batch["flipped"])
        assert batch["latent"].shape == batch["first_latent"].shape
        for name, exact in wans_own(pipeline, frame[:, ::-1] if is_flipped else frame, int(batch["frames"])).items():
            assert kit.distance(batch[name][0], exact) < 1e-3
        seen.add((int(batch["frames"]), is_flipped))
    assert {(9, False), (9, True)} <= seen


def test_they_are_dropped_added_and_updated_as_any_column(wan, source, encode, cli):
    out = encode(source, FIELDS | {"model": wan}, recipe=None)
    assert "drop those too" in cli("drop", out, "--column", "latent", status=2).err
    cli("drop", out, "--column", "first_latent", "--column", "first_hidden")
    assert [name for name in kit.manifest(out)["columns"] if name.startswith("first")] == []
    cli("add", out, "--model", wan, *CPU)
    check_wan(out, {"0": 17, "1": 17})
    video_sets.write(source.with_name("more"), "Wan", [*CAPTIONS, "2"])
    for name in ("2.mp4", "2.txt"):
        shutil.copy(source.with_name("more") / name, source)
    cli("encode", source, "--out", out, "--update", *CPU)
    check_wan(out, {"0": 17, "1": 17, "2": 17})
    cli("verify", out)


@torch.no_grad()
def test_the_resize_of_wans_original_code(wan, source, encode):
    fields = FIELDS | {"model": wan, "prompt": "none", "vae": "none", "first_hidden.resize": "original"}
    pipeline, (sample, _) = pipelines.build("Wan I2V"), kit.samples(encode(source, fields, recipe=None))
    signed = kit.signed(video_sets.frames_of(int(sample["txt"]))[0])
    squashed = torch.nn.functional.interpolate(signed, (28, 28), mode="bicubic", align_corners=False) / 2 + 0.5
    values = normalize(squashed, pipeline.image_processor.image_mean, pipeline.image_processor.image_std)
    exact = pipeline.image_encoder(values, output_hidden_states=True).hidden_states[-2][0]
    assert kit.distance(sample["first_hidden"], exact) < 1e-3


def test_a_remix_keeps_them_only_if_asked(wan, source, encode, cli, tmp_path):
    out = encode(source, FIELDS | {"model": wan}, recipe=None)
    for asked, first_latent in (("latent", None), ("first_latent", "padded")):
        cli("remix", out, "--out", tmp_path / asked, "--columns", asked)
        manifest = kit.manifest(tmp_path / asked)
        assert manifest["columns"].keys() == {asked, "latent", "json"}
        assert (manifest["recipe"]["first_latent"], manifest["recipe"]["first_hidden"]) == (first_latent, None)


def test_a_pipeline_is_not_added_to_clips_of_another_rate(wan, source, encode, cli):
    out = encode(source, FIELDS | {"vae": "none", "measure": True, "video.frames": 9, "video.fps": 12}, recipe=None)
    assert "12 frames a second" in cli("add", out, "--model", wan, *CPU, status=2).err
    cli("add", out, "--model", wan, "--set", "video.fps=12", *CPU)
    assert {"latent", "first_latent", "first_hidden"} <= kit.manifest(out)["columns"].keys()


@torch.no_grad()
def test_cogvideox_draws_its_first_frame_with_noise_of_its_own(tmp_path, encode, cli):
    model = "CogVideoX 1.5 I2V"
    fields = FIELDS | {"model": pipelines.saved(tmp_path / "model", model), "prompt": "none", "vae.store": "float32"}
    out = encode(video_sets.write(tmp_path / "videos", model, CAPTIONS), fields, recipe=None)
    vae = pipelines.build(model).vae
    assert kit.manifest(out)["columns"]["first_latent"]["normalization"]["scale"] == pytest.approx([1 / 0.7] * 4)
    for sample in kit.samples(out):
        pixels = torch.from_numpy(video_sets.frames_of(int(sample["txt"]))).permute(3, 0, 1, 2)[None] / 127.5 - 1
        first, whole = vae.encode(pixels[:, :, :1]).latent_dist, vae.encode(pixels).latent_dist
        noise = ((torch.tensor(sample["first_latent"])[None, :, None] * 0.7 - first.mean) / first.std).flatten()
        other = ((torch.tensor(sample["latent"])[None] / 0.7 - whole.mean) / whole.std)[:, :, 0].flatten()
        assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 1), abs=0.2)
        assert abs(np.corrcoef(noise, other)[0, 1]) < 0.2
    cli("verify", out, "--deep")


def test_the_first_frames_mean_beside_a_drawn_latent(tmp_path, encode):
    model = "Wan 2.2 5B"
    fields = FIELDS | {"model": pipelines.saved(tmp_path / "model", model), "prompt": "none"}
    source = video_sets.write(tmp_path / "videos", model, CAPTIONS)
    means, drawn = (encode(source, fields | more, recipe=None) for more in ({}, {"vae.latent": "sample"}))
    assert kit.distance(kit.stack(drawn, "first_latent"), kit.stack(means, "latent")[:, :, 0]) < 1e-3
    assert kit.distance(kit.stack(drawn, "latent"), kit.stack(means, "latent")) > 0.1
