"""One process of a job: workers > device > writer."""

import contextlib
import dataclasses
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from wdsprep.errors import UsageError
from wdsprep.pipeline.work import Work
from wdsprep.pipeline.workers import HELD_BATCHES, WorkerDied, fits_shared_memory, run_workers
from wdsprep.plan.ledger import Ledger
from wdsprep.plan.plan import Plan
from wdsprep.records import Batch, Begin, End, Runtime, Task
from wdsprep.run.coordination.cluster import Cluster
from wdsprep.run.device.engine import Engine, Flight
from wdsprep.run.writing.writer import Tally, Writer

_WORKER_RESTARTS = 3


class Rank:
    def __init__(
        self,
        cluster: Cluster,
        plan: Plan,
        ledger: Ledger,
        work: Work,
        engine: Engine,
        workers: int,
        warn: Callable[[str], None],
    ) -> None:
        self.cluster, self.plan, self.ledger, self.work, self.engine = cluster, plan, ledger, work, engine
        self.workers, self.warn = workers, warn
        self.tally = Tally()
        self.seconds: Counter[str] = Counter()  # what the device's process spent its time on, or waiting for
        self.after_unit: Callable[[], None] = lambda: None
        self._flight: Flight | None = None
        self._mark: float | None = None
        cluster.status = self.status

    def _handle(self, writer: Writer, event: Begin | Batch | End | None) -> bool:
        """The run loop's body. Returns whether to go on."""
        is_work = isinstance(event, Batch) and bool(event.keys)
        if is_work and self._mark is None:
            self._mark = time.perf_counter()  # starting the workers says nothing about the pace
        self._charge("workers")
        before, self._flight = self._flight, None
        if isinstance(event, Batch) and is_work:
            self._flight = self.engine.launch(event)
        if before:
            arrays, notes = self.engine.land(before)
            before.batch.notes.update(notes)
            self._charge("device")
            writer.put(dataclasses.replace(before.batch, tensors={}), arrays)
        else:
            self._charge("device")
        if event and not is_work:
            writer.put(event)
        if isinstance(event, End):
            self.after_unit()
        self._charge("writer")
        return not (self.cluster.stopping.is_set() or self.tally.must_stop)

    def _charge(self, account: str) -> None:
        if self._mark is not None:
            now = time.perf_counter()
            self.seconds[account] += now - self._mark  # type: ignore[assignment]
            self._mark = now

    @contextlib.contextmanager
    def _writer(self, tasks: Sequence[Task]) -> Iterator[Writer]:
        writer = Writer(self.plan, self.ledger, {t.unit.index: t for t in tasks}, self.tally, self.runtime)
        reason = None
        try:
            yield writer
        except WorkerDied as death:
            reason = f"a worker died ({death}); if memory ran out, lower --workers"
            raise
        finally:
            self._flight = None
            self._charge("workers")
            writer.close(reason)
            self._charge("writer")
            self._mark = None

    def _drain(self, claims: Iterable[Task], tasks: Sequence[Task]) -> None:
        hardware = self.engine.hardware
        workers = min(self.workers, math.ceil(len(tasks) / self.cluster.world))
        # With fewer units than workers, the spare cores decode each unit's batches together.
        work = dataclasses.replace(self.work, decode_threads=self.workers // workers)
        batch_bytes = 4 * self.work.batch_size * math.prod(self.plan.recipe.image.size)
        share = fits_shared_memory(batch_bytes * (HELD_BATCHES + 1) * workers * hardware.ranks_here)
        if not share:
            self.warn("/dev/shm is small, so batches take a slower way; in Docker, raise it with --shm-size=8g")
        with self._writer(tasks) as writer:
            run_workers(claims, work, workers, lambda event: self._handle(writer, event), share)

    def run(self, tasks: Sequence[Task], dealt: int) -> dict[str, Any]:
        """Works until no task of the round is left to claim, and reports."""
        error = None
        with self.cluster.claims(tasks, dealt) as claims:
            for _ in range(1 + _WORKER_RESTARTS):
                try:
                    self._drain(claims, tasks)
                except WorkerDied:
                    continue
                except UsageError as problem:
                    error = str(problem)
                break
        return {"failures": self.tally.failures, "error": error}

    def runtime(self) -> Runtime:
        hardware, runners = self.engine.hardware, self.engine.runners
        return Runtime(
            device=hardware.name,
            precisions={runner.encoder.name: runner.precision for runner in runners},
            forms={runner.encoder.name: runner.variant for runner in runners},
            batch_size=self.work.batch_size,
            threads=hardware.threads,
        )

    def status(self) -> dict[str, Any]:
        return self.tally.snapshot() | {"seconds": dict(self.seconds), "time": time.monotonic()}
