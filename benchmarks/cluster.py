"""A billion samples in 100,000 units on 512 ranks, started, killed, resumed and finished.

Each rank is a forked process that calls `wdsprep.prepare`, so the listing, the plan, torch's store, the claims, the
lock, the ledger and the manifest are real. Only the workers and the device are left out: a rank commits each unit as
soon as it has claimed it, with a shard of one byte and a receipt for 10,000 samples.

The ranks are killed when 98% of the units are done, and new ranks do the rest.

It needs about 10 GB of memory. TMPDIR decides which file system is measured. For another size:

    python -m benchmarks.cluster UNITS RANKS
"""

import gc
import importlib
import json
import multiprocessing
import os
import resource
import signal
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import psutil

import wdsprep
from benchmarks.kit import Setup, line
from benchmarks.synthetic import RUNTIME
from wdsprep.dataset import layout
from wdsprep.dataset.manifest import Shard
from wdsprep.jobs.ledger import Ledger
from wdsprep.jobs.passes import UnitQueue
from wdsprep.jobs.ranks.messages import Finish, parse_order
from wdsprep.jobs.receipts import Receipt, Sums
from wdsprep.processes import die_with_parent_even_if_frozen
from wdsprep.records import Task, Unit
from wdsprep.run.rank import Rank
from wdsprep.sources.base import source_of

UNITS, RANKS, SAMPLES_PER_UNIT = 100_000, 512, 10_000
_FORK = multiprocessing.get_context("fork")
_SUMS = Sums(count=10**7, total=[0.1] * 4, squares=[1e7] * 4)


def _commit(ledger: Ledger, unit: Unit, recipe: str) -> None:
    name, samples = layout.shard_name(unit.index, 0), SAMPLES_PER_UNIT
    receipt = Receipt(
        unit=unit.index,
        identity=unit.version.text,
        recipe=recipe,
        read=samples,
        written=samples,
        skipped={},
        notes={},
        shards=[Shard(name=name, samples=samples, bytes=1, sha256="0" * 64, buckets={"256x256": samples})],
        sums=_SUMS,
        partial=False,
        damage="",
        runtime=RUNTIME,
    )
    shard = ledger.folder.temporary(b"0")
    ledger.commit(receipt, {name: shard})
    shard.discard()


class Launch:
    """One start of all ranks. Each waits with its first unit until `go`, so that starting is timed by itself."""

    def __init__(self, pattern: str, out: Path, ranks: int, tasks_to_do: int) -> None:
        """A rank that claims a task past `tasks_to_do` holds it until it is killed."""
        self._pattern, self._out, self._tasks_to_do = pattern, out, tasks_to_do
        self.cpu_to_start = _FORK.RawArray("d", ranks)  # seconds, by rank
        self.commits = _FORK.RawArray("q", ranks)
        self._gate, self._gate_opener = os.pipe()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
        self.processes = [_FORK.Process(target=self._be_rank, args=(rank,)) for rank in range(ranks)]

    def _be_rank(self, number: int) -> None:
        def drain(rank: Rank, tasks: UnitQueue[Task]) -> None:
            recipe = rank.plan.digest
            while (claimed := tasks.claims.take(held=0)) is not None:
                unit = tasks.fetch(claimed).unit
                if not self.cpu_to_start[number]:
                    self.cpu_to_start[number] = time.process_time()
                    os.read(self._gate, 1)
                if claimed >= self._tasks_to_do:
                    signal.pause()
                _commit(rank.ledger, unit, recipe)
                rank.tally.units += 1
                rank.tally.written += SAMPLES_PER_UNIT
                self.commits[number] += 1
                tasks.claims.finish()
                rank.after_unit()

        die_with_parent_even_if_frozen()
        if number:
            os.nice(19)  # on a cluster, rank 0 and its store do not queue for a core behind all other ranks
        os.environ.update(self._variables, RANK=str(number))
        with mock.patch.object(Rank, "run", drain):
            result = wdsprep.prepare(self._pattern, self._out, set={"vae": "none"}, device="cpu", quiet=True)
        sys.exit(not result.complete)

    def seconds_until(self, condition: Callable[[], bool]) -> float:
        began = time.perf_counter()
        while not condition():
            if any(process.exitcode for process in self.processes):
                raise RuntimeError("a rank has failed")
            time.sleep(0.1)
        return time.perf_counter() - began

    def start(self) -> float:
        """The seconds until every rank holds a unit."""
        began = time.perf_counter()
        for process in self.processes:
            process.start()
        self.seconds_until(lambda: all(self.cpu_to_start))
        return time.perf_counter() - began

    def go(self) -> None:
        os.write(self._gate_opener, bytes(len(self.processes)))

    def kill(self) -> None:
        started = [process for process in reversed(self.processes) if process.pid]
        for process in started:
            process.kill()
        for process in started:
            process.join()
            process.close()

    def describe_ranks(self) -> str:
        first, other = (psutil.Process(self.processes[n].pid).memory_full_info().uss / 1e6 for n in (0, -1))
        cpu = statistics.median(self.cpu_to_start[1:])
        return f"rank 0: {self.cpu_to_start[0]:.1f} CPU s, {first:.0f} MB; another: {cpu:.2f} CPU s, {other:.0f} MB"


def _write_sources(setup: Setup, units: int) -> str:
    """Only the first tar is read, for the first look at the data."""
    (folder := setup.scratch / "tars").mkdir()
    for number in range(units):
        (folder / f"{number:06d}.tar").touch()
    os.replace(setup.tars("first", 1, 4)[0], folder / "000000.tar")
    return f"{folder}/{{000000..{units - 1:06d}}}.tar"


def _import_before_the_fork() -> None:
    for name in ("api", "first_look", "coordination.leading"):
        importlib.import_module(f"wdsprep.run.{name}")
    source_of("tar")
    parse_order(Finish().model_dump())  # builds the messages' schemas
    gc.set_threshold(100_000)  # as the command does
    gc.freeze()  # so that the ranks go on sharing these pages


def simulate(setup: Setup, units: int, ranks: int) -> None:
    if units < 2 * ranks:
        raise SystemExit(f"{ranks} ranks need at least {2 * ranks} units, so that each gets one in both runs")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each rank has two pipes and two sockets
    pattern, out = _write_sources(setup, units), setup.scratch / "cluster"
    _import_before_the_fork()

    before_the_kill = units - max(ranks, units // 50)
    first = Launch(pattern, out, ranks, before_the_kill)
    try:
        line(f"start, until each of {ranks} ranks holds a unit", f"{first.start():.1f} s", first.describe_ranks())
        first.go()
        seconds = first.seconds_until(lambda: sum(first.commits) >= before_the_kill)
        line("claims and commits, by all ranks at once", f"{sum(first.commits) / seconds:,.0f} units/s")
    finally:
        first.kill()

    left = units - len(os.listdir(out / layout.RECEIPTS))
    second = Launch(pattern, out, ranks, left)
    try:
        line(f"resume after a kill, with {left:,} units left", f"{second.start():.1f} s", second.describe_ranks())
        second.go()
        second.seconds_until(lambda: sum(second.commits) >= left)
        seconds = second.seconds_until(lambda: not any(process.is_alive() for process in second.processes))
        assert [process.exitcode for process in second.processes] == [0] * ranks
        assert sum(second.commits) == left, "a unit was done twice"
    finally:
        second.kill()
    samples = json.loads((out / layout.MANIFEST).read_bytes())["samples"]
    assert samples == units * SAMPLES_PER_UNIT
    line(f"finish, from the last commit of {samples:,} samples", f"{seconds:.1f} s")


def run(setup: Setup) -> None:
    simulate(setup, UNITS, RANKS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="wdsprep-bench-") as scratch:
        simulate(Setup(Path(scratch), None, 1, "cpu", False), int(sys.argv[1]), int(sys.argv[2]))
