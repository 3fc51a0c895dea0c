"""Rounds of units, as the leader deals them out and as the other ranks take them."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from wdsprep.errors import AlreadyReported, UsageError, describe
from wdsprep.format import layout
from wdsprep.pipeline.probe import explain_skips, is_hopeless
from wdsprep.plan.plan import Plan
from wdsprep.plan.schedule import Schedule
from wdsprep.records import Task
from wdsprep.run.coordination.cluster import Ranks
from wdsprep.run.options import Result
from wdsprep.run.rank import Rank
from wdsprep.run.reporting.progress import Progress, Totals, watching
from wdsprep.run.reporting.summary import describe_run
from wdsprep.run.reporting.tracking import tracking
from wdsprep.run.startup import Startup


class Rounds:
    """The leader's side. It encodes like any other rank, and watches them all."""

    def __init__(self, plan: Plan, startup: Startup) -> None:
        self.plan, self.startup, self.cluster = plan, startup, startup.cluster
        self.rank = startup.rank(plan)
        self.rank.after_unit = lambda: self._stop_if_broken(self._totals())
        self.failures: dict[str, str] = {}
        self._errors: list[str] = []  # any of these ends the job
        self._has_samples = any(layout.unit_of_shard(name) is not None for name in startup.ledger.folder.names())
        self._first, self._failed_before = True, startup.ledger.failed()

    def _totals(self) -> Totals:
        return Totals.of(self.cluster.statuses())

    def _stop_if_broken(self, now: Totals) -> None:
        if is_hopeless(now.written + self._has_samples, now.skipped, now.units, self.plan.recipe.limits.skipped):
            self._errors.append(explain_skips(now.written, now.skipped, now.examples, early=True))
            self.cluster.stopping.set()

    def _play(self, tasks: Sequence[Task]) -> None:
        tasks = [dataclasses.replace(t, failed_before=t.unit.index in self._failed_before) for t in tasks]
        dealt = min(self.rank.workers, math.ceil(len(tasks) / self.cluster.world))
        if self.cluster.world > 1:
            setup = {"plan": self.plan.as_json(), "samples": self.startup.samples_as_json()} if self._first else {}
            rows = [[task.unit.index, task.unit.access, task.cap, task.staged, task.failed_before] for task in tasks]
            self.cluster.send(setup | {"tasks": rows, "dealt": dealt})
        self._first, own = False, self.rank.run(tasks, dealt)
        if own["error"]:
            self.cluster.stopping.set()
        for number, report in ({0: own} | self.cluster.collect()).items():
            self.failures |= report["failures"] if report else {f"rank {number}": "it stopped answering"}
            self._errors += [report["error"]] if report and report["error"] else []

    def run(self, schedule: Schedule, progress: Progress) -> list[str]:
        """Returns the lines that describe the run."""
        console, world, runtime = self.startup.console, self.cluster.world, str(self.rank.runtime())
        console.note(f"Units to encode: {progress.units - progress.finished:,}, on {world} x {runtime}")
        settings = self.plan.recipe.model_dump(mode="json") | {"runtime": runtime, "ranks": world}

        def observe(now: Totals) -> None:
            log(now, progress.rate)
            self._stop_if_broken(now)

        with tracking(self.startup.options.wandb, settings) as log, watching(console, progress, self._totals, observe):
            began = time.monotonic()
            while not self._errors and (tasks := schedule.next_round()):
                self._play(tasks)
        if self._errors:
            raise UsageError(self._errors[0])
        return describe_run(self._totals(), world, str(self.rank.runtime()), time.monotonic() - began)


def follow(cluster: Ranks, start: Callable[[Plan], Startup], warn: Callable[[str], None]) -> Result:
    rank: Rank | None = None
    name = f"rank {cluster.rank}"
    while "tasks" in (order := cluster.receive()):
        report: dict[str, Any] = {"failures": {}, "error": None}
        try:
            if "plan" in order:
                plan = Plan.from_json(order["plan"])
                startup = start(plan)
                startup.adopt_samples(order["samples"])
                startup.load_models([plan.units[row[0]] for row in order["tasks"]])
                rank = startup.rank(plan)
            tasks = [
                Task(dataclasses.replace(plan.units[index], access=access), *rest)
                for index, access, *rest in order["tasks"]
            ]
            report = rank.run(tasks, order["dealt"]) if rank else report
        except UsageError as error:
            report["error"] = f"{name}: {error}"
        except Exception as error:  # one bad device must not take the other ranks down
            report["failures"] = {name: describe(error)}
        if problem := report["error"] or report["failures"].get(name):
            warn(problem)
        cluster.report(report)
    cluster.report({})
    if order.get("usage"):
        raise AlreadyReported(order["error"])
    return Result(**order.get("result", {"complete": False}))
