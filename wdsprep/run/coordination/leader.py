"""Rank 0's side: it places the ranks, has them load their models, and deals out rounds of units.

It encodes like any other rank, and watches them all.
"""

import dataclasses
import time
from collections.abc import Sequence

from wdsprep.dataset import layout
from wdsprep.encoders import checkpoint
from wdsprep.errors import Blame, UsageError
from wdsprep.jobs.progress import Progress, Totals, watching
from wdsprep.jobs.ranks.cluster import Cluster, Ranks
from wdsprep.jobs.ranks.messages import Begun, Introduce, Load, Placement, Report, Seat
from wdsprep.jobs.ranks.posting import post_round
from wdsprep.pipeline.skips import explain_skips, is_hopeless
from wdsprep.plan.schedule import Schedule
from wdsprep.recipe import Recipe
from wdsprep.records import Batch, Failure, Task, Unit
from wdsprep.run.device.placement import describe_seat, device_for, place_ranks
from wdsprep.run.drafting import Draft
from wdsprep.run.first_look import make_check
from wdsprep.run.rank import Rank
from wdsprep.run.reporting.summary import describe_run
from wdsprep.run.reporting.tracking import tracking
from wdsprep.run.site import Site
from wdsprep.run.startup import Setup


class Leader:
    def __init__(self, cluster: Cluster, site: Site) -> None:
        self.cluster, self.ledger, self.options, self.console = cluster, site.ledger, site.options, site.console
        self.failures: dict[str, Failure] = {}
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

    def load_models(self, setup: Setup, draft: Draft, batches: Sequence[Batch], pending: Sequence[Unit]) -> None:
        """All ranks load, check and race at the same time. Only the fp32 references are computed here alone."""
        outline, is_new = draft.plan.outline(), draft.stored is None
        self.cluster.send(
            Load(plan=outline, is_new=is_new, placements=self._placements, file_digests=checkpoint.file_digests)
        )
        check = make_check(setup, batches, pending, self.cluster.world)
        self.cluster.send(check)
        setup.models.load(check)

    def _totals(self) -> Totals:
        return Totals.of(self.cluster.statuses())

    def _play(self, rank: Rank, tasks: Sequence[Task], begun: Begun | None) -> None:
        if isinstance(self.cluster, Ranks):
            post_round(self.cluster, tasks, begun)
        own = rank.run(tasks)
        if own.error:
            self.cluster.stopping.set()
        for number, report in ({0: own} | self.cluster.collect(Report)).items():
            if report is None:
                self.failures[f"rank {number}"] = Failure(Blame.WORKER, "it stopped answering")
                continue
            self.failures |= report.failures
            if report.error:
                self._errors.append(report.error)

    def run_rounds(self, setup: Setup, draft: Draft, schedule: Schedule, progress: Progress) -> list[str]:
        """Returns the lines that describe the run."""
        plan = draft.plan
        rank, world = Rank(self.cluster, setup, plan), self.cluster.world
        had_samples = any(layout.unit_of_shard(name) is not None for name in self.ledger.folder.names())
        failed_before = self.ledger.failed_sources(plan.units)
        begun = None
        if world > 1:
            begun = Begun(plan=plan.outline(), tuning_name=setup.record.name, tuning=setup.models.tuning)

        def stop_if_hopeless(now: Totals) -> None:
            skipped = now.skipped - now.skipped_ahead
            if is_hopeless(now.written + had_samples, skipped, now.units, plan.recipe.limits.skipped):
                self._errors.append(explain_skips(now.written, skipped, now.examples, early=True))
                self.cluster.stopping.set()

        def with_history(task: Task) -> Task:
            index = task.unit.index
            return dataclasses.replace(task, failed_before=index in failed_before, was_given_up=index in draft.given_up)

        def observe(now: Totals) -> None:
            log(now, progress.rate)
            stop_if_hopeless(now)

        rank.after_unit = lambda: stop_if_hopeless(self._totals())
        self.console.note(f"Units to encode: {progress.units - progress.finished:,}, on {world} x {rank.runtime()}")
        settings = plan.recipe.model_dump(mode="json") | {"runtime": str(rank.runtime()), "ranks": world}
        with tracking(self.options.wandb, settings) as log, watching(self.console, progress, self._totals, observe):
            began = time.monotonic()
            while not self._errors and (tasks := schedule.next_round()):
                self._play(rank, list(map(with_history, tasks)), begun)
                begun = None
        if self._errors:
            raise UsageError(self._errors[0])
        lines = describe_run(self._totals(), world, str(rank.runtime()), time.monotonic() - began)
        if lines and self.ledger.folder.patience.has_given_notice:  # the shares of the time would blame the disk
            lines[-1] = "Some of that time went on waiting for the output."
        return lines
