"""Jobs that overlap in one folder."""

import contextlib
import os
import signal
import sys
import threading

import kit
import pytest

from wdsprep import commands

FLAGS = ["--vae", "none", "--size", "32", "--workers", "1"]
NO_VAE = {"vae": "none"}


def run(*arguments):
    sys.exit(commands.run(["encode", *map(str, arguments), *FLAGS]))


@pytest.fixture
def start_frozen(tmp_path, forked, on_decoding):
    """Starts a job that is stopped after it has saved its plan, and before it has committed the sample 3."""

    def start(*arguments):
        def freeze(_):
            if kit.is_first_time(tmp_path / "frozen"):
                os.kill(os.getppid(), signal.SIGSTOP)
                (tmp_path / "stopped").touch()

        on_decoding([3], freeze)
        job = forked(run, *arguments)
        kit.wait_for((tmp_path / "stopped").exists)
        return job

    return start


def assert_is_sound(out, numbers):
    assert kit.captions(out) == kit.numbered(numbers)
    assert {shard["name"]: shard["sha256"] for shard in kit.manifest(out)["shards"]} == kit.digests(out)


@pytest.mark.parametrize("where", ["disk", "disk with no locks", pytest.param("bucket", marks=pytest.mark.slow)])
@pytest.mark.parametrize("older", ["with a limit", "with fewer sources"])
def test_an_overtaken_job_changes_nothing_and_says_so(tmp_path, encode, start_frozen, capfd, request, older, where):
    tars, out = sorted(kit.write_tars(tmp_path / "in", 4, 4).iterdir()), tmp_path / "out"
    fetch = lambda: out  # noqa: E731
    if where == "disk with no locks":
        request.getfixturevalue("no_locks")
    if where == "bucket":
        out, fetch = request.getfixturevalue("bucket").url, request.getfixturevalue("fetch")
    job = start_frozen(*([*tars, "--limit", 6] if older == "with a limit" else tars[:2]), "--out", out)
    encode(tars, NO_VAE, out)
    complete = kit.snapshot(fetch())
    os.kill(job.pid, signal.SIGCONT)
    assert kit.status_of(job) == 1
    assert kit.snapshot(fetch()) == complete
    assert_is_sound(fetch(), range(16))
    assert "another job has changed the plan" in capfd.readouterr().err


def test_a_job_that_shares_a_limit_leaves_nothing_staged(tmp_path, encode, start_frozen):
    source, out = kit.write_tars(tmp_path / "in", 8, 3), tmp_path / "out"
    job = start_frozen(source, "--limit", 20, "--out", out)
    encode(source, NO_VAE | {"limit": 20}, out)
    os.kill(job.pid, signal.SIGCONT)
    assert kit.status_of(job) == 0
    assert_is_sound(out, range(20))
    assert kit.snapshot(out / ".wdsprep/staged") == {}


def test_an_update_does_not_drop_the_photos_that_a_newer_one_has_added(tmp_path, encode, monkeypatch):
    from wdsprep.run import job

    source, freeze = kit.write_files(tmp_path / "in", kit.pairs([0])), job.freeze
    out = encode(source, NO_VAE)

    def after_a_newer_update(*arguments):
        monkeypatch.setattr(job, "freeze", freeze)
        encode(source, NO_VAE, out, update=True)
        encode(kit.write_files(source, kit.pairs([2])), NO_VAE, out, update=True)
        return freeze(*arguments)

    kit.write_files(source, kit.pairs([1]))
    monkeypatch.setattr(job, "freeze", after_a_newer_update)
    assert_is_sound(encode(source, NO_VAE, out, update=True), [0, 1, 2])


def test_an_update_with_an_older_listing_does_not_turn_a_newer_one_back(tmp_path, encode, monkeypatch):
    from wdsprep.run import job

    source, freeze = kit.write_tars(tmp_path / "in", 2, 1), job.freeze
    out = encode(source, NO_VAE)

    def after_a_newer_update(*arguments):
        monkeypatch.setattr(job, "freeze", freeze)
        kit.write_tar(source / "001.tar", kit.pairs([7, 8, 9]))
        encode(source, NO_VAE, out, update=True)
        return freeze(*arguments)

    kit.write_tar(source / "001.tar", kit.pairs([5, 6]))
    monkeypatch.setattr(job, "freeze", after_a_newer_update)
    assert_is_sound(encode(source, NO_VAE, out, update=True), [0, 7, 8, 9])


@pytest.mark.parametrize("held", [1, 2], ids=["its first request for the shard", "its last"])
def test_a_request_that_arrives_late_spoils_no_dataset(tmp_path, encode, bucket, proxy, fetch, forked, held):
    """With two buckets, the order of a shard's samples depends on the batch size."""
    images = {f"{number}.jpg": kit.jpeg(number, (48, 40 + 60 * (number % 3 == 1))) for number in range(6)}
    source = kit.write_tar(tmp_path / "0.tar", images)
    fields = NO_VAE | {"image.buckets": [[32, 32], [16, 32]]}
    assert kit.digests(encode(source, fields, batch_size=1)) != kit.digests(encode(source, fields, batch_size=6))
    uploads, release = [], threading.Event()

    def hold(method, path):
        if method == "PUT" and path.endswith("shard-000000.tar"):
            uploads.append(path)
            if len(uploads) == held:
                release.wait(60)

    def late_job():
        with contextlib.suppress(AssertionError):  # whatever it says, the other job has said that all is complete
            encode(source, fields, bucket.url, batch_size=1)

    proxy.rule = hold
    late = forked(late_job)
    kit.wait_for(lambda: len(uploads) == held or not late.is_alive())
    encode(source, fields, bucket.url, batch_size=6)
    release.set()
    assert kit.status_of(late) == 0
    copy = fetch()
    assert {shard["name"]: shard["sha256"] for shard in kit.manifest(copy)["shards"]} == kit.digests(copy)
    assert kit.snapshot(copy / ".wdsprep/uploads") == {}


def test_a_manifest_that_belies_the_receipts_is_written_again(tmp_path, encode):
    source = kit.write_tars(tmp_path / "in", 1, 2)
    out = encode(source, NO_VAE)
    kit.edit_json(out / "manifest.json", lambda x: x | {"shards": [x["shards"][0] | {"sha256": "0" * 64}]})
    assert_is_sound(encode(source, NO_VAE, out), range(2))
