"""A job of `encode`, from its sources to its manifest. `EncodeJob.lead` is the whole story.

sources > plan > rounds of units > [each rank: workers > device > writer] > receipts > manifest
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from wdsprep.dataset.manifest import Checksummed, Manifest
from wdsprep.dataset.migrations.runs import how_to_mend, known_faults
from wdsprep.errors import Blame, UsageError
from wdsprep.jobs.job import run_job
from wdsprep.jobs.leader import Leader
from wdsprep.jobs.outcome import Result, describe_failures, errors_of
from wdsprep.jobs.passes import Pass, is_in_part
from wdsprep.jobs.progress import Progress
from wdsprep.plan import completion
from wdsprep.plan.difference import count_changes, describe_changes
from wdsprep.plan.plan import Plan
from wdsprep.plan.schedule import LimitedSchedule, Schedule
from wdsprep.recipe import Recipe
from wdsprep.records import Failure, Task, Unit
from wdsprep.run.drafting import Draft, draft_plan, freeze
from wdsprep.run.options import Options
from wdsprep.run.reporting import summary
from wdsprep.run.reporting.cut_captions import cut_example
from wdsprep.run.site import Site
from wdsprep.storage import open_folder

if TYPE_CHECKING:
    from wdsprep.pipeline.stock import Stock


class EncodeJob:
    def __init__(self, sources: Sequence[str], out: str, recipe: Recipe, options: Options) -> None:
        if options.part and recipe.limit:
            raise UsageError("--limit does not go with --part: only one job can know which samples are first")
        self.sources, self.recipe = sources, recipe
        self.site = Site.at(open_folder(out), recipe, options)
        self.ledger, self.console = self.site.ledger, self.site.console

    def run(self) -> Result:
        return run_job(self.lead, self.passes, self.console, self.ledger.folder.url)

    def passes(self) -> list[Pass[Task]]:
        from wdsprep.captioning.caption_pass import CaptionPass
        from wdsprep.run.coordination.encode_pass import EncodePass

        return [CaptionPass(self.recipe, self.site), EncodePass(self.recipe, self.site)]

    def lead(self, leader: Leader) -> Result:
        with self.console.if_long("Still listing the sources"):
            draft = self.draft(self.site)
        self.refuse_known_faults(draft.plan)
        if draft.needs_rereading(self._has_work(draft)):
            from wdsprep.run.rereading import check_earlier_units

            check_earlier_units(draft, self.site)
        if not self._has_work(draft):
            draft = self.freeze(draft)
            schedule = self._schedule(draft, leader.world)
            schedule.next_round()  # under a limit, this finds the units that make the dataset
            return self.conclude(draft.plan, self._needed(draft, schedule), leader.failures, [])

        # These import torch, which rerunning a finished job never needs.
        from wdsprep.captioning.leading import write_captions
        from wdsprep.run import first_look
        from wdsprep.run.coordination.encode_pass import EncodePass
        from wdsprep.run.coordination.leading import EncodeLeader
        from wdsprep.run.reporting.grain import grain_warnings
        from wdsprep.run.startup import start_first_rank

        ranks, share = EncodeLeader(leader, EncodePass(self.recipe, self.site)), self.share(draft.plan)
        pending = [unit for unit in draft.pending(share) if unit.access is not None]
        for warning in grain_warnings(share, pending, leader.world):
            self.console.warn(warning)
        with start_first_rank(draft, self.site, ranks.place_ranks()) as started:
            setup = started.reusing(self.stocks(draft))
            try:
                with self.console.if_long("Still reading the first samples, to see what they hold"):
                    batches = first_look.look_at_data(
                        setup, draft, pending + self._others_to_look_at(draft), self.console.note
                    )
            except first_look.NothingReadable as error:
                failures = {source: Failure(Blame.SOURCE, text) for source, text in error.failures.items()}
                self.console.say("\n".join(describe_failures(failures, len(pending))))
                return Result(complete=False, failures=error.failures)
            if not write_captions(leader, self.recipe, setup, draft, pending, ranks.placements):
                self.console.say("\n".join(describe_failures(leader.failures, len(pending))))
                return Result(complete=False, failures=errors_of(leader.failures))
            ranks.load_models(setup, draft, batches, pending)
            draft = self.freeze(draft)
            first_look.store_empty_caption(setup)
            first_look.announce_size(setup, draft.plan, batches, pending)

            schedule = self._schedule(draft, leader.world)
            report = ranks.run_rounds(setup, draft, schedule, self._progress(draft, schedule))
        return self.conclude(draft.plan, self._needed(draft, schedule), leader.failures, report)

    def draft(self, site: Site) -> Draft:
        """`site` is the job's own, or a dry run's."""
        return draft_plan(self.sources, self.recipe, site.context, self.ledger, self.console.warn)

    def to_try(self, site: Site) -> "EncodeJob | None":
        """The job whose models a dry run times, if anything is left to do."""
        return self

    def stocks(self, draft: Draft) -> "list[Stock]":
        """The stored datasets from which it takes what has not changed."""
        from wdsprep.run.reusing import old_version

        may_have_corrections = bool(draft.plan.revision)  # which a higher --limit must not undo
        return old_version(draft, self.ledger) if self.site.options.update or may_have_corrections else []

    def freeze(self, draft: Draft) -> Draft:
        return freeze(draft, self.ledger)

    def refuse_known_faults(self, plan: Plan) -> None:
        for fault in known_faults(plan.models).values():
            url, is_complete = self.ledger.folder.url, self.ledger.is_complete()
            advice = how_to_mend(url, is_complete, can_be_redone=not plan.copies_known_faults)
            raise UsageError(f"in {url}, {fault}. {advice}")

    def past(self) -> list[Checksummed]:
        """Stores the past that the dataset takes over from others."""
        return []

    def _is_mine(self, unit: Unit) -> bool:
        return is_in_part(unit.index, self.site.options.part)

    def share(self, plan: Plan) -> list[Unit]:
        """The units of this job's part."""
        return list(filter(self._is_mine, plan.units))

    def _others_to_look_at(self, draft: Draft) -> list[Unit]:
        """A new dataset needs a sample for its columns, even if this part has none."""
        if draft.stored:
            return []
        return [unit for unit in draft.plan.units if not self._is_mine(unit)]

    def _schedule(self, draft: Draft, world: int) -> Schedule:
        if self.recipe.limit:
            return LimitedSchedule(draft.plan, self.ledger, draft.finished, world)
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

    def _needed(self, draft: Draft, schedule: Schedule) -> list[Unit]:
        """The units that make the dataset. Those that lie past the limit are revoked."""
        if self.recipe.limit:
            for unit in self.ledger.finished() - {unit.index for unit in schedule.needed}:
                self.ledger.revoke(unit)
        return draft.plan.units if self.site.options.part else schedule.needed

    def _changes_to(self, manifest: Manifest) -> dict[str, int]:
        """Those of an update. Nothing can be said if the old version is damaged, or another job has just removed it."""
        if self.site.options.update and (old := self.ledger.manifest()):
            with contextlib.suppress(OSError):
                return count_changes(self.ledger.folder.location(""), old, manifest)
        return {}

    def conclude(self, plan: Plan, needed: Sequence[Unit], failures: dict[str, Failure], report: list[str]) -> Result:
        """Writes the manifest if no unit is missing, and prints the summary."""
        is_a_part, url = bool(self.site.options.part), self.ledger.folder.url
        receipts, missing = completion.audit(plan, self.ledger, needed)
        self.ledger.check_fence()
        manifest = completion.summarize(plan, receipts)
        if not missing and not manifest.samples:
            raise UsageError(f"no sample was written; skipped: {manifest.skipped}")
        if not (missing or self.ledger.is_complete()):
            manifest = manifest.model_copy(update={"past": manifest.past or self.past()})

        changes = {} if missing else self._changes_to(manifest)
        is_final = not missing and completion.finalize(plan, self.ledger, manifest)
        left_to_me = sum(map(self._is_mine, missing))
        complete = is_final or (is_a_part and not left_to_me)
        done = {plan.units[receipt.unit].label for receipt in receipts} if failures else set()
        failures = {source: failure for source, failure in failures.items() if not (complete or source in done)}
        result = Result(
            complete=complete,
            samples=manifest.samples,
            skipped=manifest.skipped,
            failures=errors_of(failures),
            shards=summary.shards_pattern(url, manifest) if is_final else "",
            changes=changes if is_final else {},
        )
        report = report + ([describe_changes(result.changes)] if result.changes else [])
        for warning in summary.warnings_of(manifest):
            self.console.warn(warning)
        example = cut_example(self.ledger.folder.location(""), manifest, receipts)
        lines = summary.describe_dataset(manifest, result, url, failures, left_to_me, example)
        self.console.say("\n".join(report + lines))
        return result
