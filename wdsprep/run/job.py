"""A job from its sources to its manifest.

sources > plan > rounds of units > [each rank: workers > device > writer] > receipts > manifest
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from wdsprep.errors import AlreadyReported, SourceError, UsageError, describe
from wdsprep.format import layout
from wdsprep.plan import manifest
from wdsprep.plan.ledger import Ledger
from wdsprep.plan.plan import Plan
from wdsprep.plan.schedule import LimitedSchedule, Schedule
from wdsprep.recipe import Recipe
from wdsprep.recipe.derived import Inheritance
from wdsprep.records import Unit
from wdsprep.run.coordination.cluster import LeaderLost, Ranks, join_cluster
from wdsprep.run.coordination.messages import Finish, Placement, Report
from wdsprep.run.options import Options, Result
from wdsprep.run.planning import Draft, draft_plan, freeze
from wdsprep.run.reporting import summary
from wdsprep.run.reporting.console import Console
from wdsprep.run.reporting.progress import Progress
from wdsprep.sources.join import build_index
from wdsprep.sources.spec import Context
from wdsprep.storage import open_folder

if TYPE_CHECKING:  # it imports torch, which rerunning a finished job never needs
    from wdsprep.run.startup import Startup


class Job:
    def __init__(self, sources: Sequence[str], out: str, recipe: Recipe, options: Options) -> None:
        if options.part and recipe.limit:
            raise UsageError("--limit does not go with --part: only one job can know which samples are first")
        self.sources, self.recipe, self.options = sources, recipe, options
        self.ledger = Ledger(open_folder(out))
        url = self.ledger.folder.url
        raw = options.raw or self.ledger.folder.location(f"{layout.STATE}/raw")
        self.context = Context(recipe.source, recipe.limits, url, raw, options.accept_damaged)
        self.console = Console(options.quiet)
        self._exits = contextlib.ExitStack()

    def run(self) -> Result:
        try:
            self.cluster = join_cluster()
            with contextlib.closing(self.cluster), self._exits:
                if isinstance(self.cluster, Ranks) and self.cluster.rank:
                    from wdsprep.run.coordination.follower import Follower

                    return Follower(self.cluster, self.recipe, self.options, self.console, self._start).follow()
                return self._lead_to_the_end()
        except LeaderLost as lost:
            self.console.warn(f"{lost}; run the same command again to go on")
            return Result(complete=False)

    def _finish(self, order: Finish) -> None:
        self.cluster.send(order)
        self.cluster.collect(Report)

    def _lead_to_the_end(self) -> Result:
        """torchrun kills all ranks when one fails, so none learns the outcome before it is printed."""
        try:
            result = self._lead()
        except (UsageError, SourceError, OSError) as error:
            if self.cluster.world == 1 and not isinstance(error, SourceError):
                raise
            self.console.error(describe(error))
            if isinstance(error, UsageError):
                self._finish(Finish(usage_error=describe(error)))
                raise AlreadyReported(str(error)) from error
            self._finish(Finish())
            return Result(complete=False, failures={"planning": describe(error)})
        self._finish(Finish(result=result))
        return result

    def _lead(self) -> Result:
        draft = draft_plan(self.sources, self.recipe, self.context, self.ledger, self.console.warn)
        if not self._has_work(draft):
            draft = freeze(draft, self.ledger)
            (schedule := self._schedule(draft)).next_round()  # under a limit, this finds the prefix
            return self._conclude(draft.plan, schedule, [], {})

        from wdsprep.run.coordination.leader import Leader

        leader = Leader(self.cluster, self.options, self.console)
        placement = leader.place_ranks(self.recipe)
        if self.recipe.join:
            self.console.note(f"Indexing {draft.inputs.tables[0].name} for the join")
            build_index(self.recipe.join, draft.inputs.tables, self.recipe.limits, self.ledger.folder)
        startup = self._start(draft.plan, placement, draft.stored is None, draft.inputs.inheritance)
        pending = [u for u in self._share(draft) if u.index not in draft.finished and u.access is not None]
        others = [] if draft.stored else [u for u in draft.plan.units if u.index % self._part[1] != self._part[0]]
        probe = startup.probe(draft, pending + others)
        if not draft.plan.columns:  # not one unit could be read
            self.console.say("\n".join(summary.describe_failures(probe.failures, len(pending))))
            return Result(complete=False, failures=probe.failures)
        leader.load_models(startup, draft.plan, pending)
        draft = freeze(draft, self.ledger)
        startup.store_empty_caption()

        schedule = self._schedule(draft)
        finished = sum(unit.index in draft.finished for unit in schedule.share)
        wanted = self.recipe.limit and self.recipe.limit - self._kept(draft)
        report = leader.run_rounds(startup, draft.plan, schedule, Progress(len(schedule.share), finished, wanted))
        return self._conclude(draft.plan, schedule, report, leader.failures)

    @property
    def _part(self) -> tuple[int, int]:
        return self.options.part or (0, 1)

    def _share(self, draft: Draft) -> list[Unit]:
        return Schedule(draft.plan, (), self._part).share

    def _schedule(self, draft: Draft) -> Schedule:
        if self.recipe.limit:
            return LimitedSchedule(draft.plan, self.ledger, draft.finished, self.cluster.world)
        return Schedule(draft.plan, draft.finished, self._part)

    def _has_work(self, draft: Draft) -> bool:
        if not draft.stored:
            return True
        if self.recipe.limit:
            return self._kept(draft) < self.recipe.limit and len(draft.finished) < len(draft.plan.units)
        return any(unit.index not in draft.finished for unit in self._share(draft))

    def _kept(self, draft: Draft) -> int:
        """Up to the first unit that is not finished."""
        prefix = list(itertools.takewhile(draft.finished.__contains__, itertools.count()))
        return sum(receipt.written for receipt in self.ledger.receipts(prefix) if receipt)

    def _start(self, plan: Plan, placement: Placement, is_new: bool, inheritance: Inheritance | None = None) -> Startup:
        from wdsprep.run.startup import Startup

        startup = Startup(plan, self.ledger, self.context, self.options, self.console, placement, is_new, inheritance)
        return self._exits.enter_context(contextlib.closing(startup))

    def _conclude(self, plan: Plan, schedule: Schedule, report: list[str], failures: dict[str, str]) -> Result:
        needed = plan.units if self.options.part else schedule.needed
        if self.recipe.limit:
            for unit in self.ledger.finished() - {unit.index for unit in needed}:
                self.ledger.revoke(unit)
        receipts, missing = manifest.audit(plan, self.ledger, needed)
        totals, url = manifest.summarize(plan, receipts), self.ledger.folder.url
        if not missing and not totals["samples"]:
            raise UsageError(f"no sample was written; skipped: {totals['skipped']}")
        final = not missing and manifest.finalize(plan, self.ledger, totals)
        mine = [unit for unit in missing if unit.index % self._part[1] == self._part[0]]
        complete = final or bool(self.options.part and not mine)
        done = {plan.units[receipt.unit].label for receipt in receipts} if failures else set()
        result = Result(
            complete=complete,
            samples=totals["samples"],
            skipped=totals["skipped"],
            failures={} if complete else {k: error for k, error in failures.items() if k not in done},
            shards=f"{url}/{layout.shard_pattern([s['name'] for s in totals['shards']])}" if final else "",
        )
        self.console.say("\n".join(report + summary.describe_dataset(totals, result, url, len(mine))))
        return result
