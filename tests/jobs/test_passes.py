"""Toy passes on three forked ranks, which meet at torch's real store."""

import multiprocessing
import os
import signal
from collections import Counter

import kit
import pytest
import torch.distributed  # noqa: F401  # before the forks, so that no rank pays for it

from wdsprep.errors import AlreadyReported, OutputError, UsageError
from wdsprep.jobs.console import Console
from wdsprep.jobs.job import run_job
from wdsprep.jobs.outcome import Result, errors_of
from wdsprep.jobs.passes import Pass
from wdsprep.jobs.progress import Progress
from wdsprep.jobs.ranks.messages import Message

FORK = multiprocessing.get_context("fork")
UNITS = list(range(20))


class Number(Message, frozen=True):
    value: int


class Write(Pass):
    """Commits a unit as a file that names the rank. `faults` has what some ranks call with a unit in hand."""

    orders = (Number,)

    def __init__(self, folder, faults=None):
        super().__init__()
        self.folder, self.faults = folder, faults or {}

    def work(self, units):
        rank = int(os.environ["RANK"])
        for unit in units:
            self.faults.get(rank, lambda: None)()
            kit.write(self.folder / f"{self.name}-{unit}-{rank}", "")
            self.tally.units += 1

    def obey(self, order, rank):
        return Number(value=order.value + rank)


class WriteAgain(Write):
    pass


def done(folder, name="Write"):
    """How often each unit was committed."""
    return Counter(int(path.name.split("-")[1]) for path in folder.glob(f"{name}-*"))


def on_three_ranks(lead, passes, timeout=60):
    """What `run_job` returned or raised on each rank that lived."""
    outcomes, port = FORK.SimpleQueue(), kit.free_port()

    def be_rank(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="3", RANK=str(rank))
        os.environ["WDSPREP_RANK_TIMEOUT"] = str(timeout)
        try:
            outcomes.put((rank, run_job(lead, lambda: passes, Console(quiet=True), "out")))
        except UsageError as error:
            outcomes.put((rank, error))

    processes = [FORK.Process(target=be_rank, args=(rank,)) for rank in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    return dict(outcomes.get() for process in processes if process.exitcode == 0)


def one_pass(work, **options):
    def lead(leader):
        totals = leader.run(work, UNITS, Progress(len(UNITS), 0, None))
        return Result(complete=not leader.failures, samples=totals.units, failures=errors_of(leader.failures))

    return on_three_ranks(lead, [work], **options)


def raising(error):
    def fault():
        raise error

    return fault


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_passes_follow_each_other_on_the_same_ranks_and_are_counted_apart(tmp_path):
    first, second = Write(tmp_path), WriteAgain(tmp_path)

    def lead(leader):
        answers = leader.ask(first, Number(value=10), Number)
        counts = {f"answer {rank}": answer.value for rank, answer in answers.items()}
        counts["first"] = leader.run(first, UNITS, Progress(20, 0, None)).units
        counts["second"] = leader.run_rounds(second, [[0], [1, 2, 3, 4]], Progress(5, 0, None)).units
        return Result(complete=True, sides=counts)

    expected = Result(complete=True, sides={"answer 1": 11, "answer 2": 12, "first": 20, "second": 5})
    assert on_three_ranks(lead, [first, second]) == dict.fromkeys(range(3), expected)
    assert (done(tmp_path), done(tmp_path, "WriteAgain")) == (Counter(UNITS), Counter(range(5)))
    assert {path.name[-1] for path in tmp_path.glob("WriteAgain-*")} == set("012")


@pytest.mark.parametrize(
    ("fault", "failures"),
    [
        (raising(RuntimeError("a bad card")), {"rank 1": "RuntimeError: a bad card"}),
        (raising(OutputError("the disk is full")), {"out": "the disk is full"}),
        (die, {"rank 1": "it stopped answering"}),
    ],
)
def test_a_rank_that_fails_costs_only_the_unit_in_its_hand(tmp_path, fault, failures):
    results = one_pass(Write(tmp_path, {1: fault}), timeout=5)
    assert results[0] == results[2] == Result(complete=False, samples=19, failures=failures)
    assert done(tmp_path) == Counter(UNITS) - Counter([1])


@pytest.mark.parametrize("rank", [0, 2])
def test_a_wrong_call_that_one_rank_finds_is_raised_on_all(tmp_path, rank):
    errors = one_pass(Write(tmp_path, {rank: raising(UsageError("no such column"))}))
    assert [(type(error), str(error)) for error in errors.values()] == [(AlreadyReported, "no such column")] * 3


@pytest.mark.slow
def test_the_other_ranks_end_when_the_leader_is_lost(tmp_path):
    assert one_pass(Write(tmp_path, {0: die}), timeout=5) == dict.fromkeys([1, 2], Result(complete=False))
