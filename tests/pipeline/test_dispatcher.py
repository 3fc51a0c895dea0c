"""The order in which real workers' batches reach the device."""

import dataclasses
import itertools
import multiprocessing
import os
import signal

import kit
import pytest

from wdsprep.pipeline import dispatcher
from wdsprep.pipeline.dispatcher import Dispatcher
from wdsprep.plan.schedule import Schedule
from wdsprep.processes import ResizablePool
from wdsprep.records import End, has_samples

NO_VAE = {"vae": "none"}


@pytest.fixture
def turns(monkeypatch):
    """Lists each batch's unit, and each End. The device is slower than any worker: it waits until all are ready."""
    turns, next_event = [], Dispatcher.next_event

    def slowly(self, prefer):
        if self._work.is_a_look:
            return next_event(self, prefer)
        while not all(unit.events for unit in self._open.values()):
            self._receive()
        event = next_event(self, lambda unit: True)
        if isinstance(event, End) or (event and has_samples(event)):
            turns.append(event if isinstance(event, End) else event.unit)
        return event

    monkeypatch.setattr(Dispatcher, "next_event", slowly)
    return turns


def test_units_finish_one_after_another_when_the_device_sets_the_pace(tmp_path, encode, turns, monkeypatch):
    monkeypatch.setattr(dispatcher, "_LONGEST_WAIT_SECONDS", 10**9)
    encode(kit.write_tars(tmp_path / "in", 8, 10), NO_VAE, workers=8, batch_size=1)
    assert turns == [turn for unit in range(8) for turn in (*[unit] * 10, End(unit, 10))]


def test_a_unit_that_has_waited_long_gets_a_turn_but_the_first_still_ends_early(tmp_path, encode, turns, monkeypatch):
    monkeypatch.setattr(dispatcher, "_LONGEST_WAIT_SECONDS", 0)
    encode(kit.write_tars(tmp_path / "in", 8, 20), NO_VAE, workers=8, batch_size=1)
    first_end = turns.index(End(0, 20))
    assert len(set(turns[:first_end])) > 2
    assert first_end < 0.2 * len(turns)


def test_a_stalled_unit_holds_no_other_back(tmp_path, site, encode):
    out = tmp_path / "out"
    for number in range(4):
        site.add(f"{number}.tar", kit.tar_bytes(kit.pairs(range(10 * number, 10 * number + 10))))

    def when_the_others_are_done(request, data):
        kit.wait_for(lambda: len(kit.receipt_times(out)) == 3, 25)
        request.serve(data)

    site.faults["1.tar"] = [when_the_others_are_done]
    encode(f"{site.url}/{{0..3}}.tar", NO_VAE | {"source.store_captions": True}, out, workers=2, batch_size=1)
    times = kit.receipt_times(out)
    assert max(times, key=times.get) == "000001.json"
    assert len(site.hits("1.tar")) == 1


def test_a_frozen_worker_is_replaced_though_its_task_does_not_fit_into_its_pipe(tmp_path, encode, monkeypatch):
    next_round, new_process = Schedule.next_round, Dispatcher._new_process

    def large_tasks(self):
        return [dataclasses.replace(task, culprits={10**6: ("", "x" * 2**21)}) for task in next_round(self)]

    def frozen_at_first(self):
        process = new_process(self)
        if not self._work.is_a_look and kit.is_first_time(tmp_path / "frozen"):
            os.kill(process.pid, signal.SIGSTOP)
        return process

    monkeypatch.setattr(Schedule, "next_round", large_tasks)
    monkeypatch.setattr(Dispatcher, "_new_process", frozen_at_first)
    monkeypatch.setenv("WDSPREP_STALL_TIMEOUT", "3")
    assert len(kit.samples(encode(kit.write_tars(tmp_path / "in", 2, 3), NO_VAE, workers=1))) == 6
    assert (tmp_path / "frozen").exists()


def test_a_worker_runs_only_a_few_batches_ahead(tmp_path, encode, turns, monkeypatch):
    waiting, whose_turn = [], Dispatcher._whose_turn

    def noting(self, ready, prefer):
        if not self._work.is_a_look:
            waiting.extend(sum(map(has_samples, unit.events)) for unit in ready)
        return whose_turn(self, ready, prefer)

    monkeypatch.setattr(Dispatcher, "_whose_turn", noting)
    encode(kit.write_tars(tmp_path / "in", 8, 30), NO_VAE, workers=8, batch_size=1)
    assert max(waiting) == 2


def test_the_last_unit_decodes_with_the_cores_of_the_idle_workers(tmp_path, encode, monkeypatch):
    for number, size in enumerate([1, 1, 40]):
        kit.write_tar(tmp_path / f"in/{number}.tar", kit.pairs(range(100 * number, 100 * number + size)))
    threads, each, parent = multiprocessing.Value("i"), ResizablePool.map, os.getpid()
    batches = itertools.count()

    def noting(self, function, items, count):
        if os.getpid() != parent:
            if next(batches) == 1:  # only the long unit has a second batch
                kit.wait_for(lambda: len(kit.receipt_times(tmp_path / "out")) == 2)
            threads.value = count
        return each(self, function, items, count)

    monkeypatch.setattr(ResizablePool, "map", noting)
    encode(tmp_path / "in", NO_VAE, tmp_path / "out", workers=3, batch_size=1)
    assert threads.value == 3
