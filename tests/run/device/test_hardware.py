"""Devices and defaults on machines that are described here, not present."""

from types import SimpleNamespace

import kit
import pytest
import torch

from wdsprep import UsageError
from wdsprep.pipeline.dispatcher import batches_in_shared_memory
from wdsprep.run.coordination.messages import Inventory, Placement
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.device.placement import place_ranks
from wdsprep.run.options import Options

CARDS = [f"card {number}" for number in range(4)]


def placed(inventories, asked="auto", warn=pytest.fail):
    return [(placement.device, placement.cores) for placement in place_ranks(inventories, asked, warn)]


def test_ranks_that_see_all_cards_and_cores_divide_them():
    inventories = [Inventory(host=host, cards=CARDS, affinity=range(16), cores=16) for host in "abab"]
    assert placed(inventories) == [("cuda:0", 8), ("cuda:0", 8), ("cuda:1", 8), ("cuda:1", 8)]
    assert [x.is_first_on_host for x in place_ranks(inventories, "auto", print)] == [True, True, False, False]


@pytest.mark.parametrize("asked", ["auto", "cuda", "cuda:0"])
def test_under_slurm_each_task_uses_its_one_card_and_all_its_cores(asked):
    inventories = [
        Inventory(host="a", cards=[card], affinity=[2 * n, 2 * n + 1], cores=2) for n, card in enumerate(CARDS)
    ]
    assert placed(inventories, asked) == [("cuda:0", 2)] * 4


def test_ranks_share_a_card_only_when_told_to():
    inventories, warnings = [Inventory(host="a", cards=CARDS[:1])] * 2, []
    with pytest.raises(UsageError, match="no cuda:1 on a.*--device cuda:0"):
        placed(inventories)
    assert placed(inventories, "cuda:0", warnings.append) == [("cuda:0", 1)] * 2
    assert "ranks 0 and 1 share one GPU" in warnings[0]


@pytest.fixture
def old_driver(monkeypatch):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update it.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", refuse)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_an_old_driver_stops_the_job_with_one_line(tmp_path, source, cli, small, old_driver, device):
    (line,) = cli("encode", source, "--out", tmp_path / "out", *small, "--device", device, status=2).err.splitlines()
    assert all(words in line for words in ("8 GPUs", "up to CUDA 12.4", "torch wheel", "--device cpu"))
    assert not (tmp_path / "out").exists()


def test_an_old_driver_stops_no_job_that_needs_no_gpu(source, encode, old_driver):
    assert len(kit.samples(encode(source, device="cpu"))) == 18
    assert len(kit.samples(encode(source, {"vae": "none"}, device="auto"))) == 18


@pytest.mark.parametrize(("value", "threads"), [("1", 8), ("3", 3)])
def test_torchruns_thread_count_is_overridden_but_a_users_is_not(monkeypatch, value, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert Hardware.detect(Options(), Placement(device="cpu", cores=8, ranks_on_host=2)).threads == threads


def card(gigabytes):
    return Hardware(
        torch.device("cuda:0"), "card", ["fp16"], 1, Placement(device="cuda:0", cores=12), memory=gigabytes * 10**9
    )


VAE = SimpleNamespace(has_weights=True, convolutional=True)
CLIP, T5, VIT = (SimpleNamespace(has_weights=True, convolutional=False, tokens=n) for n in (77, 512, 256))


@pytest.mark.parametrize(
    ("gigabytes", "encoders", "side", "sample_bytes", "expected"),
    [
        (80, [VAE, T5], 256, 3 * 256**2, 32),
        (80, [VAE, CLIP], 1024, 3 * 1024**2, 4),
        (80, [CLIP], 1024, 2 * 4 * 128**2, 256),
        (80, [CLIP, T5], 1024, 0, 64),
        (16, [CLIP, T5], 1024, 0, 32),
        (80, [VIT], 256, 3 * 256**2, 128),
        (80, [VIT], 1024, 3 * 1024**2, 10),
    ],
)
def test_the_batch_size_follows_the_encoders_and_the_card(gigabytes, encoders, side, sample_bytes, expected):
    assert card(gigabytes).batch_size(encoders, side**2, sample_bytes) == expected


def test_new_text_for_a_prepared_dataset_is_encoded_in_large_batches(tmp_path, source, encode, like_a_gpu):
    import models

    text = {
        "text.t": {"model": str(models.save(tmp_path / "t5", models.t5(), models.t5_tokenizer())), "max_length": 77}
    }
    assert kit.manifest(encode(encode(source), text))["runtimes"][0]["batch_size"] == 2**14 // 77


@pytest.mark.parametrize("side", [256, 512, 1024])
@pytest.mark.parametrize("workers", [4, 11, 16])
def test_eight_gibibytes_of_shared_memory_are_enough_for_eight_gpus(side, workers):
    batch_bytes = 4 * side**2 * card(80).batch_size([VAE], side**2, 3 * side**2)
    assert 8 * batches_in_shared_memory(workers) * batch_bytes < 8 * 2**30


def test_cudnns_attention_is_off_on_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    torch.backends.cuda.enable_cudnn_sdp(True)
    card(80).activate()
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_dry_run_on_a_gpu_races_as_the_job_would_and_times_warm_batches(
    tmp_path, source, cli, small, like_a_gpu, monkeypatch, tamper
):
    from wdsprep.run import trial
    from wdsprep.run.device import chooser

    lengths, calls, check_and_race = [], [], chooser.check_and_race
    monkeypatch.setattr(
        chooser, "check_and_race", lambda *x, **named: lengths.append(x[4]) or check_and_race(*x, **named)
    )
    monkeypatch.setattr(
        trial, "_seconds_per_sample", lambda *x, real=trial._seconds_per_sample: calls.append("timed") or real(*x)
    )
    monkeypatch.setattr(trial, "_GPU_TRIAL_SECONDS", 0)
    tamper(lambda net, pixels, z: calls.append(len(pixels)) or z)
    assert "samples/s" in cli("encode", source, "--out", tmp_path / "out", *small, "--batch-size", 4, "--dry-run").out
    assert lengths[0] > 0
    assert calls == [4, 4, "timed", 4]
