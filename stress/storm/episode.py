"""One dataset, from its first job to its manifest, and the checks on every job that ends."""

import contextlib
import re
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

from stress.storm.jobs import Job, send
from stress.storm.network import Loopback
from stress.storm.oracle import Wrong, judge, read_dataset
from stress.storm.sources import Server, Sources
from stress.storm.store import StoreProxy

PATIENCE = 240  # seconds without the expected event that count as a hang
BATCH_SIZES = 2, 3
_OUR_TRACEBACK = re.compile(r'File "[^"]*/wdsprep/[^"]*", line')


@dataclass
class World:
    """What all episodes share."""

    dice: Random
    network: Loopback
    server: Server
    scratch: Path
    recipe: list[str]  # as flags
    environment: dict[str, str]
    proxy: StoreProxy | None
    fills_the_disk: bool
    calm: dict[str, set[str]] = field(default_factory=dict)  # the checksums that each shard may have
    faults: Counter[str] = field(default_factory=Counter)
    endings: Counter[str] = field(default_factory=Counter)


@dataclass
class _Start:
    """The state of the sources when a job started."""

    versions: Mapping[str, int]
    changes: int


class Episode:
    def __init__(self, world: World, sources: Sources, out: str, filesystem: Any) -> None:
        self.world, self.sources, self.out, self.filesystem = world, sources, out, filesystem
        self.running: dict[Job, _Start] = {}
        self.is_complete = False  # a job has ended with 0, and no source has changed since it started
        self._complete_at = -1
        self._receipt_times: dict[int, int] = {}
        self._ended: list[Job] = []
        self._aside: dict[Job, _Start] = {}
        self._timers: list[threading.Timer] = []

    @property
    def is_local(self) -> bool:
        return self.out.startswith("/")

    def start(self, ranks: int, flags: Sequence[str] = (), sources: Sequence[str] = ()) -> Job:
        dice = self.world.dice
        arguments = [*(sources or self.sources.names), f"--out={self.out}", *self.world.recipe, *flags]
        arguments += ["--update", "--missing=drop", "--workers=2", f"--batch-size={dice.choice(BATCH_SIZES)}"]
        arguments += dice.choice([[], ["--accept-damaged"]])
        start = _Start(dict(self.sources.versions), self.sources.changes)
        job = Job(arguments, self.world.network, ranks, self.world.environment)
        self.running[job] = start
        return job

    def set_aside(self, job: Job) -> None:
        """Nothing waits for this job until it is taken back."""
        self._aside[job] = self.running.pop(job)

    def take_back(self) -> None:
        self.running |= self._aside
        self._aside.clear()

    def later(self, seconds: float, action: Callable[[], object]) -> None:
        self._timers.append(threading.Timer(seconds, action))
        self._timers[-1].start()

    def let_brief_faults_pass(self) -> None:
        while self._timers:
            self._timers.pop().join()

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                raise Wrong(f"hung while waiting for {what}")
            time.sleep(0.1)
            self.check_jobs_that_ended()

    def check_jobs_that_ended(self) -> None:
        for job in [job for job in self.running if job.has_ended()]:
            start = self.running.pop(job)
            self._ended.append(job)
            if _OUR_TRACEBACK.search(job.output):
                raise Wrong("a job printed a traceback")
            if job.claims_success:
                self._check_success(start)
            elif "another job has changed the plan" in job.output:
                self.world.endings["were overtaken"] += 1
            else:
                self.world.endings["ended with another status"] += 1

    def _check_success(self, start: _Start) -> None:
        sources_have_changed = self.sources.changes != start.changes
        if dataset := read_dataset(self.filesystem, self.out):
            judge(*dataset, start.versions, self.world.calm)
            self.world.endings["ended with 0 and were checked"] += 1
        elif sources_have_changed and self.running:
            self.world.endings["ended with 0, but a newer job had begun an update before the check"] += 1
        else:
            raise Wrong("a job ended with 0, and the dataset is not complete")
        self._complete_at = max(self._complete_at, start.changes)

    def settle(self) -> None:
        """Waits for all jobs. None of them may have spoilt what another had completed."""
        self.let_brief_faults_pass()
        self.wait_until(lambda: not self.running, "the jobs to end")
        self.wait_until(lambda: not any(job.survivors() for job in self._ended), "the last process to go")
        self.is_complete = self._complete_at == self.sources.changes
        if dataset := read_dataset(self.filesystem, self.out):
            judge(*dataset, self.sources.versions if self.is_complete else {}, self.world.calm)
        elif self.is_complete:
            raise Wrong("a job has marked a complete dataset as changing")
        elif self._complete_at >= 0 and not self.filesystem.exists(f"{self.out}/manifest.json"):
            raise Wrong("a change has left the dataset without a manifest")
        self._check_that_no_work_was_lost()
        self._ended.clear()

    def _check_that_no_work_was_lost(self) -> None:
        """A remote tar is the unit of its own number. Once it is done, only a rewrite may undo it."""
        unchanged = [int(item[6:]) for item in self.sources.items("remote") if not self.sources.versions[item]]
        paths = {unit: Path(self.out, f".wdsprep/receipts/{unit:06d}.json") for unit in unchanged}
        times = {unit: path.stat().st_mtime_ns for unit, path in paths.items() if self.is_local and path.exists()}
        if undone := [x for x in unchanged if x in self._receipt_times and self._receipt_times[x] != times.get(x)]:
            raise Wrong(f"the finished units {undone} were undone")
        self._receipt_times = times

    def receipts(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return self.filesystem.ls(f"{self.out}/.wdsprep/receipts", detail=False)
        return []

    def abandon(self) -> str:
        """Ends all processes, and returns the last that each job said."""
        for timer in self._timers:
            timer.cancel()
        jobs = [*self._ended, *self.running, *self._aside]
        for job in jobs:
            send(job.survivors(), signal.SIGKILL)
        return "\n".join(f"--- a job's output ---\n{job.output[-6000:]}" for job in jobs)
