"""One process of `encode`: workers > device > writer."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping

from wdsprep.dataset.manifest import Runtime
from wdsprep.errors import UsageError
from wdsprep.jobs.passes import UnitQueue
from wdsprep.jobs.tally import Tally
from wdsprep.pipeline.dispatcher import Dispatcher, batches_in_shared_memory
from wdsprep.plan.additions import check_nothing_is_lost
from wdsprep.plan.plan import Plan
from wdsprep.records import Batch, Begin, End, Event, Task, has_samples
from wdsprep.run.device.engine import Flight
from wdsprep.run.startup import Setup
from wdsprep.run.writing.writer import Writer


class Stopwatch:
    """Splits the time of the device's process among what it waits for."""

    def __init__(self, seconds: dict[str, float]) -> None:
        self.seconds = seconds
        self._mark: float | None = None

    def start(self) -> None:
        self._mark = self._mark or time.perf_counter()

    def charge(self, account: str) -> None:
        """The time since the last charge."""
        if self._mark:
            now = time.perf_counter()
            self.seconds[account] = self.seconds.get(account, 0) + now - self._mark
            self._mark = now

    def stop(self) -> None:
        self._mark = None


class Rank:
    def __init__(self, setup: Setup, plan: Plan, tally: Tally) -> None:
        """Once the plan is frozen and the models are loaded."""
        self.plan, self.ledger, self.warn = plan, setup.site.ledger, setup.site.console.warn
        self.work, self.engine, self.workers = setup.work_for(plan), setup.models.engine, setup.workers
        self.models = setup.models
        self.ledger.check_fence()
        if setup.hardware.placement.is_first_on_host:
            self.ledger.folder.sweep()
        self._save_tuning = setup.save_tuning
        self._save_tuning()
        self.tally, self.clock = tally, Stopwatch(tally.seconds)
        self.after_unit: Callable[[], None] = lambda: None
        self._flight: Flight | None = None  # the batch that is on the device
        self._behind: list[Event] = []  # what came after it, and must reach the writer after it

    def _loop(self, dispatcher: Dispatcher, writer: Writer, must_stop: Callable[[], bool]) -> None:
        """The run loop: workers --uint8 batches--> device --arrays--> writer.

        It waits for the device once a batch, and only when the next batch is already queued.
        """
        while not (dispatcher.is_over or must_stop()):
            event = dispatcher.next_event(prefer=writer.has_room)
            self.clock.charge("workers")
            if isinstance(event, Batch) and has_samples(event):
                check_nothing_is_lost(event, self.plan)
                self.clock.start()  # starting the workers says nothing about the pace
                self.models.load_for(event)
                flight = self.engine.launch(event)
                dispatcher.release(event)
                self._land(writer)
                self._flight = flight
            elif event:
                self._follow_units(event)
                self._behind.append(event)
            if not self._flight or self._flight.has_arrived():
                self._land(writer)
        if not must_stop():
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
            raise UsageError(end.failure.error)
        self._save_tuning()
        self.after_unit()

    @contextlib.contextmanager
    def _writer(self, tasks: Mapping[int, Task]) -> Iterator[Writer]:
        try:
            with Writer(self.plan, self.ledger, tasks, self.tally, self.runtime) as writer:
                yield writer
                self.clock.charge("workers")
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
        if video := self.work.recipe.video:
            batch_bytes *= video.longest
        needed = batch_bytes * batches_in_shared_memory(workers) * placement.ranks_on_host
        if needed > placement.shared_memory:
            self.warn(
                f"/dev/shm has {placement.shared_memory // 2**20:,} MiB free, so batches take a slower way; "
                f"in Docker, raise it with --shm-size={math.ceil(1.1 * needed / 2**30)}g"
            )
        return needed <= placement.shared_memory

    def run(self, tasks: UnitQueue[Task]) -> None:
        """Starts the workers and the writer, and runs the loop until no task of the round is left to claim."""
        claimed: dict[int, Task] = {}  # by unit

        def fetch_task(number: int) -> Task:
            task = tasks.fetch(number)
            claimed[task.unit.index] = task
            return task

        workers = min(self.workers, math.ceil(tasks.claims.count / tasks.world))
        share = self._may_share_memory(workers)
        dispatcher = Dispatcher(tasks.claims, fetch_task, self.work, workers, self.workers, share, self.warn)
        with self._writer(claimed) as writer, dispatcher.running():
            self._loop(dispatcher, writer, tasks.must_stop)

    def runtime(self) -> Runtime:
        """A model that has not been needed is stated as it ran for the members that are reused."""
        ways, earlier = {}, [stock.runtime for stock in self.work.stocks if stock.runtime]
        for runner in self.engine.runners:
            if (name := runner.encoder.name) not in self.models.deferred:
                ways[name] = runner.choice.precision, runner.choice.form or ""
            elif stored := next((runtime for runtime in earlier if name in runtime.forms), None):
                ways[name] = stored.precisions[name], stored.forms[name]
        return Runtime(
            device=self.engine.hardware.name,
            precisions={name: precision for name, (precision, _) in ways.items()},
            forms={name: form for name, (_, form) in ways.items()},
            batch_size=self.work.batch_size,
            threads=self.engine.hardware.threads,
        )
