import errno
import multiprocessing
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import kit
import pytest

import wdsprep
from wdsprep.pipeline import workers
from wdsprep.storage.output.temporary import Temporary

FORK = multiprocessing.get_context("fork")
NO_VAE = {"vae": "none", "image.keep": True}


@pytest.mark.slow
def test_a_short_storm():
    """Half its files are videos, and the others pictures."""
    command = [sys.executable, kit.ROOT / "stress/chaos.py", "--faults=10", "--video"]
    assert "Identical after" in subprocess.check_output(command, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "rounds"), [("--outputs=local", "5"), ("--video", "3"), ("--outputs=s3", "2")])
def test_a_short_storm_of_changes(flag, rounds):
    command = [sys.executable, kit.ROOT / "stress/chaos.py", "--faults=0", "--changes", rounds, flag]
    assert f"Whole after {rounds} rounds" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize(
    ("sizes", "limit", "locks"),
    [
        pytest.param([3], None, "locks", id="plain"),
        pytest.param([3], None, "no locks", id="no locks", marks=pytest.mark.slow),
        pytest.param([1, 1, 1, 3], 4, "locks", id="staged under a limit", marks=pytest.mark.slow),
    ],
)
def test_a_kill_at_each_step_of_the_commit(tmp_path, encode, sizes, limit, locks, request, steps):
    if locks == "no locks":
        request.getfixturevalue("no_locks")
    for number, size in enumerate(sizes):
        kit.write_tar(tmp_path / f"in/{number}.tar", {"bad.jpg": b""} | kit.pairs(range(number, number + size)))
    fields = NO_VAE | {"shard_bytes": 13_000, "limit": limit}
    calm = encode(tmp_path / "in", fields)
    for step in steps:
        out = tmp_path / f"killed-{step}"
        if not kit.die_at(step, lambda out=out: encode(tmp_path / "in", fields, out, workers=1)):
            break
        assert kit.digests(out).items() <= kit.digests(calm).items()
        encode(tmp_path / "in", fields, out)
        assert (kit.digests(out), kit.manifest(out), kit.skips(out)) == (
            kit.digests(calm),
            kit.manifest(calm),
            kit.skips(calm),
        )
        assert os.listdir(out / ".wdsprep/tmp") == []
    assert step >= 12


def test_two_jobs_in_one_folder(tmp_path, encode, cli):
    """Their precisions differ, so a receipt from one and a shard from the other would show."""
    source, out = kit.write_tars(tmp_path / "in", 30, 2), tmp_path / "out"
    jobs = [FORK.Process(target=encode, args=(source, {}, out), kwargs={"precision": p}) for p in ("fp32", "bf16")]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join(200)
    assert [job.exitcode for job in jobs] == [0, 0]
    assert kit.captions(out) == kit.numbered(range(60))
    cli("verify", out)


def test_of_two_jobs_with_different_recipes_one_is_refused(tmp_path, encode, monkeypatch):
    from wdsprep.run import job

    source, out, freeze = kit.write_tars(tmp_path / "in", 2, 2), tmp_path / "out", job.freeze

    def after_the_other_job(*arguments):
        monkeypatch.setattr(job, "freeze", freeze)
        encode(source, {"seed": 1}, out, part=(0, 2))
        return freeze(*arguments)

    monkeypatch.setattr(job, "freeze", after_the_other_job)
    with pytest.raises(wdsprep.UsageError, match="seed: stored 1, now 0"):
        encode(source, out=out)
    assert kit.digests(encode(source, {"seed": 1}, out)) == kit.digests(encode(source, {"seed": 1}))


def test_a_full_disk_stops_the_run_and_loses_nothing(tmp_path, cli, small, encode, monkeypatch):
    source, sync, out = kit.write_tars(tmp_path / "in", 4, 2), Temporary.sync, tmp_path / "out"

    def full(self):
        if kit.receipt_times(out):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(self)

    with monkeypatch.context() as patch:
        patch.setattr(Temporary, "sync", full)
        assert "No space left" in cli("encode", source, "--out", out, *small, status=1).out
    assert os.listdir(out / ".wdsprep/tmp") == []
    assert kit.digests(encode(source, out=out)) == kit.digests(encode(source))


@pytest.mark.parametrize("when", ["known at the start", "found out later"])
def test_too_little_shared_memory(tmp_path, encode, monkeypatch, capfd, when):
    import torch

    def refuse(self):
        raise RuntimeError("unable to allocate shared memory: No space left on device")

    source = kit.write_tars(tmp_path / "in", 2, 9)
    monkeypatch.setattr(workers, "_SHARE_FROM_BYTES", 1)
    expected = kit.digests(encode(source))
    monkeypatch.setattr(torch.Tensor, "share_memory_", refuse)
    if when == "known at the start":
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    assert kit.digests(encode(source)) == expected
    assert ("--shm-size=1g" in capfd.readouterr().err) == (when == "known at the start")


@pytest.mark.slow
def test_a_dead_node_does_not_hang_the_leader(tmp_path, site):
    for number in range(2):
        site.add(f"{number}.tar", kit.tar_bytes(kit.pairs([number])))
    site.faults["1.tar"] = [lambda request, _: request.server.closing.wait(100)]
    source, launcher = f"{site.url}/{{0..1}}.tar", ["--nnodes=2", *kit.ranks(1)]
    arguments = source, "--out", tmp_path / "out", "--vae", "none", "--workers", 4
    nodes = [
        kit.start(*arguments, launcher=[*launcher, f"--node_rank={n}"], WDSPREP_RANK_TIMEOUT="15") for n in range(2)
    ]
    kit.wait_for(lambda: site.hits("1.tar"))
    nodes[1].kill()
    kit.finish(nodes[1], -signal.SIGKILL)
    assert "rank 1: it stopped answering" in kit.finish(nodes[0], 1)
    assert kit.captions(tmp_path / "out") == ["caption 0"]


@pytest.mark.slow
def test_a_frozen_launcher_does_not_hang_its_ranks(tmp_path, site):
    """Its store, through which the ranks claim, then neither answers nor hangs up."""
    import psutil

    for number in range(12):
        site.add(f"{number}.tar", kit.tar_bytes(kit.pairs([number])))
    site.faults["4.tar"] = [lambda request, data: launcher.send_signal(signal.SIGSTOP) or request.serve(data)]
    arguments = f"{site.url}/{{0..11}}.tar", "--out", tmp_path / "out", "--vae", "none"
    launcher = kit.start(*arguments, launcher=kit.ranks(2), WDSPREP_RANK_TIMEOUT="15")
    try:
        kit.wait_for(lambda: site.hits("4.tar"))
        ranks = psutil.Process(launcher.pid).children()
        kit.wait_for(lambda: all(map(kit.is_gone, ranks)), 60)
    finally:
        launcher.send_signal(signal.SIGCONT)
    output = kit.finish(launcher, 1)
    assert "waiting for node 0, which is silent" in output
    assert "lost contact with node 0" in output


@pytest.mark.slow
def test_torchrun_restarts_a_job_with_fresh_claims(tmp_path, site):
    import psutil

    for number in range(12):
        site.add(f"{number}.tar", kit.tar_bytes(kit.pairs([number])))
    site.faults["8.tar"] = [lambda request, _: request.server.closing.wait(100)]
    launcher = kit.start(
        f"{site.url}/{{0..11}}.tar",
        "--out",
        tmp_path / "out",
        "--vae",
        "none",
        launcher=["--max-restarts=1", *kit.ranks(2)],
    )
    kit.wait_for(lambda: site.hits("8.tar"))
    psutil.Process(launcher.pid).children()[-1].kill()
    kit.finish(launcher)
    assert kit.captions(tmp_path / "out") == kit.numbered(range(12))


@pytest.mark.slow
def test_one_tar_for_two_ranks_of_four_workers(tmp_path):
    source = kit.write_tars(tmp_path / "in", 1, 3)
    job = kit.start(source, "--out", tmp_path / "out", "--vae", "none", "--workers", 4, launcher=kit.ranks(2))
    assert "1 unit for 2 devices, so 1 will stand idle" in kit.finish(job)
    assert kit.captions(tmp_path / "out") == kit.numbered(range(3))


def test_ctrl_c_says_how_to_go_on(tmp_path, site):
    for number in range(2):
        site.add(f"{number}.tar", kit.tar_bytes(kit.pairs([number])))
    site.faults["1.tar"] = [lambda request, _: request.server.closing.wait(100)]
    job = kit.start(f"{site.url}/{{0..1}}.tar", "--out", tmp_path / "out", "--vae", "none")
    kit.wait_for(lambda: site.hits("1.tar"))
    job.send_signal(signal.SIGINT)
    output = kit.finish(job, 1)
    assert "run the same command again" in output
    assert "Traceback" not in output


def test_a_disk_that_turns_read_only_ends_the_run(tmp_path, encode, monkeypatch):
    from wdsprep.run.writing.unit_output import UnitOutput

    def refuse(*_, **__):
        monkeypatch.setattr(os, "unlink", refuse)
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    source = kit.write_tars(tmp_path / "in", 2, 30)
    monkeypatch.setattr(UnitOutput, "add", refuse)
    encode(source, NO_VAE, complete=False, batch_size=1, workers=1)
    assert "Read-only" in encode.result.failures[str(source / "000.tar")]


def test_accepting_damage_does_not_accept_our_own_full_disk(tmp_path, encode, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    source = kit.write_tars(tmp_path / "in", 1, 1)
    kit.write_tar(source / "scattered.tar", sorted(kit.pairs([1, 2]).items(), key=lambda item: item[0][-3:]), "w:gz")
    with monkeypatch.context() as patch:
        patch.setattr("wdsprep.sources.tars.source._read_spooled", full)
        out = encode(source, NO_VAE, complete=False, accept_damaged=True)
    assert kit.captions(encode(source, NO_VAE, out)) == kit.numbered(range(3))
