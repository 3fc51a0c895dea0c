"""Rank 0's side: it places the ranks, has them load their models, and deals out rounds of units.

It encodes like any other rank, and watches them all.
"""

import dataclasses
import time
from collections.abc import Sequence

from wdsprep.encoders import checkpoint
from wdsprep.errors import UsageError
from wdsprep.format import layout
from wdsprep.pipeline.probe import explain_skips, is_hopeless
from wdsprep.plan.plan import Plan
from wdsprep.plan.schedule import Schedule
from wdsprep.recipe import Recipe
from wdsprep.records import Task, Unit
from wdsprep.run.coordination.cluster import Cluster
from wdsprep.run.coordination.messages import Assignment, Begun, Introduce, Load, Placement, Report, Round, Seat
from wdsprep.run.device.placement import describe_seat, device_for, place_ranks
from wdsprep.run.options import Options
from wdsprep.run.rank import Rank
from wdsprep.run.reporting.console import Console
from wdsprep.run.reporting.progress import Progress, Totals, watching
from wdsprep.run.reporting.summary import describe_run
from wdsprep.run.reporting.tracking import tracking
from wdsprep.run.startup import Startup


def _assignment(task: Task) -> Assignment:
    access = None if task.unit.access is None else dict(task.unit.access)
    return Assignment(
        unit=task.unit.index, access=access, cap=task.cap, staged=task.staged, failed_before=task.failed_before
    )


class Leader:
    def __init__(self, cluster: Cluster, options: Options, console: Console) -> None:
        self.cluster, self.options, self.console = cluster, options, console
        self.failures: dict[str, str] = {}
        self._errors: list[str] = []  # any of these ends the job
        self._placements: list[Placement] = []

    def place_ranks(self, recipe: Recipe) -> Placement:
        """Finds every rank's device. Returns this one's placement."""
        device = device_for(recipe, self.options)
        self.cluster.send(Introduce())
        seats = [describe_seat(device)]
        for rank, seat in self.cluster.collect(Seat).items():
            if seat and seat.error:
                raise UsageError(f"rank {rank}: {seat.error}")
            # A rank that has died needs no device. The first round reports it.
            seats.append(seat or seats[0].model_copy(update={"host": f"the machine of rank {rank}"}))
        self._placements = place_ranks(seats, device, self.console.warn)
        return self._placements[0]

    def load_models(self, startup: Startup, plan: Plan, pending: Sequence[Unit]) -> None:
        """All ranks load, check and race at the same time. Only the fp32 references are computed here alone."""
        outline = dataclasses.replace(plan, units=plan.units[:1]).as_json()
        self.cluster.send(
            Load(plan=outline, is_new=startup.is_new, placements=self._placements, file_digests=checkpoint.file_digests)
        )
        check = startup.make_check(pending, self.cluster.world)
        self.cluster.send(check)
        startup.load_models(check)

    def _totals(self) -> Totals:
        return Totals.of(self.cluster.statuses())

    def _play(self, rank: Rank, tasks: Sequence[Task], begun: Begun | None) -> None:
        if self.cluster.world > 1:
            self.cluster.send(Round(tasks=list(map(_assignment, tasks)), begun=begun))
        own = rank.run(tasks)
        if own.error:
            self.cluster.stopping.set()
        for number, report in ({0: own} | self.cluster.collect(Report)).items():
            if report is None:
                self.failures[f"rank {number}"] = "it stopped answering"
                continue
            self.failures |= report.failures
            if report.error:
                self._errors.append(report.error)

    def run_rounds(self, startup: Startup, plan: Plan, schedule: Schedule, progress: Progress) -> list[str]:
        """Returns the lines that describe the run."""
        rank, world = startup.rank(plan, self.cluster), self.cluster.world
        had_samples = any(layout.unit_of_shard(name) is not None for name in startup.ledger.folder.names())
        failed_before = startup.ledger.failed()
        begun = None
        if world > 1:
            begun = Begun(plan=plan.as_json(), tuning_name=startup.tuning_name, tuning=startup.tuning)

        def stop_if_hopeless(now: Totals) -> None:
            if is_hopeless(now.written + had_samples, now.skipped, now.units, plan.recipe.limits.skipped):
                self._errors.append(explain_skips(now.written, now.skipped, now.examples, early=True))
                self.cluster.stopping.set()

        def observe(now: Totals) -> None:
            log(now, progress.rate)
            stop_if_hopeless(now)

        def after_unit() -> None:
            stop_if_hopeless(self._totals())
            startup.save_tuning()

        rank.after_unit = after_unit
        self.console.note(f"Units to encode: {progress.units - progress.finished:,}, on {world} x {rank.runtime()}")
        settings = plan.recipe.model_dump(mode="json") | {"runtime": str(rank.runtime()), "ranks": world}
        with tracking(self.options.wandb, settings) as log, watching(self.console, progress, self._totals, observe):
            began = time.monotonic()
            while not self._errors and (tasks := schedule.next_round()):
                tasks = [dataclasses.replace(task, failed_before=task.unit.index in failed_before) for task in tasks]
                self._play(rank, tasks, begun)
                begun = None
        if self._errors:
            raise UsageError(self._errors[0])
        return describe_run(self._totals(), world, str(rank.runtime()), time.monotonic() - began)
