"""One process of a job: workers > device > writer."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from wdsprep.dataset.manifest import Runtime
from wdsprep.errors import Blame, OutputError, UsageError
from wdsprep.jobs.claims import Claims
from wdsprep.jobs.ranks.cluster import Cluster
from wdsprep.jobs.ranks.messages import Report, Status
from wdsprep.jobs.ranks.posting import Tasks
from wdsprep.pipeline.dispatcher import Dispatcher, batches_in_shared_memory
from wdsprep.plan.plan import Plan
from wdsprep.plugins import PluginError
from wdsprep.records import Batch, Begin, End, Event, Failure, Task, has_samples
from wdsprep.run.device.engine import Flight
from wdsprep.run.startup import Setup
from wdsprep.run.writing.writer import Tally, Writer

_SECONDS_FOR_LAST_COMMITS = 2  # after Ctrl-C


class Stopwatch:
    """Splits the time of the device's process among what it waits for."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._mark: float | None = None

    def start(self) -> None:
        self._mark = self._mark or time.perf_counter()

    def charge(self, account: str) -> None:
        """The time since the last charge."""
        if self._mark:
            now = time.perf_counter()
            self.seconds[account] += now - self._mark  # type: ignore[assignment]
            self._mark = now

    def stop(self) -> None:
        self._mark = None


class Rank:
    def __init__(self, cluster: Cluster, setup: Setup, plan: Plan) -> None:
        """Once the plan is frozen and the models are loaded."""
        self.cluster, self.plan, self.ledger, self.warn = cluster, plan, setup.site.ledger, setup.site.console.warn
        self.work, self.engine, self.workers = setup.work_for(plan), setup.models.engine, setup.workers
        self.ledger.check_fence()
        if setup.hardware.placement.is_first_on_host:
            self.ledger.folder.sweep()
        self._save_tuning = setup.save_tuning
        self._save_tuning()
        self.tally, self.clock = Tally(), Stopwatch()
        self.after_unit: Callable[[], None] = lambda: None
        self._flight: Flight | None = None  # the batch that is on the device
        self._behind: list[Event] = []  # what came after it, and must reach the writer after it
        cluster.status = self.status

    def _loop(self, dispatcher: Dispatcher, writer: Writer) -> None:
        """The run loop: workers --uint8 batches--> device --arrays--> writer.

        It waits for the device once a batch, and only when the next batch is already queued.
        """
        while not (dispatcher.is_over or self._must_stop):
            event = dispatcher.next_event(prefer=writer.has_room)
            self.clock.charge("workers")
            if isinstance(event, Batch) and has_samples(event):
                self.clock.start()  # starting the workers says nothing about the pace
                flight = self.engine.launch(event)
                dispatcher.release(event)
                self._land(writer)
                self._flight = flight
            elif event:
                self._follow_units(event)
                self._behind.append(event)
            if not self._flight or self._flight.has_arrived():
                self._land(writer)
        if not self._must_stop:
            self._land(writer)

    def _follow_units(self, event: Event) -> None:
        if isinstance(event, Begin):
            self.engine.begin_unit(event.unit)
        elif isinstance(event, End):
            self.engine.end_unit(event.unit)

    def _land(self, writer: Writer) -> None:
        """Hands the batch on the device to the writer, and then the events behind it."""
        flight, self._flight = self._flight, None
        landed = self.engine.land(flight) if flight else None
        self.clock.charge("device")
        if landed:
            writer.put(landed.batch, landed.arrays)
        behind, self._behind = self._behind, []
        for event in behind:
            writer.put(event)
            if isinstance(event, End):
                self._unit_ended(event)
        self.clock.charge("writer")

    def _unit_ended(self, end: End) -> None:
        if end.ends_job and end.failure:
            raise PluginError(end.failure.error)
        self._save_tuning()
        self.after_unit()

    @property
    def _must_stop(self) -> bool:
        return self.cluster.stopping.is_set() or self.tally.must_stop

    @contextlib.contextmanager
    def _writer(self, tasks: Mapping[int, Task]) -> Iterator[Writer]:
        writer = Writer(self.plan, self.ledger, tasks, self.tally, self.runtime)
        try:
            try:
                yield writer
            except Exception:
                writer.close()  # units that had ended are sound
                raise
            self.clock.charge("workers")
            writer.close()
        except KeyboardInterrupt:
            self.ledger.folder.patience.call_off("interrupted")
            writer.close(_SECONDS_FOR_LAST_COMMITS)
            raise
        finally:
            self._flight, self._behind = None, []
            self.clock.charge("writer")
            self.clock.stop()

    def _may_share_memory(self, workers: int) -> bool:
        placement = self.engine.hardware.placement
        if placement.shared_memory is None:
            return True
        views = {encoder.view for encoder in self.work.encoders if encoder.view}
        batch_bytes = 4 * self.work.batch_size * sum(math.prod(view.spec.size) for view in views)  # pixels and noise
        needed = batch_bytes * batches_in_shared_memory(workers) * placement.ranks_on_host
        if needed > placement.shared_memory:
            self.warn(
                f"/dev/shm has {placement.shared_memory // 2**20:,} MiB free, so batches take a slower way; "
                f"in Docker, raise it with --shm-size={math.ceil(1.1 * needed / 2**30)}g"
            )
        return needed <= placement.shared_memory

    def _drain(self, claims: Claims, tasks: Tasks) -> None:
        """Starts the workers and the writer, and runs the loop. It looks only at the tasks that it claims."""
        claimed: dict[int, Task] = {}  # by unit

        def fetch_task(number: int) -> Task:
            task = tasks[number]
            claimed[task.unit.index] = task
            return task

        workers = min(self.workers, math.ceil(len(tasks) / self.cluster.world))
        share = self._may_share_memory(workers)
        dispatcher = Dispatcher(claims, fetch_task, self.work, workers, self.workers, share, self.warn)
        with self._writer(claimed) as writer, dispatcher.running():
            self._loop(dispatcher, writer)

    def run(self, tasks: Tasks) -> Report:
        """Works until no task of the round is left to claim, and reports."""
        claims, error = self.cluster.claims(len(tasks)), None
        try:
            if not (claims.exhausted or self._must_stop):
                self._drain(claims, tasks)
        except UsageError as problem:
            error = str(problem)
        except OutputError as problem:
            self.tally.failures[self.ledger.folder.url] = Failure(Blame.OUTPUT, str(problem))
            self.tally.must_stop = True
        return Report(failures=self.tally.failures, error=error)

    def runtime(self) -> Runtime:
        choices = {runner.encoder.name: runner.choice for runner in self.engine.runners}
        return Runtime(
            device=self.engine.hardware.name,
            precisions={name: choice.precision for name, choice in choices.items()},
            forms={name: choice.form or "" for name, choice in choices.items()},
            batch_size=self.work.batch_size,
            threads=self.engine.hardware.threads,
        )

    def status(self) -> Status:
        return self.tally.status(dict(self.clock.seconds))
