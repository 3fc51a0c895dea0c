"""Precision, memory and compiling, through the logic that every device shares."""

import json

import kit
import numpy as np
import pytest
import torch

from wdsprep import UsageError
from wdsprep.encoders.vae.encoder import VaeEncoder
from wdsprep.run.device import hardware, tuning

MEAN = {"vae.latent": "mean", "vae.store": "float32"}


@pytest.fixture
def source(tmp_path):
    return kit.write_tars(tmp_path / "in", 2, 9)


def latents(out):
    return np.stack([sample["latent"] for sample in kit.samples(out)])


def runtime(out):
    (only,) = kit.manifest(out)["runtimes"]
    return only["precisions"]["latent"]


def tamper(monkeypatch, change):
    """`change(net, pixels, latents)` returns the latents that the VAE seems to have made."""
    original = VaeEncoder.encode
    monkeypatch.setattr(
        VaeEncoder,
        "encode",
        lambda self, net, x: {"latent": change(net, x["pixels"], original(self, net, x)["latent"])},
    )


@pytest.mark.parametrize("has_bf16", [True, False])
def test_the_processor_decides_the_precision(source, encode, monkeypatch, has_bf16):
    exact = latents(encode(source, MEAN))
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: has_bf16)
    out = encode(source, MEAN, precision="auto")
    assert ("bf16" if has_bf16 else "fp32") in runtime(out)
    assert (1e-4 < kit.distance(latents(out), exact) < 0.04) == has_bf16


@pytest.mark.parametrize("factor", [1.2, float("nan")])
def test_a_precision_that_is_off_is_widened_at_the_start(source, encode, monkeypatch, capfd, factor):
    exact = kit.digests(encode(source))
    tamper(monkeypatch, lambda net, pixels, z: z * factor if net.dtype == torch.bfloat16 else z)
    assert kit.digests(encode(source, precision="bf16")) == exact
    assert "in bf16, so it runs in fp32" in capfd.readouterr().err


def test_a_later_overflow_is_redone_in_a_wider_type(source, encode, monkeypatch):
    exact = latents(encode(source, MEAN))
    tamper(monkeypatch, lambda net, pixels, z: z / 0 if net.dtype == torch.bfloat16 and len(z) == 1 else z)
    out = encode(source, MEAN, precision="bf16")
    assert kit.manifest(out)["notes"] == {"latent_widened": 2}
    np.testing.assert_array_equal(latents(out)[[8, 17]], exact[[8, 17]])


@pytest.mark.parametrize(("factor", "message"), [(1e9, "vae.store=float32"), (float("nan"), "even in fp32")])
def test_what_cannot_be_made_finite_is_never_stored(tmp_path, source, encode, monkeypatch, factor, message):
    tamper(monkeypatch, lambda net, pixels, z: z * factor)
    with pytest.raises(UsageError, match=message):
        encode(source, out=tmp_path / "out")
    assert kit.digests(tmp_path / "out") == {}


def test_out_of_memory_halves_the_batch(source, encode, monkeypatch, capfd):
    def scarce(net, pixels, z):
        if len(pixels) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return z

    exact = latents(encode(source, MEAN))
    tamper(monkeypatch, scarce)
    assert kit.distance(latents(encode(source, MEAN)), exact) < 1e-5
    assert "batches of 2" in capfd.readouterr().err


def test_a_compiler_failure_falls_back_and_says_so(source, encode, monkeypatch, capfd):
    def broken(graph, inputs):
        raise RuntimeError("no C++ compiler")

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda net, **options: real(net, backend=broken, **options))
    assert kit.digests(encode(source, compile="on")) == kit.digests(encode(source))
    assert "torch.compile failed" in capfd.readouterr().err


def test_the_choice_is_recorded_and_reused_on_resume(source, encode, monkeypatch):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda net, **options: compiled.append(options) or net)
    out = encode(source, part=(0, 2), batch_size=5)
    (record,) = (out / ".wdsprep/tuning").iterdir()
    kit.write(record, json.dumps(json.loads(record.read_text()) | {"variants": {"latent": "compiled"}}))
    encode(source, out=out)
    assert compiled == [{"dynamic": False}]
    reused = {"precisions": {"latent": "fp32"}, "forms": {"latent": "compiled"}, "batch_size": 5, "threads": 1}
    assert {"device": "cpu", **reused} in kit.manifest(out)["runtimes"]


@pytest.mark.parametrize(
    ("seconds", "samples", "variant"), [([1, 0.5], 10**6, "compiled"), ([1, 1], 10**6, ""), ([1], 100, "")]
)
def test_compiling_is_kept_only_for_a_large_job_that_gains(vae_path, monkeypatch, seconds, samples, variant):
    from wdsprep.recipe import Recipe
    from wdsprep.run.device.runner import Runner

    monkeypatch.setattr(torch, "compile", lambda net, **options: net)
    monkeypatch.setattr(tuning, "seconds_per_batch", lambda *_, times=iter(seconds): next(times))  # noqa: B008
    machine = hardware.Hardware(torch.device("cpu"), "cpu", ["fp32"], 1, 1)
    runner = Runner(Recipe(vae={"model": str(vae_path)}).bind()[0], machine, print)
    tuning._try_compiling(runner, {"pixels": torch.zeros(3, 32, 32, 3, dtype=torch.uint8)}, 8, True, samples)
    assert runner.variant == variant


def test_torchruns_thread_count_is_overridden_but_a_users_is_not(monkeypatch):
    from wdsprep.run.coordination.cluster import Cluster
    from wdsprep.run.options import Options

    monkeypatch.setattr(hardware, "usable_cores", lambda: 16)
    cluster = Cluster()
    cluster.local_world = 2
    for value, threads in (("1", 8), ("3", 3)):
        monkeypatch.setenv("OMP_NUM_THREADS", value)
        assert hardware.Hardware.detect(Options(device="cpu"), cluster).threads == threads


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    ("precision", "compile", "bound"), [("fp32", "off", 1e-4), ("auto", "off", 0.015), ("auto", "on", 0.015)]
)
def test_cuda_matches_the_cpu(tmp_path, source, encode, vae_path, precision, compile, bound):
    flags = [
        "--vae",
        vae_path,
        "--size",
        32,
        "--device",
        "cuda",
        "--precision",
        precision,
        "--compile",
        compile,
    ]
    fields = [word for path, value in MEAN.items() for word in ("--set", f"{path}={value}")]
    kit.finish(kit.start(source, "--out", tmp_path / "gpu", "--batch-size", 4, *flags, *fields))
    assert kit.distance(latents(tmp_path / "gpu"), latents(encode(source, MEAN))) < bound


def test_a_model_that_fits_only_in_half_precision_is_still_checked(source, encode, monkeypatch):
    load, loads = VaeEncoder.load, []
    monkeypatch.setattr("wdsprep.run.device.runner.Runner.use_cpu_form", lambda _: None)  # the CPU stands in for a GPU

    def scarce(self, device, dtype):
        loads.append(dtype)
        if dtype == torch.float32 and len(loads) <= 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return load(self, device, dtype)

    expected = kit.digests(encode(source, precision="bf16"))
    monkeypatch.setattr(VaeEncoder, "load", scarce)
    assert kit.digests(encode(source, precision="bf16")) == expected
    assert loads == [torch.float32] * 4 + [torch.bfloat16]
