"""A remix from its datasets to its manifests. `RemixJob.lead` is the whole story."""

import contextlib
import functools
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from wdsprep.dataset.reader import Reader
from wdsprep.errors import SourceError, UsageError
from wdsprep.jobs.console import Console
from wdsprep.jobs.job import check_timeouts, run_job
from wdsprep.jobs.leader import Leader
from wdsprep.jobs.ledger import Ledger
from wdsprep.jobs.outcome import Result, errors_of, of_all_sides
from wdsprep.jobs.passes import Pass, is_in_part
from wdsprep.jobs.progress import Progress
from wdsprep.plan import completion
from wdsprep.plan.plan import load_plan
from wdsprep.plan.revision import finish_revision
from wdsprep.plan.standing import Standing
from wdsprep.records import Unit
from wdsprep.remixing.decide import report
from wdsprep.remixing.decide.deciding import Decider
from wdsprep.remixing.index import DROPPED, Decision
from wdsprep.remixing.outputs import Output, check_out, check_same_call
from wdsprep.remixing.passes import Chore, CopyPass, SurveyPass
from wdsprep.remixing.request import Request
from wdsprep.remixing.setup import RemixSetup, side_folder
from wdsprep.run.reporting import summary
from wdsprep.storage import open_folder
from wdsprep.text import counted


def _without_names(decision: Decision) -> Decision:
    lists = [entries.model_copy(update={"name": "", "examples": []}) for entries in decision.lists]
    return decision.model_copy(update={"lists": lists})


def _spool_bytes() -> int:
    """What one rank may take of the temporary folder for the samples of inputs that are read in order."""
    return shutil.disk_usage(tempfile.gettempdir()).free // 2 // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


class RemixJob:
    def __init__(self, request: Request, out: str, part: tuple[int, int] | None = None, quiet: bool = False) -> None:
        self.request, self.part, self.console = request, part, Console(quiet)
        self.top = open_folder(out)
        self.top.patience.warn = self.console.warn
        self._setup = functools.cache(lambda: RemixSetup(request, self.top, self.console.warn))

    def run(self) -> Result:
        return run_job(self.lead, self.passes, self.console, self.top.url)

    def passes(self) -> list[Pass[Any]]:
        return [SurveyPass(self._setup), CopyPass(self._setup)]

    def lead(self, leader: Leader) -> Result:
        with self.console.if_long("Still reading the manifests and the lists"):
            setup = self._setup()
        check_out(self.top, setup)
        if result := self._if_changed_in_place(setup):
            return result

        decision = setup.workspace.decision()
        if not decision:
            self._survey(leader, setup)
            decision = setup.workspace.decision() or self._decide(setup)
        check_same_call(self.top, decision.origin, setup)
        lists_are_in = None if self.request.anonymous else setup.workspace.folder.url
        for text in report.warnings(decision, setup, lists_are_in):
            self.console.warn(text)

        outputs = [Output.begin(self.top, side, setup, decision) for side in setup.sides]
        self._write(leader, setup, decision, outputs)
        return self._finish(leader, setup, decision, outputs)

    def _if_changed_in_place(self, setup: RemixSetup) -> Result | None:
        """What `add` or `drop` has made of the result stays. The inputs could only undo it."""
        folders = {side: side_folder(self.top, side) for side in setup.sides}
        for folder in folders.values():
            finish_revision(folder)
        if not any(plan and plan.is_revised for plan in map(load_plan, folders.values())):
            return None
        changed, results = f"{self.top.url} has been changed in place since it was remixed", {}
        for side, folder in folders.items():
            plan, ledger = load_plan(folder), Ledger(folder)
            if not (plan and ledger.is_complete() and len(Standing(plan, ledger).sort_out()[0]) == len(plan.units)):
                raise UsageError(
                    f"{changed}, so {folder.url} cannot be made whole; restore it, or choose another --out"
                )
            manifest = Reader.open(folder.location("")).manifest
            shards = summary.shards_pattern(folder.url, manifest)
            results[side] = Result(complete=True, samples=manifest.samples, skipped=manifest.skipped, shards=shards)
        result = of_all_sides(results)
        self.console.say(f"Complete: {counted(result.samples, 'sample')}. {changed}, and stays as it is.")
        return result

    def _is_mine(self, unit: Unit) -> bool:
        return is_in_part(unit.index, self.part)

    def _survey(self, leader: Leader, setup: RemixSetup) -> None:
        """Every part needs every shard's survey. Each starts at a place of its own, so that they share the work."""
        if setup.selection.table:
            with self.console.if_long("Still indexing the joined table"):
                setup.selection.table.build_index()
        part, parts = self.part or (0, 1)
        shards = [shard.number for shard in setup.shards]
        first = len(shards) * part // parts
        self.console.note(f"Shards to check and index: {len(shards):,}")
        in_order = shards[first:] + shards[:first]
        leader.run(SurveyPass(self._setup), in_order, Progress(len(shards), 0, None))
        if leader.failures:
            name, failure = next(iter(leader.failures.items()))
            raise SourceError(failure.error if name in failure.error else f"{name}: {failure.error}")

    def _decide(self, setup: RemixSetup) -> Decision:
        """If another job is first, its decision stands."""
        with self.console.if_long("Still choosing and ordering the samples"):
            decision = Decider(setup, self.console).decide()
        stored = _without_names(decision) if self.request.anonymous else decision
        if setup.workspace.save_decision(stored):
            return decision
        return setup.workspace.decision() or decision

    def _chores(self, setup: RemixSetup, decision: Decision, pending: Chore, world: int) -> list[Chore]:
        """A chore may go through every input shard, and then each is as large as a rank's share and its disk allow."""
        if not any(dataset.is_read_in_order for dataset in setup.inputs):
            return [[unit] for unit in pending]
        sizes = [decision.sides[side][number].bytes for side, number in pending]
        share, spool = math.ceil(sum(sizes) / world), _spool_bytes()
        groups, filled = list[Chore](), 0
        for unit, size in zip(pending, sizes, strict=True):
            if not groups or filled >= share or filled + size > spool:
                groups.append([])
                filled = 0
            groups[-1].append(unit)
            filled += size
        return groups

    def _write(self, leader: Leader, setup: RemixSetup, decision: Decision, outputs: Sequence[Output]) -> None:
        pending = [(output.side, unit.index) for output in outputs for unit in output.audit()[1] if self._is_mine(unit)]
        if pending:
            share = sum(self._is_mine(unit) for output in outputs for unit in output.plan.units)
            shards = sum(decision.sides[side][number].kind != DROPPED for side, number in pending)
            self.console.note(f"Shards to write: {shards:,}")
            chores, progress = (
                self._chores(setup, decision, pending, leader.world),
                Progress(share, share - len(pending), None),
            )
            leader.run(CopyPass(self._setup), chores, progress)

    def _finish(self, leader: Leader, setup: RemixSetup, decision: Decision, outputs: Sequence[Output]) -> Result:
        """Writes the manifest of each dataset that lacks no unit, and prints the summary."""
        lines, results = report.describe_totals(decision), {}
        for output in outputs:
            receipts, missing = output.audit()
            manifest, url = output.manifest(setup, receipts), output.ledger.folder.url
            if not missing:
                manifest = manifest.model_copy(update={"past": output.store_past(setup, decision)})
            is_final = not missing and completion.finalize(output.plan, output.ledger, manifest)
            left_to_me = sum(map(self._is_mine, missing))
            shards = summary.shards_pattern(url, manifest) if is_final else ""
            complete = is_final or (bool(self.part) and not left_to_me)
            result = Result(complete=complete, samples=manifest.samples, skipped=manifest.skipped, shards=shards)
            results[output.side] = result
            if output.side:
                lines.append(f"\n{output.side}:")
            lines += summary.describe_dataset(manifest, result, url, leader.failures, left_to_me)
        if all(result.shards for result in results.values()):
            setup.workspace.clear_up()
        self.console.say("\n".join(lines))

        complete, first = all(result.complete for result in results.values()), results[setup.sides[0]]
        return Result(
            complete=complete,
            samples=sum(result.samples for result in results.values()),
            skipped=first.skipped,
            failures={} if complete else errors_of(leader.failures),
            shards=first.shards,
            sides={side: result.samples for side, result in results.items() if side},
            unmatched=report.unmatched_counts(decision, setup),
        )

    def survey_alone(self) -> tuple[RemixSetup, Decider]:
        """The first pass, in this process alone."""
        check_timeouts()
        setup = self._setup()
        self._survey(Leader.alone(self.console, self.top.url), setup)
        return setup, Decider(setup, self.console)


@contextlib.contextmanager
def scratch_job(request: Request, quiet: bool) -> Iterator[RemixJob]:
    """A job that writes only to a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="wdsprep-") as scratch:
        yield RemixJob(request, scratch, quiet=quiet)


def dry_run(request: Request, quiet: bool) -> Result:
    """Gives the counts that the real run would."""
    with scratch_job(request, quiet) as job:
        setup, decider = job.survey_alone()
        decision = decider.decide()
    for text in report.warnings(decision, setup, None):
        job.console.warn(text)
    job.console.say("\n".join([*report.describe_decision(decision), "This was a dry run, so nothing was written."]))
    return Result(
        complete=False,
        samples=sum(map(decision.kept, decision.sides)),
        skipped=dict(sorted(decision.dropped.items())),
        sides={side: decision.kept(side) for side in decision.sides if side},
        unmatched=report.unmatched_counts(decision, setup),
    )
