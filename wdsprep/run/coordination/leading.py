"""Rank 0's steps in the pass of `encode`: it places the ranks, has them load their models, and deals out rounds."""

import dataclasses
import time
from collections.abc import Iterator, Sequence

from wdsprep.dataset import layout
from wdsprep.encoders import checkpoint
from wdsprep.jobs.leader import Leader
from wdsprep.jobs.progress import Progress, Totals
from wdsprep.pipeline.skips import explain_skips, is_hopeless
from wdsprep.plan.schedule import Schedule
from wdsprep.records import Batch, Task, Unit
from wdsprep.run.coordination.encode_pass import EncodePass
from wdsprep.run.coordination.messages import ImportLibraries, Introduce, Inventory, Load, Placement, Start
from wdsprep.run.device.placement import device_for, place_ranks, take_inventory
from wdsprep.run.drafting import Draft
from wdsprep.run.first_look import defer_idle_models, make_check
from wdsprep.run.reporting.summary import describe_run
from wdsprep.run.reporting.tracking import tracking
from wdsprep.run.site import Site
from wdsprep.run.startup import Setup


class EncodeLeader:
    def __init__(self, leader: Leader, work: EncodePass) -> None:
        self._leader, self._work, self._site = leader, work, work.site
        self.placements: list[Placement] = []

    def place_ranks(self) -> Placement:
        """Finds every rank's device. Returns this one's placement."""
        device = device_for(self._work.recipe, self._site.options)
        own = take_inventory(device)
        inventories = [own]
        for rank, inventory in self._leader.ask(self._work, Introduce(), Inventory).items():
            # A rank that has died needs no device. The first round reports it.
            inventories.append(inventory or own.model_copy(update={"host": f"the machine of rank {rank}"}))
        self.placements = place_ranks(inventories, device, self._site.console.warn)
        self._leader.tell(self._work, ImportLibraries())
        return self.placements[0]

    def load_models(self, setup: Setup, draft: Draft, batches: Sequence[Batch], pending: Sequence[Unit]) -> None:
        """All ranks load, check and race at the same time. Only the fp32 references are computed here alone."""
        batches = defer_idle_models(setup, batches)
        load = Load(
            plan=draft.plan.outline(),
            is_new=draft.stored is None,
            placements=self.placements,
            file_digests=checkpoint.file_digests,
            stocks=list(setup.work.stocks),
            deferred=setup.models.deferred,
        )
        self._leader.tell(self._work, load)
        check = make_check(setup, batches, pending, self._leader.world)
        self._leader.tell(self._work, check)
        setup.models.load(check)

    def run_rounds(self, setup: Setup, draft: Draft, schedule: Schedule, progress: Progress) -> list[str]:
        """Returns the lines that describe the run."""
        leader, work, plan, folder = self._leader, self._work, draft.plan, self._site.ledger.folder
        work.start(setup, plan)
        had_samples = any(layout.unit_of_shard(name) is not None for name in folder.names())
        kinds, tuning = sorted({unit.kind for unit in schedule.share}), setup.models.tuning
        leader.tell(work, Start(plan=plan.outline(), kinds=kinds, tuning_name=setup.record.name, tuning=tuning))

        def stop_if_hopeless(now: Totals) -> None:
            skipped = now.skipped - now.skipped_ahead
            if is_hopeless(now.written + had_samples, skipped, now.units, plan.recipe.limits.skipped):
                leader.stop(explain_skips(now.written, skipped, now.examples, early=True))

        def observe(now: Totals) -> None:
            log(now, progress.rate)
            stop_if_hopeless(now)

        work.rank.after_unit = lambda: stop_if_hopeless(leader.totals(work))
        runtime, left = str(work.rank.runtime()), progress.units - progress.finished
        leader.console.note(f"Units to encode: {left:,}, on {leader.world} x {runtime}")
        settings = plan.recipe.model_dump(mode="json") | {"runtime": runtime, "ranks": leader.world}
        with tracking(self._site.options.wandb, settings) as log:
            began = time.monotonic()
            totals = leader.run_rounds(work, _rounds(schedule, draft, self._site), progress, observe)
        lines = describe_run(totals, leader.world, str(work.rank.runtime()), time.monotonic() - began)
        if lines and folder.patience.has_given_notice:  # the shares of the time would blame the disk
            lines[-1] = "Some of that time went on waiting for the output."
        return lines


def _rounds(schedule: Schedule, draft: Draft, site: Site) -> Iterator[list[Task]]:
    """The schedule's tasks, each with how its unit fared in earlier runs."""
    failed_before = site.ledger.failed_sources(draft.plan.units)

    def with_history(task: Task) -> Task:
        index = task.unit.index
        return dataclasses.replace(task, failed_before=index in failed_before, was_given_up=index in draft.given_up)

    while tasks := schedule.next_round():
        yield list(map(with_history, tasks))
