"""Whole jobs with real values on a GPU's path, each against the same job on the CPU's path in the library's fp32.

The rehearsal has a GPU's batch sizes, half precision, repeated probes and fast resize. Its forms race, and its memory
runs out in the middle of the job.
"""

import json

import editing
import kinds
import kit
import models
import numpy as np
import pipelines
import pytest
import rehearsal
import torch
import videos
from marks import slow_but_for

from wdsprep.encoders.vae.forms import Still, Triton
from wdsprep.run.device import race
from wdsprep.run.device.engine import Engine
from wdsprep.run.device.model import Model

# The check at the start sees the first three: one that is short, one that is cut and one that is empty.
CAPTIONS = ["a cat", "a very long caption about a red fox, " * 140, "", 'a sign that says "OPEN"', "a cat", "红色的猫"]
CAPTIONS += ["two dogs on a beach at dusk, " * 4, "a hen", "", "a cow"]
SIZES = [(80, 80)] * 7 + [(150, 70), (70, 150), (150, 70)]
BUCKETS = {"image.size": 32, "image.buckets": ["32x32", "64x32", "32x64"], "image.keep": True}
CLIPS = {"image.size": 32, "image.buckets": ["32x32", "64x32", "32x64"], "video.frames": "9,17"}
CLIPS |= {"video.fps": "native", "source.unit_size": 10}  # every model finds the same clips, and they share batches


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    files = {}
    for n, (caption, size) in enumerate(zip(CAPTIONS, SIZES, strict=True)):
        files |= {f"{n}.jpg": kit.jpeg(n, size), f"{n}.txt": caption}
    return kit.write_tar(tmp_path_factory.mktemp("photos") / "photos.tar", files)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """The check at the start sees only stills."""
    files = {}
    for n, (caption, size, frames) in enumerate(
        zip(CAPTIONS, SIZES, [1, 1, 1, 20, 20, 20, 20, 12, 20, 12], strict=True)
    ):
        files |= {f"{n}.jpg": kit.jpeg(n, size)} if frames == 1 else {f"{n}.mp4": videos.mp4(n, frames, size)}
        files[f"{n}.txt"] = caption if frames == 1 else caption.replace("cat", "cat runs")  # or it is remembered
    return kit.write_tar(tmp_path_factory.mktemp("clips") / "clips.tar", files)


def without_triton(encoder, device, dtype):
    return encoder.load(device, dtype) if encoder.takes_clips else Still().build(encoder, device, dtype)


def write_edits(path, with_styles):
    files = {}
    for n, (caption, size) in enumerate(zip(CAPTIONS, SIZES, strict=True)):
        files |= {f"{n}.target.jpg": kit.jpeg(n, size), f"{n}.source.jpg": kit.jpeg(n + 20, size), f"{n}.txt": caption}
        if with_styles and n >= 3:  # so the check at the start sees no second control
            files |= {f"{n}.style.jpg": kit.jpeg(n + 40, (80, 140)), f"{n}.txt": f"{caption} in this style"}
    return kit.write_tar(path, files)


def run_out_of_memory_once(patch):
    """In each encoder's first call of the job itself. Gives the largest call of each one's check."""
    checked, failed, run, launch = {}, set(), Model.run, Engine.launch
    batches = []

    def noted_launch(self, batch):
        batches.append(batch)
        return launch(self, batch)

    def short_of_memory(self, tensors):
        name, count, encode = self.encoder.name, len(next(iter(tensors.values()))), self.encoder.encode
        if not batches:
            checked[name] = max(count, checked.get(name, 0))
        if not batches or count < 4 or name in failed:
            return run(self, tensors)

        def fail_once(net, piece):
            if name not in failed:
                failed.add(name)
                raise torch.OutOfMemoryError("out of memory")
            return encode(net, piece)

        with pytest.MonkeyPatch.context() as inner:
            inner.setitem(vars(self.encoder), "encode", fail_once)
            return run(self, tensors)

    patch.setattr(Model, "run", short_of_memory)
    patch.setattr(Engine, "launch", noted_launch)
    patch.setattr("wdsprep.run.first_look.announce_size", lambda *_: None)  # it would launch the first samples too
    return checked


@pytest.fixture
def rehearse(encode, capfd):
    def run(source, fields, interpreted=False):
        """Returns how the models ran.

        Triton's interpreter is slow. So unless `interpreted`, the library's layers run channels-last under that name.
        """
        exact = encode(source, fields, recipe=None, form="library", workers=1)
        with pytest.MonkeyPatch.context() as patch:
            rehearsal.take_the_gpus_path(patch)
            patch.setattr(race, "_WORTH_A_QUICK_TRY_SECONDS", 0)
            if not interpreted:
                patch.setattr(Triton, "build", staticmethod(without_triton))
            checked = run_out_of_memory_once(patch)
            capfd.readouterr()
            is_small = interpreted or "video.frames" in fields
            options = {"batch_size": 7} if is_small else {}
            out = encode(source, fields, recipe=None, precision="auto", workers=1, **options)
            warnings = [line for line in capfd.readouterr().err.splitlines() if "warning" in line]
        (runtime,) = kit.manifest(out)["runtimes"]
        assert sorted(line.split()[4] for line in warnings if "out of memory" in line) == sorted(runtime["forms"])
        assert [line for line in warnings if "out of memory" not in line and "empty caption" not in line] == []
        for name in (name for name, precision in runtime["precisions"].items() if precision != "fp32"):
            assert checked[name] >= (7 if is_small else 16)
        if runtime["forms"].get("latent") in ("triton", "2d"):  # so there were several forms
            (tuning,) = out.glob(".wdsprep/tuning/*")
            assert "library" in json.loads(tuning.read_text())["choices"]["latent"]["raced"]
        compare(out, exact)
        return runtime

    return run


def compare(out, exact):
    assert kit.manifest(out)["notes"] == kit.manifest(exact)["notes"]
    ours, theirs = ({x["json"]["source_key"]: kinds.decoded(x) for x in kit.samples(folder)} for folder in (out, exact))
    assert len(ours) == len(CAPTIONS)
    for key, sample in ours.items():
        assert sample.keys() == theirs[key].keys()
        for name, value in theirs[key].items():
            if isinstance(value, np.ndarray) and (value.dtype.kind == "f" or name == "png") and value.any():
                assert kit.distance(sample[name], value) < 0.05, (name, key)
            else:
                assert np.array_equal(sample[name], value), (name, key)
    kept = [key for key in ours if "png" in ours[key]]  # none in a video dataset
    assert not kept or any(not np.array_equal(ours[x]["png"], theirs[x]["png"]) for x in kept)  # by the fast resize


@pytest.mark.parametrize("family", slow_but_for(["SDXL"], pipelines.BUILDERS))
def test_each_family(tmp_path, photos, rehearse, family):
    runtime = rehearse(photos, BUCKETS | {"model": pipelines.saved(tmp_path / "model", family)})
    assert "fp32" not in runtime["precisions"].values()


@pytest.mark.parametrize("family", editing.FAMILIES)
@pytest.mark.slow
def test_each_editing_family(tmp_path, rehearse, family):
    fields = {"model": pipelines.saved(tmp_path / "model", family), "views.control.file": "source.jpg"}
    fields |= {"image.resample": "bicubic", "prompt.empty_instruction": family.startswith("Qwen")}
    if family not in editing.TAKE_ONE:
        fields |= {"views.control2.file": "style.jpg", "views.control2.optional": True}
    if family == "Qwen-Image 2.1":  # its text encoder takes no smaller picture as it is
        fields |= {"image.size": 64, "image.buckets": ["64x64", "128x64", "64x128"]}
    edits = write_edits(tmp_path / "edits.tar", with_styles="views.control2.file" in fields)
    assert "fp32" not in rehearse(edits, BUCKETS | fields)["precisions"].values()


@pytest.mark.parametrize("kind", slow_but_for(["t5 text", "dinov2"], models.EVERY_KIND))
def test_each_kind_of_encoder(tmp_path, photos, rehearse, kind):
    runtime = rehearse(photos, models.fields_for(kind, tmp_path / "model") | BUCKETS)
    gives_codes = kind == "plug-in"  # which a rounding would flip
    assert ("fp32" in runtime["precisions"].values()) == gives_codes


# One model of each family. Together they have every kind of VAE and of first frame.
@pytest.mark.parametrize(
    "model", [{"Wan": "Wan 2.2 5B", "CogVideoX I2V": "CogVideoX 1.5 I2V"}.get(name, name) for name in pipelines.VIDEO]
)
@pytest.mark.slow
def test_each_video_pipeline_on_clips(tmp_path, clips, rehearse, model):
    precisions = rehearse(clips, CLIPS | {"model": pipelines.saved(tmp_path / "model", model)})["precisions"]
    assert set(precisions.values()) == {"fp16"}
    assert any(name.startswith("first_") for name in precisions) == model.endswith("I2V")


def test_a_plugin_that_reads_captions(tmp_path, photos, rehearse):
    code = """
import torch

class Letters(torch.nn.Linear):
    def __init__(self):
        super().__init__(256, 8)

    def forward(self, captions):
        counts = [torch.tensor(list(b" " + text.encode())).bincount(minlength=256) for text in captions]
        return super().forward(torch.stack(counts).float().log1p())
"""
    plugin = {"use": f"{kit.write(tmp_path / 'letters.py', code)}:Letters", "input": "text"}
    assert rehearse(photos, BUCKETS | {"vae": "none", "custom.c": plugin})["precisions"] == {"c": "fp16"}


@pytest.mark.parametrize("family", ["SD 1.5", "Qwen-Image"])
@pytest.mark.slow
def test_the_triton_form_in_a_whole_job(tmp_path, photos, rehearse, monkeypatch, family):
    monkeypatch.setattr(race, "_MIN_GAIN", 10**9)  # interpreted, it would lose the race
    fields = BUCKETS | {"model": pipelines.saved(tmp_path / "model", family), "prompt": "none"}
    assert rehearse(photos, fields, interpreted=True)["forms"] == {"latent": "triton"}
