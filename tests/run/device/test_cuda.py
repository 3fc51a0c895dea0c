"""Whole jobs on a real CUDA device, against the same jobs on the CPU."""

import kinds
import kit
import models
import numpy as np
import pipelines
import pytest
import torch
import wan_models

from wdsprep.run.device.engine import Engine

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def worst_distance(out, exact):
    ours, theirs = (list(map(kinds.decoded, kit.samples(folder))) for folder in (out, exact))
    names = [name for name, value in theirs[0].items() if isinstance(value, np.ndarray) and value.dtype.kind == "f"]
    return max(kit.distance(*(np.concatenate([x[name].ravel() for x in y]) for y in (ours, theirs))) for name in names)


@pytest.mark.parametrize(
    ("form", "precision", "bound"),
    [
        ("library", "fp32", 1e-4),
        ("triton", "fp32", 1e-4),
        ("library", "auto", 0.015),
        ("triton", "auto", 0.015),
        ("compiled", "auto", 0.015),
    ],
)
def test_each_form_matches_the_cpu_and_repeats_its_bytes(source, encode, form, precision, bound):
    fields, options = {"vae.store": "float32"}, {"device": "cuda", "form": form, "precision": precision}
    source = kit.write_files(
        source.parent / "exact", {f"{n}.png": kit.saved(kit.picture(n, (32, 32)), "PNG") for n in range(9)}
    )
    out = encode(source, fields, batch_size=4, **options)
    assert kit.runtime(out) == (form, precision.replace("auto", "fp16"))
    assert worst_distance(out, encode(source, fields)) < bound
    assert kit.digests(encode(source, fields, batch_size=4, **options)) == kit.digests(out)


@pytest.mark.parametrize(("precision", "bound"), [("fp32", 1e-4), ("auto", 0.015)])
@pytest.mark.parametrize("kind", ["qwen-image", "wan 2.2"])
def test_wans_architecture_takes_the_triton_form_and_matches_the_cpu(tmp_path, encode, kind, precision, bound):
    files = {f"{n}.png": kit.saved(kit.picture(n, (32, 32)), "PNG") for n in range(9)}
    source = kit.write_files(tmp_path / "exact", files)
    fields = {"vae.model": models.save(tmp_path / "vae", wan_models.build(kind, 24)), "vae.store": "float32"}
    out = encode(source, fields, device="cuda", precision=precision, batch_size=4)
    assert kit.runtime(out) == ("triton", precision.replace("auto", "fp16"))
    assert worst_distance(out, encode(source, fields)) < bound


def test_the_default_is_the_triton_form(tmp_path, source, vae_path):
    kit.finish(kit.start(source, "--out", tmp_path / "out", "--vae", vae_path, "--size", 32))
    assert kit.runtime(tmp_path / "out") == ("triton", "fp16")


@pytest.mark.parametrize("kind", models.EVERY_KIND)
def test_each_encoder_matches_the_cpu_and_never_waits_while_it_is_launched(tmp_path, encode, monkeypatch, kind):
    launch = Engine.launch

    def strictly(engine, batch):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(engine, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    files = {f"{n}.png": kit.saved(kit.picture(n, (32, 32)), "PNG") for n in range(6)}
    source = kit.write_tar(tmp_path / "a.tar", files | {f"{n}.txt": "a dog " * n for n in range(6)})
    fields = models.fields_for(kind, tmp_path / "model")
    exact = encode(source, fields)
    monkeypatch.setattr(Engine, "launch", strictly)
    assert worst_distance(encode(source, fields, device="cuda", precision="auto", batch_size=4), exact) < 0.02


@pytest.mark.parametrize("family", ["FLUX.2 Klein", "Qwen-Image", "Wan"])
def test_a_pipeline_in_bf16_matches_the_cpu(tmp_path, source, encode, family):
    pipeline = pipelines.build(family)
    pipeline.text_encoder.bfloat16()
    pipeline.save_pretrained(tmp_path / "model")
    fields = {"model": tmp_path / "model", "image.size": 32, "image.buckets": False}
    exact, out = (
        encode(source, fields, recipe=None),
        encode(source, fields, recipe=None, device="cuda", precision="auto"),
    )
    for ours, theirs in zip(kit.samples(out), kit.samples(exact), strict=True):
        assert kit.distance(ours["prompt_hidden"], theirs["prompt_hidden"]) < 0.05
