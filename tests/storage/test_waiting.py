"""An output that is locked, refuses, or does not answer."""

import fcntl
import os
import signal
import sys
import threading

import kit
import pytest

from stress.storm.store import LOSE_THE_ANSWER, no_fault
from wdsprep import commands

NO_VAE = {"vae": "none"}
FLAGS = ["--vae", "none", "--size", 32, "--workers", 1]


@pytest.fixture
def source(tmp_path):
    return kit.write_tars(tmp_path / "in", 3, 2)


@pytest.fixture
def locked(tmp_path, source, encode):
    """An unfinished dataset whose lock another holds, and that lock."""
    out = encode(source, NO_VAE, part=(0, 3))
    with open(out / ".wdsprep/lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield out, lock


@pytest.fixture
def silence():
    over = threading.Event()
    yield lambda: over.wait(120) and 503
    over.set()


def from_the_first_receipt_on(fault):
    seen = []

    def rule(method, path):
        if seen:
            return fault()
        if method == "PUT" and "/receipts/" in path:
            seen.append(path)

    return rule


@pytest.fixture
def waiting_job(tmp_path, forked):
    """Starts a job, and returns it and its log once it has said what it waits for."""
    log = tmp_path / "log"

    def run(*arguments):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.stdout = sys.stderr = open(log, "a", buffering=1)
        sys.exit(commands.run(["encode", *map(str, arguments)]))

    def start(*arguments):
        log.touch()
        job = forked(run, *arguments, *FLAGS)
        kit.wait_for(lambda: "waiting for" in log.read_text(), 30)
        return job, log

    return start


def test_a_wait_for_the_lock_says_so_and_goes_on_when_it_is_free(source, locked, waiting_job):
    out, lock = locked
    job, log = waiting_job(source, "--out", out)
    assert f"waiting for the lock {out}/.wdsprep/lock" in log.read_text()
    fcntl.flock(lock, fcntl.LOCK_UN)
    assert (kit.status_of(job), kit.captions(out)) == (0, kit.numbered(range(6)))
    assert "faster disk" not in log.read_text()


def test_a_wait_for_the_lock_has_a_limit(source, locked, cli, monkeypatch):
    monkeypatch.setenv("WDSPREP_STALL_TIMEOUT", "1")
    run = cli("encode", source, "--out", locked[0], *FLAGS, status=1)
    assert "gave up on the lock" in run.out
    assert "--accept-damaged" not in run.out


@pytest.mark.parametrize("what", ["lock", pytest.param("store", marks=pytest.mark.slow)])
def test_the_first_ctrl_c_ends_a_wait(source, waiting_job, silence, request, what):
    if what == "lock":
        out, _ = request.getfixturevalue("locked")
    else:
        request.getfixturevalue("proxy").rule = from_the_first_receipt_on(silence)
        out = request.getfixturevalue("bucket").url
    job, log = waiting_job(source, "--out", out)
    os.kill(job.pid, signal.SIGINT)
    assert kit.status_of(job, 20) == 1
    assert "interrupted; run the same command again" in log.read_text()
    assert "Traceback" not in log.read_text()


def test_a_failed_upload_is_named_and_not_laid_to_the_source(source, bucket, proxy, fetch, cli, monkeypatch):
    monkeypatch.setenv("WDSPREP_STALL_TIMEOUT", "2")
    proxy.rule = lambda method, path: 500 if method == "PUT" and path.endswith("shard-000001.tar") else None
    output = cli("encode", source, "--out", bucket.url, *FLAGS, status=1).out
    assert "shard-000001.tar after 2 s: the store answers 500" in output
    assert "the upload of" in output
    assert "--accept-damaged" not in output
    proxy.rule = no_fault
    monkeypatch.delenv("WDSPREP_STALL_TIMEOUT")
    cli("encode", source, "--out", bucket.url, *FLAGS)
    assert kit.captions(fetch()) == kit.numbered(range(6))


@pytest.mark.parametrize("how", ["503", pytest.param("silence", marks=pytest.mark.slow)])
def test_a_store_that_stays_down_stops_the_job(tmp_path, bucket, proxy, cli, monkeypatch, on_decoding, silence, how):
    source = kit.write_tars(tmp_path / "in", 30, 1)
    on_decoding([29], lambda _: (tmp_path / "reached the last unit").touch())
    monkeypatch.setenv("WDSPREP_STALL_TIMEOUT", "2")
    proxy.rule = from_the_first_receipt_on(silence if how == "silence" else lambda: 503)
    run = cli("encode", source, "--out", bucket.url, *FLAGS, status=1)
    assert "warning: waiting for" in run.err
    assert ("does not answer" if how == "silence" else "answers 503") in run.out
    assert "because of its output" in run.out
    assert not (tmp_path / "reached the last unit").exists()


@pytest.mark.slow
def test_a_store_that_comes_back_costs_nothing(source, bucket, proxy, fetch, waiting_job, encode):
    proxy.rule = from_the_first_receipt_on(lambda: 503)
    job, _ = waiting_job(source, "--out", bucket.url)
    proxy.rule = no_fault
    assert kit.status_of(job) == 0
    assert kit.digests(fetch()) == kit.digests(encode(source, NO_VAE))


def test_a_write_whose_answer_is_lost_is_safe_to_repeat(source, bucket, proxy, fetch, encode):
    seen = set()

    def lose_each_first_answer(method, path):
        if method in ("PUT", "DELETE") and (method, path) not in seen:
            seen.add((method, path))
            return LOSE_THE_ANSWER

    proxy.rule, fields = lose_each_first_answer, NO_VAE | {"limit": 5}
    encode(source, fields, bucket.url)
    assert kit.digests(fetch()) == kit.digests(encode(source, fields))


def test_a_refusal_that_will_not_pass_is_not_waited_for(source, bucket, proxy, cli):
    tries = []

    def refuse(method, path):
        if method == "PUT" and path.endswith("shard-000000.tar"):
            tries.append(path)
            return 400

    proxy.rule = refuse
    assert "answers 400" in cli("encode", source, "--out", bucket.url, *FLAGS, status=1).out
    assert len(tries) == 1


def test_the_parts_of_a_killed_upload_are_freed_and_strangers_are_kept(source, bucket, encode):
    name = bucket.url.removeprefix("s3://")
    ours = ["out/shard-000000.tar", "out/.wdsprep/uploads/000000/token/shard-000001.tar"]
    others = ["out-2/shard-000000.tar", "out/.wdsprep/uploads/000001/token/shard-000001.tar", "out/mine.tar"]
    for key in ours + others:
        bucket.client.call_s3("create_multipart_upload", Bucket=name, Key=key)
    encode(source, NO_VAE, f"{bucket.url}/out")
    assert sorted(upload["Key"] for upload in bucket.client.list_multipart_uploads(name)) == others


def test_a_disk_that_hangs_is_given_up(tmp_path, source, cli, monkeypatch, silence):
    from wdsprep.run.writing import writer

    monkeypatch.setenv("WDSPREP_STALL_TIMEOUT", "1")
    monkeypatch.setattr(writer, "_SLOWEST_STEP_SECONDS", 0)
    monkeypatch.setattr(writer.UnitOutput, "seal", lambda *_: silence())
    assert "gave up on the disk" in cli("encode", source, "--out", tmp_path / "out", *FLAGS, status=1).out
