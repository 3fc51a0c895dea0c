"""Real workers that die, freeze or stall."""

import os
import signal
import time

import kit
import psutil
import pytest

from wdsprep import UsageError

NO_VAE = {"vae": "none", "image.keep": True}


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def impatient(monkeypatch):
    return lambda seconds: monkeypatch.setenv("WDSPREP_STALL_TIMEOUT", str(seconds))


def test_samples_that_kill_their_workers_are_skipped_and_the_same_run_completes(tmp_path, encode, on_decoding):
    source, deadly = kit.write_tars(tmp_path / "in", 6, 6), [4, 7, 9, 12, 23]
    on_decoding(deadly, die)
    out = encode(source, NO_VAE, workers=1, batch_size=2)
    assert kit.captions(out) == kit.numbered(n for n in range(36) if n not in deadly)
    assert [(skip["key"], skip["reason"]) for skip in kit.skips(out)] == [(f"{n:05d}", "kills_worker") for n in deadly]
    assert "signal 9" in kit.skips(out)[0]["detail"]


def test_the_unit_of_another_worker_is_neither_blamed_nor_started_over(tmp_path, encode, on_decoding):
    source, out = kit.write_tars(tmp_path / "in", 2, 6), tmp_path / "out"

    def act(seed):
        if seed == 4:
            kit.wait_for((tmp_path / "begun").exists)
            die(seed)
        assert kit.is_first_time(tmp_path / "begun")
        kit.wait_for(lambda: kit.receipt_times(out), 20)

    on_decoding([4, 8], act)
    assert kit.captions(encode(source, NO_VAE, out, workers=2)) == kit.numbered([0, 1, 2, 3, *range(5, 12)])


def test_the_check_at_the_start_survives_a_deadly_sample(tmp_path, encode, on_decoding, forked):
    source = kit.write_tars(tmp_path / "in", 1, 4)
    on_decoding([1], lambda _: os.kill(os.getpid(), signal.SIGSEGV))
    assert kit.status_of(forked(encode, source, out=tmp_path / "out")) == 0
    assert kit.captions(tmp_path / "out") == kit.numbered([0, 2, 3])


def test_a_sample_that_kills_the_preparation_of_its_batch_is_found(tmp_path, encode, monkeypatch):
    from wdsprep.pipeline.stages import prepare

    record = prepare.record_of
    monkeypatch.setattr(prepare, "record_of", lambda x, *more: die(x) if x.sample.key == "00005" else record(x, *more))
    out = encode(kit.write_tars(tmp_path / "in", 1, 8), NO_VAE)
    assert kit.captions(out) == kit.numbered([0, 1, 2, 3, 4, 6, 7])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
def test_a_worker_that_is_lost_once_costs_only_a_retry(tmp_path, encode, on_decoding, impatient, capfd, number):
    source = kit.write_tars(tmp_path / "in", 3, 6)
    expected = kit.digests(encode(source, batch_size=2))
    on_decoding([10], lambda _: kit.is_first_time(tmp_path / "hit") and os.kill(os.getpid(), number))
    impatient(2)
    out = encode(source, workers=2, batch_size=2)
    assert (kit.digests(out), kit.skips(out)) == (expected, [])
    assert "001.tar" in capfd.readouterr().err


def test_a_sample_that_hangs_its_worker_is_skipped(tmp_path, encode, on_decoding, impatient):
    on_decoding([4], lambda _: time.sleep(600))
    impatient(1)
    out = encode(kit.write_tars(tmp_path / "in", 1, 6), NO_VAE)
    assert (kit.captions(out), encode.result.skipped) == (kit.numbered([0, 1, 2, 3, 5]), {"stalls_worker": 1})


def test_a_pipe_that_stalls_once_is_ended_and_run_again(tmp_path, encode, impatient):
    source, mark = kit.write_tars(tmp_path / "in", 2, 3), tmp_path / "pid"
    stalling = f"pipe:if [ ! -e {mark} ]; then sleep 600 & echo $! > {mark}; wait; fi; cat {source}/001.tar"
    impatient(1.5)
    assert kit.captions(encode([source / "000.tar", stalling], NO_VAE)) == kit.numbered(range(6))
    pid = int(mark.read_text())
    kit.wait_for(lambda: not psutil.pid_exists(pid) or kit.is_gone(psutil.Process(pid)), 10)


@pytest.mark.slow
def test_a_source_that_always_stalls_fails_and_can_be_given_up(tmp_path, encode, impatient):
    sources = [kit.write_tars(tmp_path / "in", 1, 3), "pipe:sleep 600; cat dead.tar"]
    impatient(1)
    out = encode(sources, NO_VAE, complete=False, accept_damaged=True)
    assert "made no progress for 1 s" in encode.result.failures["pipe:dead.tar"]
    assert kit.captions(encode(sources, NO_VAE, out, accept_damaged=True)) == kit.numbered(range(3))


def test_a_source_whose_workers_are_killed_from_outside_is_never_given_up(tmp_path, cli):
    source = kit.write_tars(tmp_path / "in", 2, 2)
    arguments = source / "000.tar", f"pipe:kill -9 $PPID; cat {source}/001.tar", "--out", tmp_path / "out"
    for _ in range(2):
        output = cli("encode", *arguments, "--vae", "none", "--accept-damaged", status=1).out
        assert "5 workers in a row" in output
        assert "--accept-damaged" not in output


@pytest.mark.slow
def test_a_slow_source_is_not_stalled(tmp_path, encode, impatient, capfd):
    """No sample is whole before twice the limit has passed."""
    source = kit.write_tars(tmp_path / "in", 2, 1)
    trickle = "for n in $(seq 20); do dd bs=20 count=1; sleep 0.2; done; cat"
    impatient(2)
    out = encode([source / "000.tar", f"pipe:({trickle}) < {source}/001.tar"], NO_VAE)
    assert (kit.captions(out), capfd.readouterr().err) == (kit.numbered(range(2)), "")


@pytest.mark.slow
def test_a_worker_that_waits_for_the_device_is_not_stalled(tmp_path, encode, impatient, monkeypatch, capfd):
    from wdsprep.pipeline import dispatcher
    from wdsprep.run.device.engine import Engine

    launch = Engine.launch
    monkeypatch.setattr(Engine, "launch", lambda *arguments: time.sleep(0.15) or launch(*arguments))
    monkeypatch.setattr(dispatcher, "_LONGEST_WAIT_SECONDS", 10**9)  # so the second unit waits for all of the first
    kit.write_tar(tmp_path / "in/0.tar", kit.pairs(range(22)))
    kit.write_tar(tmp_path / "in/1.tar", kit.pairs(range(22, 28)))
    impatient(1.5)
    out = encode(tmp_path / "in", NO_VAE, workers=2, batch_size=1)
    assert (kit.captions(out), capfd.readouterr().err) == (kit.numbered(range(28)), "")


@pytest.mark.slow
def test_a_job_that_was_suspended_as_a_whole_blames_no_worker(tmp_path, encode, on_decoding, impatient, forked, capfd):
    source, out = kit.write_tars(tmp_path / "in", 1, 6), tmp_path / "out"
    on_decoding([4], lambda _: kit.is_first_time(tmp_path / "there") and kit.wait_for((tmp_path / "thawed").exists))
    impatient(3)
    job = forked(encode, source, NO_VAE, out)
    kit.wait_for((tmp_path / "there").exists)
    os.kill(job.pid, signal.SIGSTOP)
    time.sleep(3.5)
    os.kill(job.pid, signal.SIGCONT)
    time.sleep(0.4)
    (tmp_path / "thawed").touch()
    assert (kit.status_of(job), capfd.readouterr().err) == (0, "")


def test_a_frozen_worker_does_not_outlive_its_job(tmp_path, encode, on_decoding, forked):
    source = kit.write_tars(tmp_path / "in", 1, 6)
    on_decoding([4], lambda _: os.kill(os.getpid(), signal.SIGSTOP))
    job = forked(encode, source, NO_VAE, workers=1)
    family = psutil.Process(job.pid)

    def frozen():
        return [x for x in family.children() if not kit.is_gone(x) and x.status() == psutil.STATUS_STOPPED]

    (worker,) = kit.wait_for(frozen)
    job.kill()
    try:
        kit.wait_for(lambda: kit.is_gone(worker), 5)
    finally:
        if not kit.is_gone(worker):
            worker.kill()


@pytest.mark.parametrize("value", ["soon", "0", "-1", "nan"])
def test_a_wrong_time_limit_is_an_error_at_the_start(tmp_path, encode, impatient, value):
    impatient(value)
    with pytest.raises(UsageError, match=f"WDSPREP_STALL_TIMEOUT is {value}; set it to a number of seconds"):
        encode(kit.write_tars(tmp_path / "in", 1, 1), NO_VAE)
