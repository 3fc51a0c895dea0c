"""A Loader on a URL says what it waits for, and no other process can hold it up for good."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import kit
import pytest

import wdsprep

FIRST = "shard-000000.tar"
TRAINER = """
import signal, sys, wdsprep
signal.signal(signal.SIGINT, signal.default_int_handler)
print(*(key for batch in wdsprep.Loader(sys.argv[1], 4, shuffle=False, cache_dir=sys.argv[2]) for key in batch["key"]))
"""


def keys(path, cache):
    return [key for batch in wdsprep.Loader(path, 4, shuffle=False, cache_dir=cache) for key in batch["key"]]


def hold_the_next_download(site):
    """Returns two events: the first tells that the request has come, and the second lets it be answered."""
    asked, released = threading.Event(), threading.Event()

    def hold(request, data):
        asked.set()
        kit.wait_for(lambda: released.is_set() or site.closing.is_set())
        request.serve(data)

    site.faults[FIRST] = [hold]
    return asked, released


@contextlib.contextmanager
def trainer(url, cache, errors):
    command = [sys.executable, "-c", TRAINER, url, cache]
    with open(errors, "w") as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_frozen_loader_does_not_stall_another(plain, served, tmp_path, monkeypatch, caplog):
    cache, expected = tmp_path / "cache", keys(plain, None)
    asked, released = hold_the_next_download(served)
    with ThreadPoolExecutor(1) as pool, trainer(served.url, cache, tmp_path / "errors") as frozen:
        kit.wait_for(asked.is_set)
        frozen.send_signal(signal.SIGSTOP)
        monkeypatch.setenv("WDSPREP_NETWORK_TIMEOUT", "1")
        assert pool.submit(keys, served.url, cache).result(20) == expected
        assert f"waiting for another process that is fetching {served.url}/{FIRST}" in caplog.text
        assert "taking over from a process that stalled" in caplog.text
        released.set()
        frozen.send_signal(signal.SIGCONT)
        assert kit.finish(frozen).split() == expected
    assert {path.read_bytes() for path in cache.glob("*.shard")} == {path.read_bytes() for path in plain.glob("*.tar")}
    assert not list(cache.glob("*-download"))


def test_the_first_ctrl_c_ends_a_wait(served, tmp_path):
    cache, errors = tmp_path / "cache", tmp_path / "errors"
    asked, released = hold_the_next_download(served)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(keys, served.url, cache)
        kit.wait_for(asked.is_set)
        try:
            with trainer(served.url, cache, errors) as waiting:
                kit.wait_for(lambda: "waiting for another process" in errors.read_text(), 25)
                waiting.send_signal(signal.SIGINT)
                assert waiting.wait(10) == -signal.SIGINT
        finally:
            released.set()


def test_a_cached_shard_needs_no_lock_and_a_stuck_lock_delays_only_once(plain, served, tmp_path, monkeypatch, caplog):
    dataset = wdsprep.Dataset(served.url, cache_dir=tmp_path)
    dataset[0]
    monkeypatch.setenv("WDSPREP_NETWORK_TIMEOUT", "1")
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        for lock in (tmp_path / "locks").iterdir():
            fcntl.flock(stack.enter_context(open(lock)), fcntl.LOCK_EX)
        assert pool.submit(lambda: wdsprep.Dataset(served.url, cache_dir=tmp_path)[0]["txt"]).result(10) == "caption 0"
        assert "taking over" not in caplog.text
        assert pool.submit(keys, served.url, tmp_path).result(20) == keys(plain, None)
    assert caplog.text.count("taking over from a process that stalled while it was making room") == 1


def test_a_slow_holder_keeps_its_lock(tmp_path, monkeypatch):
    from wdsprep.dataset.remote.locks import locked

    def take():
        with locked(tmp_path / "lock", "writing"):
            return "taken"

    monkeypatch.setenv("WDSPREP_NETWORK_TIMEOUT", "0.7")
    with ThreadPoolExecutor(1) as pool:
        with locked(tmp_path / "lock", "writing") as descriptor:
            waiter = pool.submit(take)
            for _ in range(24):
                os.write(descriptor, b"progress")
                time.sleep(0.05)
            assert not waiter.done()
        assert waiter.result(10) == "taken"


@pytest.mark.parametrize("suffix", [".tar", ".parquet"], ids=["shards", "indexes"])
def test_a_batch_fetches_its_shards_together_and_says_so(plain, served, tmp_path, caplog, suffix):
    together = threading.Barrier(6, timeout=5)

    def when_all_have_asked(request, data):
        with contextlib.suppress(threading.BrokenBarrierError):
            together.wait()
        request.serve(data)

    for name in served.files:
        if name.endswith(suffix):
            served.faults[name] = [when_all_have_asked]
    remote, local = wdsprep.Loader(served.url, 48, cache_dir=tmp_path), wdsprep.Loader(plain, 48)
    assert next(iter(remote))["key"] == next(iter(local))["key"]
    assert remote.state_dict() == local.state_dict()
    assert not together.broken
    assert len(served.hits(suffix)) == 6
    assert f"fetching shards of {served.url} into {tmp_path}: 6 (" in caplog.text

    caplog.clear()
    list(wdsprep.Loader(served.url, 48, cache_dir=tmp_path))
    assert not caplog.text


def test_a_long_fetch_reports_its_progress(served, tmp_path, caplog, monkeypatch):
    def when_reported(request, data):
        kit.wait_for(lambda: "5 of 6 done" in caplog.text, 10)
        request.serve(data)

    monkeypatch.setattr("wdsprep.dataset.remote.parallel._REPORT_SECONDS", 0.05)
    served.faults[FIRST] = [when_reported]
    next(iter(wdsprep.Loader(served.url, 48, shuffle=False, cache_dir=tmp_path)))
    assert f"still fetching shards of {served.url} into {tmp_path}: 5 of 6 done" in caplog.text
