"""Tasks on their way from rank 0 to another rank, through torch's real store."""

import contextlib
import dataclasses
import random

import kit
import pytest

from wdsprep.jobs.ranks.cluster import Ranks
from wdsprep.jobs.ranks.messages import Round
from wdsprep.jobs.ranks.store import KeyValueStore
from wdsprep.records import Task, Unit, Version
from wdsprep.run.coordination.posting import post_task, posted_task
from wdsprep.sources.trees.folders import FolderAccess


@pytest.fixture
def ranks(monkeypatch):
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": kit.free_port(), "WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    with contextlib.ExitStack() as exits:
        joined = []
        for rank in "01":
            monkeypatch.setenv("RANK", rank)
            joined.append(exits.enter_context(contextlib.closing(Ranks(print))))
        yield joined


def slice_of_a_folder(index, rows="rows"):
    access = FolderAccess("/caf\udce9", rows)
    return Unit("folder", "photos", Version(f"digest {index}"), (index, index + 1), 250, index, access, f"{index}.jpg")


def in_full(task):
    """Units that are equal may still differ in these."""
    return task, task.unit.access, task.unit.first, task.unit.version.basis


def deal(ranks, tasks):
    leader, follower = ranks
    leader.post(map(post_task, tasks))
    leader.send(Round(pass_name="any", count=len(tasks)))
    assert follower.receive().count == len(tasks)
    return lambda number: posted_task(follower.posted(number))


def test_every_task_of_each_round_arrives_whole(ranks):
    plain = [Task(slice_of_a_folder(index)) for index in range(1100)]  # more than one request holds
    over_the_stores_limit = slice_of_a_folder(7, random.Random(0).randbytes(9 * 2**20).hex())
    unusual = [
        Task(over_the_stores_limit),
        Task(slice_of_a_folder(3), cap=5, staged=True, failed_before=True, was_given_up=True),
        Task(dataclasses.replace(slice_of_a_folder(9), access=None)),
    ]
    for tasks in (plain, unusual):
        fetch = deal(ranks, tasks)
        assert [in_full(fetch(number)) for number in range(len(tasks))] == list(map(in_full, tasks))


def test_what_a_rank_reads_for_one_task_does_not_grow_with_the_round(ranks, monkeypatch):
    sizes, get_many = [], KeyValueStore.get_many

    def measured(store, keys):
        values = get_many(store, keys)
        sizes.extend(map(len, values))
        return values

    def bytes_read(count):
        sizes.clear()
        assert deal(ranks, [Task(slice_of_a_folder(index)) for index in range(count)])(1).unit.index == 1
        return sum(sizes)

    monkeypatch.setattr(KeyValueStore, "get_many", measured)
    assert 0 < bytes_read(5000) < 1.1 * bytes_read(2)
