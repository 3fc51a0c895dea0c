"""The check against fp32, overflows and lack of memory, through the logic that every device shares."""

import json
import multiprocessing

import kit
import numpy as np
import psutil
import pytest
import torch

from wdsprep import UsageError
from wdsprep.encoders.vae.encoder import VaeEncoder
from wdsprep.run.device import hardware
from wdsprep.run.device.runner import Runner

MEAN = {"vae.latent": "mean", "vae.store": "float32"}
AS_A_GPU = {"precision": "auto", "form": "library", "batch_size": 4, "workers": 1}


@pytest.mark.parametrize("has_bf16", [True, False])
def test_the_processor_decides_the_precision(source, encode, monkeypatch, has_bf16):
    exact = kit.stack(encode(source, MEAN))
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: has_bf16)
    out = encode(source, MEAN, precision="auto")
    assert kit.runtime(out)[1] == ("bf16" if has_bf16 else "fp32")
    assert (1e-4 < kit.distance(kit.stack(out), exact) < 0.04) == has_bf16


@pytest.mark.parametrize("factor", [1.2, float("nan")])
def test_a_precision_that_is_off_is_widened_at_the_start(source, encode, tamper, capfd, factor):
    exact = kit.digests(encode(source))
    tamper(lambda net, pixels, z: z * factor if net.dtype == torch.bfloat16 else z)
    assert kit.digests(encode(source, precision="bf16")) == exact
    assert "in bf16, so it runs in fp32" in capfd.readouterr().err


def test_a_resumed_run_that_finds_no_sample_to_check_on_still_checks(tmp_path, encode, tamper):
    source = kit.write_tars(tmp_path / "in", 1, 2)
    out = encode(source, precision="bf16")
    for name in "123":
        kit.write_tar(source / f"{name}.tar", {"bad.jpg": b""})
    kit.write_tar(source / "4.tar", kit.pairs([2]))
    tamper(lambda net, pixels, z: z * 2 if net.dtype == torch.bfloat16 else z)
    encode(source, out=out, precision="bf16")
    assert [x["precisions"]["latent"] for x in kit.manifest(out)["runtimes"]] == ["bf16", "fp32"]


@pytest.mark.parametrize(("factor", "message"), [(1e9, "vae.store=float32"), (float("nan"), "even in fp32")])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_what_cannot_be_made_finite_is_never_stored(tmp_path, source, encode, tamper, factor, message, precision):
    tamper(lambda net, pixels, z: z * factor)
    with pytest.raises(UsageError, match=message):
        encode(source, out=tmp_path / "out", precision=precision)
    assert kit.digests(tmp_path / "out") == {}


def test_out_of_memory_halves_the_batch_and_a_resumed_run_knows(source, encode, tamper, capfd):
    def scarce(net, pixels, z):
        if len(pixels) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return z

    exact = kit.stack(encode(source, MEAN))
    tamper(scarce)
    out = encode(source, MEAN, part=(0, 2))
    assert "batches of 2" in capfd.readouterr().err
    assert kit.distance(kit.stack(encode(source, MEAN, out)), exact) < 1e-5
    assert "out of memory" not in capfd.readouterr().err


class TestOverflow:
    """The samples in `white` overflow in fp16. The first three samples, which the check sees, never do."""

    @pytest.fixture
    def run(self, tmp_path, encode, tamper, like_a_gpu):
        def run(white, samples=16, bf16_factor=1.0, **options):
            def change(net, pixels, z):
                calls.append((net.dtype, len(pixels)))
                if net.dtype == torch.float16:
                    z[pixels.flatten(1).amin(1) == 255] = torch.inf
                return z * bf16_factor if net.dtype == torch.bfloat16 else z

            blank = kit.saved(kit.picture(0).point(lambda _: 255))
            files = {f"{n:03d}.jpg": blank if n in white else kit.jpeg(n) for n in range(samples)}
            source, calls = kit.write_tar(tmp_path / "a.tar", files), []
            run.exact = kit.stack(encode(source, MEAN, **AS_A_GPU | {"precision": "fp32"}))
            run.fp16 = kit.stack(encode(source, MEAN, **AS_A_GPU))
            tamper(change)
            run.calls = calls
            return encode(source, MEAN, **AS_A_GPU | options)

        return run

    def test_only_the_bad_rows_are_redone(self, run):
        out, others = run(white={5, 6}), [n for n in range(16) if n not in (5, 6)]
        assert (kit.manifest(out)["notes"], kit.runtime(out)[1]) == ({"latent_widened": 2}, "fp16")
        np.testing.assert_array_equal(kit.stack(out)[others], run.fp16[others])
        assert kit.distance(kit.stack(out)[5:7], run.exact[5:7]) < 0.1
        assert [size for dtype, size in run.calls if dtype == torch.bfloat16] == [4, 2]  # the check, and the two

    def test_the_wider_precision_is_checked_too(self, run, capfd):
        assert kit.distance(kit.stack(run(white={5}, bf16_factor=1.5))[5], run.exact[5]) < 1e-4
        assert "in bf16, so it runs in fp32" in capfd.readouterr().err

    def test_a_model_that_often_overflows_moves_up_for_good(self, run):
        out = run(white=set(range(4, 40, 4)), samples=40)
        assert (kit.manifest(out)["notes"], kit.runtime(out)[1]) == ({"latent_widened": 3}, "bf16")
        assert sum(dtype == torch.float16 for dtype, _ in run.calls) == 1 + 4  # the check, and four of ten batches
        (record,) = (out / ".wdsprep/tuning").iterdir()
        assert json.loads(record.read_text())["choices"]["latent"]["precision"] == "bf16"

    @pytest.mark.parametrize("form", ["library", pytest.param("compiled", marks=pytest.mark.slow)])
    @pytest.mark.parametrize(("room", "stays_in"), [("one model", "bf16"), ("only fp16", "fp16")])
    def test_a_device_with_no_room_for_a_second_model_goes_on(self, run, monkeypatch, room, stays_in, form):
        import weakref

        from wdsprep.run.device import model, reference

        loaded, build = weakref.WeakSet(), model.Model.__init__

        def scarce(self, encoder, form, precision, *rest):
            on_device = not isinstance(self, reference.HostModel) and hasattr(run, "calls")
            if on_device and (loaded or (room == "only fp16" and precision != "fp16")):
                raise model.TooLarge(torch.device("cpu"), "the weights")
            build(self, encoder, form, precision, *rest)
            if on_device:
                loaded.add(self)

        monkeypatch.setattr(model.Model, "__init__", scarce)
        compiled = next(x for x in VaeEncoder.forms if x.name == "compiled")
        monkeypatch.setattr(type(compiled), "build", lambda _, encoder, device, dtype: encoder.load(device, dtype))
        out = run(white={5, 9}, form=form)
        assert kit.runtime(out)[1] == stays_in
        assert kit.manifest(out)["runtimes"][0]["forms"] == {"latent": form}
        assert kit.distance(kit.stack(out), run.exact) < 0.05


@pytest.mark.slow
def test_a_worker_that_dies_while_the_model_changes_costs_only_a_retry(
    tmp_path, encode, tamper, like_a_gpu, monkeypatch
):
    unload, killed = Runner._unload, []

    def unload_and_kill(self):
        unload(self)
        if multiprocessing.active_children() and not killed:
            killed.append(multiprocessing.active_children()[0])
            worker = psutil.Process(killed[0].pid)
            worker.kill()
            kit.wait_for(lambda: kit.is_gone(worker))

    def overflow(net, pixels, z):
        return z * torch.nan if multiprocessing.active_children() and net.dtype != torch.float32 else z

    source = kit.write_tars(tmp_path / "in", 6, 16)
    monkeypatch.setattr(Runner, "_unload", unload_and_kill)
    tamper(overflow)
    assert kit.captions(encode(source, **AS_A_GPU)) == kit.numbered(range(96))
    assert killed


def test_a_model_that_fits_only_in_half_precision_is_checked_on_all_cores(source, encode, monkeypatch, capfd):
    load, loads = VaeEncoder.load, []

    def scarce(self, device, dtype):
        loads.append((dtype, torch.get_num_threads()))
        if len(loads) == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return load(self, device, dtype)

    expected = kit.digests(encode(source, precision="bf16", form="library"))
    monkeypatch.setattr(VaeEncoder, "load", scarce)
    monkeypatch.setattr("wdsprep.run.device.placement.usable_cores", lambda: 3)
    assert kit.digests(encode(source, precision="bf16", form="library")) == expected
    assert loads == [(torch.float32, 1), (torch.float32, 3), (torch.bfloat16, 1)]
    assert "batches of" not in capfd.readouterr().err
