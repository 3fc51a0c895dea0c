"""The output folder's locks, between real processes."""

import multiprocessing
import os
import sys
import time

import kit
import pytest

from wdsprep.dataset import layout
from wdsprep.errors import OutputError, Overtaken
from wdsprep.jobs.ledger import Ledger
from wdsprep.jobs.receipts import Receipt
from wdsprep.storage import open_folder

WHOLE = None


@pytest.mark.parametrize(
    ("held", "wanted", "gets_it"),
    [(0, 1, True), (0, 0, False), (0, WHOLE, False), (WHOLE, 0, False), (WHOLE, WHOLE, False)],
)
def test_only_changes_to_different_units_go_on_at_once(tmp_path, forked, monkeypatch, held, wanted, gets_it):
    def try_to_lock():
        try:
            with open_folder(str(tmp_path)).lock(wanted):
                sys.exit(0)
        except OutputError:
            sys.exit(2)

    monkeypatch.setenv("WDSPREP_STALL_TIMEOUT", "0.3")
    with open_folder(str(tmp_path)).lock(held):
        assert kit.status_of(forked(try_to_lock)) == (0 if gets_it else 2)
    assert kit.status_of(forked(try_to_lock)) == 0


@pytest.mark.parametrize("idle", [False, True])
def test_another_hosts_temporary_stays_while_it_is_fresh(tmp_path, monkeypatch, idle):
    folder = open_folder(str(tmp_path))
    live, dead = folder.temporary(), folder.temporary()
    with monkeypatch.context() as other_host:
        other_host.setattr("socket.gethostname", lambda: "another-node")
        fresh, stale = folder.temporary(), folder.temporary()
    for temporary in dead, fresh, stale:
        temporary.file.close()  # a lock that holds only on its own node looks like none
    os.utime(stale.path, (0, 0))
    folder.sweep(idle)
    assert set(folder.spool.iterdir()) == {live.path, fresh.path}
    live.discard()


def test_a_job_is_fenced_although_its_lock_keeps_nobody_out(tmp_path, monkeypatch):
    """A new plan comes from another node, just after this job has checked the fence."""
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    folder = open_folder(str(tmp_path))
    publish = folder.publish

    def overtaken_first(temporary, name):
        (tmp_path / layout.plan_name(1)).parent.mkdir(exist_ok=True)
        (tmp_path / layout.plan_name(1)).touch()
        publish(temporary, name)

    monkeypatch.setattr(folder, "publish", overtaken_first)
    with pytest.raises(Overtaken):
        Ledger(folder).commit(
            Receipt.model_construct(unit=0, shards=[]), {"shard-000000.tar": folder.temporary(b"late")}
        )
    assert not folder.exists("shard-000000.tar")
    assert Ledger(folder).finished() == set()


def test_commits_that_always_overlap_do_not_starve_a_new_plan(tmp_path, forked, monkeypatch):
    entries = multiprocessing.get_context("fork").Value("q", 0)

    def relay(unit):
        """Keeps its lock until the other process has taken one, or has clearly been kept from it."""
        folder = open_folder(str(tmp_path))
        while True:
            with folder.lock(unit):
                with entries.get_lock():
                    own = entries.value = entries.value + 1
                deadline = time.monotonic() + 1
                while entries.value == own and time.monotonic() < deadline:
                    time.sleep(0.001)

    monkeypatch.setenv("WDSPREP_STALL_TIMEOUT", "20")
    forked(relay, 0), forked(relay, 1)
    kit.wait_for(lambda: entries.value > 10)
    with open_folder(str(tmp_path)).lock():
        before = entries.value
        time.sleep(0.1)
        assert entries.value == before
