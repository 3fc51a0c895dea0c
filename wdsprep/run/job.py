"""A job from its sources to its manifest. `Job._lead` is the whole story.

sources > plan > rounds of units > [each rank: workers > device > writer] > receipts > manifest
"""

import contextlib
import itertools
import re
from collections.abc import Mapping, Sequence

from wdsprep.dataset import layout
from wdsprep.dataset.known_faults import how_to_mend, known_faults
from wdsprep.errors import (
    AlreadyReported,
    Blame,
    OutputError,
    Overtaken,
    ReadsOtherwise,
    SourceError,
    UsageError,
    describe,
)
from wdsprep.jobs.progress import Progress
from wdsprep.jobs.ranks.cluster import Ranks, join_cluster
from wdsprep.jobs.ranks.messages import Finish, Report
from wdsprep.jobs.ranks.store import LeaderLost, rank_timeout
from wdsprep.plan import completion
from wdsprep.plan.plan import Plan
from wdsprep.plan.schedule import LimitedSchedule, Schedule
from wdsprep.recipe import Recipe
from wdsprep.records import Failure, Unit
from wdsprep.run.drafting import Draft, draft_plan, freeze
from wdsprep.run.options import Options, Result
from wdsprep.run.reporting import summary
from wdsprep.run.site import Site
from wdsprep.storage import open_folder
from wdsprep.storage.liveness import stall_timeout
from wdsprep.storage.retry import network_timeout


def _errors(failures: Mapping[str, Failure]) -> dict[str, str]:
    return {source: failure.error for source, failure in failures.items()}


class Job:
    def __init__(self, sources: Sequence[str], out: str, recipe: Recipe, options: Options) -> None:
        if options.part and recipe.limit:
            raise UsageError("--limit does not go with --part: only one job can know which samples are first")
        for read_setting in (stall_timeout, network_timeout, rank_timeout):
            read_setting()  # so that a wrong one is an error now, and not in some thread later
        self.sources, self.recipe = sources, recipe
        self.site = Site.at(open_folder(out), recipe, options)
        self.ledger, self.console = self.site.ledger, self.site.console
        self._failures: dict[str, Failure] = {}  # of this run, by source

    def run(self) -> Result:
        try:
            self.cluster = join_cluster(self.console.warn)
            with contextlib.closing(self.cluster):
                if isinstance(self.cluster, Ranks) and self.cluster.rank:
                    return self._follow(self.cluster)
                return self._lead_to_the_end()
        except LeaderLost as lost:
            self.console.warn(f"{lost}; run the same command again to go on")
            return Result(complete=False)

    def _follow(self, cluster: Ranks) -> Result:
        from wdsprep.run.coordination.follower import Follower

        return Follower(cluster, self.recipe, self.site).follow()

    def _lead(self) -> Result:
        with self.console.if_long("Still listing the sources"):
            draft = draft_plan(self.sources, self.recipe, self.site.context, self.ledger, self.console.warn)
        for fault in known_faults(draft.plan.models).values():
            url, is_complete = self.ledger.folder.url, self.ledger.folder.exists(layout.MANIFEST)
            advice = how_to_mend(url, is_complete, can_be_redone=not draft.plan.copies_known_faults)
            raise UsageError(f"in {url}, {fault}. {advice}")
        if not self._has_work(draft):
            draft = freeze(draft, self.ledger)
            schedule = self._schedule(draft)
            schedule.next_round()  # under a limit, this finds the units that make the dataset
            return self._conclude(draft, schedule, [])

        if draft.named.corrections:
            raise ReadsOtherwise(draft.named.corrections[0])

        # These import torch, which rerunning a finished job never needs.
        from wdsprep.run import first_look
        from wdsprep.run.coordination.leader import Leader
        from wdsprep.run.reporting.grain import grain_warnings
        from wdsprep.run.startup import start_first_rank

        leader, share = Leader(self.cluster, self.site), self.share(draft.plan)
        self._failures = leader.failures
        pending = [unit for unit in draft.pending(share) if unit.access is not None]
        for warning in grain_warnings(share, pending, self.cluster.world):
            self.console.warn(warning)
        with start_first_rank(draft, self.site, leader.place_ranks(self.recipe)) as setup:
            try:
                with self.console.if_long("Still reading the first samples, to see what they hold"):
                    batches = first_look.look_at_data(
                        setup, draft, pending + self._others_to_look_at(draft), self.console.note
                    )
            except first_look.NothingReadable as error:
                failures = {source: Failure(Blame.SOURCE, text) for source, text in error.failures.items()}
                self.console.say("\n".join(summary.describe_failures(failures, len(pending))))
                return Result(complete=False, failures=error.failures)
            leader.load_models(setup, draft, batches, pending)
            draft = freeze(draft, self.ledger)
            first_look.store_empty_caption(setup, draft.named.inheritance)
            first_look.announce_size(setup, draft.plan, batches, pending)

            schedule = self._schedule(draft)
            report = leader.run_rounds(setup, draft, schedule, self._progress(draft, schedule))
        return self._conclude(draft, schedule, report)

    def _stopped_by(self, error: OutputError) -> Result:
        """The folder cannot be read, or is another job's now, so nothing can be said of the dataset."""
        self.console.error(str(error))
        if isinstance(error, Overtaken):
            self.console.say("What this job had finished is kept. If the other does not complete it, run that again.")
            return Result(complete=False, failures={self.ledger.folder.url: str(error)})
        failures = self._failures or {self.ledger.folder.url: Failure(Blame.OUTPUT, str(error))}
        self.console.say("\n".join(summary.describe_failures(failures, None)))
        return Result(complete=False, failures=_errors(failures))

    def _lead_to_the_end(self) -> Result:
        """torchrun kills all ranks when one fails, so none learns the outcome before it is printed."""
        try:
            result = self._lead()
        except OutputError as error:
            result = self._stopped_by(error)
        except (UsageError, SourceError, OSError) as error:
            if self.cluster.world == 1 and not isinstance(error, SourceError):
                raise
            self.console.error(describe(error))
            if isinstance(error, UsageError):
                self._dismiss_ranks(Finish(usage_error=describe(error)))
                raise AlreadyReported(str(error)) from error
            self._dismiss_ranks(Finish())
            return Result(complete=False, failures={"planning": describe(error)})
        self._dismiss_ranks(Finish(result=result))
        return result

    def _dismiss_ranks(self, order: Finish) -> None:
        self.cluster.send(order)
        self.cluster.collect(Report)

    def _is_mine(self, unit: Unit) -> bool:
        part, parts = self.site.options.part or (0, 1)
        return unit.index % parts == part

    def share(self, plan: Plan) -> list[Unit]:
        """The units of this job's part."""
        return list(filter(self._is_mine, plan.units))

    def _others_to_look_at(self, draft: Draft) -> list[Unit]:
        """A new dataset needs a sample for its columns, even if this part has none."""
        if draft.stored:
            return []
        return [unit for unit in draft.plan.units if not self._is_mine(unit)]

    def _schedule(self, draft: Draft) -> Schedule:
        if self.recipe.limit:
            return LimitedSchedule(draft.plan, self.ledger, draft.finished, self.cluster.world)
        return Schedule(self.share(draft.plan), draft.finished)

    def _has_work(self, draft: Draft) -> bool:
        if not draft.stored:
            return True
        if self.recipe.limit and self._kept(draft) >= self.recipe.limit:
            return False
        return bool(draft.pending(self.share(draft.plan)))

    def _kept(self, draft: Draft) -> int:
        """Up to the first unit that is not finished."""
        prefix = itertools.takewhile(draft.receipts.__contains__, itertools.count())
        return sum(draft.receipts[unit].written for unit in prefix)

    def _progress(self, draft: Draft, schedule: Schedule) -> Progress:
        finished = sum(unit.index in draft.finished for unit in schedule.share)
        wanted = self.recipe.limit and self.recipe.limit - self._kept(draft)
        return Progress(len(schedule.share), finished, wanted)

    def _conclude(self, draft: Draft, schedule: Schedule, report: list[str]) -> Result:
        """Writes the manifest if no unit is missing, and prints the summary."""
        plan, parents = draft.plan, draft.named.parents
        is_a_part, url = bool(self.site.options.part), self.ledger.folder.url
        needed = plan.units if is_a_part else schedule.needed
        if self.recipe.limit:
            for unit in self.ledger.finished() - {unit.index for unit in needed}:
                self.ledger.revoke(unit)
        receipts, missing = completion.audit(plan, self.ledger, needed)
        self.ledger.check_fence()
        manifest = completion.summarize(plan, receipts)
        if not missing and not manifest.samples:
            raise UsageError(f"no sample was written; skipped: {manifest.skipped}")
        expected = sum(parent.manifest.samples for parent in parents)
        if parents and not (missing or self.recipe.limit) and manifest.read != expected:
            raise UsageError(
                f"the original sources give {manifest.read:,} images for the {expected:,} prepared samples, so "
                "some have changed or share a name. Encode from the original sources, into another --out"
            )

        is_final = not missing and completion.finalize(plan, self.ledger, manifest)
        left_to_me = sum(map(self._is_mine, missing))
        complete, shards = is_final or (is_a_part and not left_to_me), ""
        if is_final:
            escaped = re.sub(r"[{}\\]", r"\\\g<0>", url)  # webdataset would expand the folder's own braces
            shards = f"{escaped}/{layout.shard_pattern([shard.name for shard in manifest.shards])}"
        done = {plan.units[receipt.unit].label for receipt in receipts} if self._failures else set()
        failures = {source: failure for source, failure in self._failures.items() if not (complete or source in done)}
        result = Result(
            complete=complete,
            samples=manifest.samples,
            skipped=manifest.skipped,
            failures=_errors(failures),
            shards=shards,
        )
        for warning in summary.warnings_of(manifest):
            self.console.warn(warning)
        self.console.say("\n".join(report + summary.describe_dataset(manifest, result, url, failures, left_to_me)))
        return result
