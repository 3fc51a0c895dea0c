"""The output folder's locks, between real processes."""

import multiprocessing
import sys
import time

import kit
import pytest

from wdsprep.errors import OutputError
from wdsprep.storage import open_folder

WHOLE = None


@pytest.mark.parametrize(
    ("held", "wanted", "gets_it"),
    [(0, 1, True), (0, 0, False), (0, WHOLE, False), (WHOLE, 0, False), (WHOLE, WHOLE, False)],
)
def test_only_changes_to_different_units_go_on_at_once(tmp_path, forked, monkeypatch, held, wanted, gets_it):
    def try_to_lock():
        try:
            with open_folder(str(tmp_path)).lock(wanted) as is_locked:
                sys.exit(0 if is_locked else 1)
        except OutputError:
            sys.exit(2)

    monkeypatch.setenv("WDSPREP_STALL_TIMEOUT", "0.3")
    with open_folder(str(tmp_path)).lock(held):
        assert kit.status_of(forked(try_to_lock)) == (0 if gets_it else 2)
    assert kit.status_of(forked(try_to_lock)) == 0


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
