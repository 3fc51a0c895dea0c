"""A remix from its datasets to its manifests. `RemixJob._lead` is the whole story."""

import contextlib
import functools
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence

from wdsprep.dataset import layout
from wdsprep.errors import AlreadyReported, Blame, SourceError, UsageError, describe
from wdsprep.jobs.progress import Progress, Totals, watching
from wdsprep.jobs.ranks.cluster import Cluster, Ranks
from wdsprep.jobs.ranks.messages import Chore, Finish, Remix, Report
from wdsprep.jobs.ranks.store import LeaderLost
from wdsprep.plan import completion
from wdsprep.recipe import Recipe
from wdsprep.records import Failure
from wdsprep.remixing.decide import report
from wdsprep.remixing.decide.deciding import Decider
from wdsprep.remixing.index import COPIED, Decision, Workspace
from wdsprep.remixing.outputs import Output, check_out, check_same_call, side_folder
from wdsprep.remixing.rank import RemixRank
from wdsprep.remixing.request import Request
from wdsprep.remixing.setup import Setup
from wdsprep.run.job import Job
from wdsprep.run.options import Options, Result
from wdsprep.run.reporting import summary


def _without_names(decision: Decision) -> Decision:
    lists = [entries.model_copy(update={"name": "", "examples": []}) for entries in decision.lists]
    return decision.model_copy(update={"lists": lists, "examples_of_copies": []})


def _spool_bytes() -> int:
    """What one rank may take of the temporary folder for the samples of remote datasets."""
    return shutil.disk_usage(tempfile.gettempdir()).free // 2 // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


class RemixJob(Job):
    """It joins its ranks, reports errors and takes its part as a job of `encode` does. It has no recipe of its own."""

    def __init__(self, request: Request, out: str, options: Options) -> None:
        super().__init__(request.datasets, out, Recipe(), options)
        self.request, self.top = request, self.ledger.folder
        self.workspace = Workspace(side_folder(self.top, request.sides[0]))

    def _setup(self) -> Setup:
        return Setup(self.request, self.workspace.folder, self.console.warn)

    def _lead(self) -> Result:
        with self.console.if_long("Still reading the manifests and the lists"):
            setup = self._setup()
        check_out(self.top, setup)
        rank = RemixRank(self.cluster, setup, self.top, self.workspace)

        decision = self.workspace.decision()
        if not decision:
            self._survey(setup, rank)
            decision = self.workspace.decision() or self._decide(setup)
        check_same_call(self.top, decision.origin, setup)
        lists_are_in = None if self.request.anonymous else self.workspace.folder.url
        report.warn_about_lists(decision, setup, self.console.warn, lists_are_in)
        report.warn_about_conditions(decision, self.console.warn)

        outputs = [Output.begin(self.top, side, setup, decision) for side in self.request.sides]
        self._write(setup, rank, decision, outputs)
        return self._finish(setup, decision, outputs)

    def _follow(self, cluster: Ranks) -> Result:
        rank = None
        while isinstance(order := cluster.receive(), Remix):
            try:
                rank = rank or RemixRank(cluster, self._setup(), self.top, self.workspace)
                reply = rank.run(order, functools.partial(cluster.posted, Chore))
            except LeaderLost:
                raise
            except Exception as error:  # one bad machine must not take the other ranks down
                reply = Report(failures={f"rank {cluster.rank}": Failure(Blame.WORKER, describe(error))})
            cluster.reply(reply)
        assert isinstance(order, Finish)
        cluster.reply(Report())
        if order.usage_error:
            raise AlreadyReported(order.usage_error)
        return order.result

    def _play(self, rank: RemixRank, chores: Sequence[Chore], progress: Progress) -> None:
        """One pass, on all ranks."""
        with watching(self.console, progress, lambda: Totals.of(self.cluster.statuses()), lambda totals: None):
            order = Remix(count=len(chores), is_survey=chores[0].shard is not None)
            self.cluster.post(chores)
            self.cluster.send(order)
            try:
                own = rank.run(order, chores.__getitem__)
            except OSError as error:  # the other ranks' replies must still be awaited
                own = Report(failures={self.top.url: Failure(Blame.OUTPUT, describe(error))})
            if own.error:
                self.cluster.stopping.set()
            replies = {0: own} | self.cluster.collect(Report)
        for number, reply in replies.items():
            if reply is None:
                self._failures[f"rank {number}"] = Failure(Blame.WORKER, "it stopped answering")
            elif reply.error:
                raise UsageError(reply.error)
            else:
                self._failures |= reply.failures

    def _survey(self, setup: Setup, rank: RemixRank) -> None:
        """Every part needs every shard's survey. Each starts at a place of its own, so that they share the work."""
        if setup.selection.table:
            with self.console.if_long("Still indexing the joined table"):
                setup.selection.table.build_index()
        part, parts = self.site.options.part or (0, 1)
        chores = [Chore(shard=shard.number) for shard in setup.shards]
        first = len(chores) * part // parts
        self.console.note(f"Shards to check and index: {len(chores):,}")
        self._play(rank, chores[first:] + chores[:first], Progress(len(chores), 0, None))
        if self._failures:
            name, failure = next(iter(self._failures.items()))
            raise SourceError(failure.error if name in failure.error else f"{name}: {failure.error}")

    def _decide(self, setup: Setup) -> Decision:
        """If another job is first, its decision stands."""
        with self.console.if_long("Still choosing and ordering the samples"):
            decision = Decider(setup, self.workspace, self.console).decide()
        stored = _without_names(decision) if self.request.anonymous else decision
        if self.workspace.save_decision(stored):
            return decision
        return self.workspace.decision() or decision

    def _chores(self, setup: Setup, decision: Decision, pending: Sequence[tuple[str, int]]) -> list[Chore]:
        """A chore may download every remote shard, so then each is as large as a rank's share and its disk allow."""
        if not any(dataset.is_remote for dataset in setup.inputs):
            return [Chore(units=[unit]) for unit in pending]
        sizes = [decision.sides[side][number].bytes for side, number in pending]
        share, spool = math.ceil(sum(sizes) / self.cluster.world), _spool_bytes()
        groups, filled = list[list[tuple[str, int]]](), 0
        for unit, size in zip(pending, sizes, strict=True):
            if not groups or filled >= share or filled + size > spool:
                groups.append([])
                filled = 0
            groups[-1].append(unit)
            filled += size
        return [Chore(units=group) for group in groups]

    def _write(self, setup: Setup, rank: RemixRank, decision: Decision, outputs: Sequence[Output]) -> None:
        pending = [(output.side, unit.index) for output in outputs for unit in output.audit()[1] if self._is_mine(unit)]
        if pending:
            share = sum(len(self.share(output.plan)) for output in outputs)
            shards = sum(decision.sides[side][number].kind == COPIED for side, number in pending)
            self.console.note(f"Shards to write: {shards:,}")
            self._play(rank, self._chores(setup, decision, pending), Progress(share, share - len(pending), None))

    def _finish(self, setup: Setup, decision: Decision, outputs: Sequence[Output]) -> Result:
        """Writes the manifest of each dataset that lacks no unit, and prints the summary."""
        lines, results = report.describe_decision(decision)[:1], {}
        for output in outputs:
            receipts, missing = output.audit()
            manifest, url = output.manifest(setup, receipts), output.ledger.folder.url
            is_final = not missing and completion.finalize(output.plan, output.ledger, manifest)
            left_to_me, shards = sum(map(self._is_mine, missing)), ""
            if is_final:
                escaped = re.sub(r"[{}\\]", r"\\\g<0>", url)  # webdataset would expand the folder's own braces
                shards = f"{escaped}/{layout.shard_pattern([shard.name for shard in manifest.shards])}"
            complete = is_final or (bool(self.site.options.part) and not left_to_me)
            result = Result(complete=complete, samples=manifest.samples, skipped=manifest.skipped, shards=shards)
            results[output.side] = result
            if output.side:
                lines.append(f"\n{output.side}:")
            lines += summary.describe_dataset(manifest, result, url, self._failures, left_to_me)
        if all(result.shards for result in results.values()):
            self.workspace.clear_up()
        self.console.say("\n".join(lines))

        complete, first = all(result.complete for result in results.values()), results[self.request.sides[0]]
        return Result(
            complete=complete,
            samples=sum(result.samples for result in results.values()),
            skipped=first.skipped,
            failures={} if complete else {name: failure.error for name, failure in self._failures.items()},
            shards=first.shards,
            sides={side: result.samples for side, result in results.items() if side},
            unmatched=report.unmatched_counts(decision, setup),
        )

    def survey_alone(self) -> tuple[Setup, Decider]:
        """The first pass, in this process alone."""
        self.cluster, setup = Cluster(), self._setup()
        self._survey(setup, RemixRank(self.cluster, setup, self.top, self.workspace))
        return setup, Decider(setup, self.workspace, self.console)


@contextlib.contextmanager
def scratch_job(request: Request, quiet: bool) -> Iterator[RemixJob]:
    """A job that writes only to a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="wdsprep-") as scratch:
        yield RemixJob(request, scratch, Options(quiet=quiet))


def dry_run(request: Request, quiet: bool) -> Result:
    """Gives the counts that the real run would."""
    with scratch_job(request, quiet) as job:
        setup, decider = job.survey_alone()
        decision = decider.decide()
    report.warn_about_lists(decision, setup, job.console.warn, None)
    report.warn_about_conditions(decision, job.console.warn)
    job.console.say("\n".join([*report.describe_decision(decision), "This was a dry run, so nothing was written."]))
    return Result(
        complete=False,
        samples=sum(map(decision.kept, decision.sides)),
        skipped=dict(sorted(decision.dropped.items())),
        sides={side: decision.kept(side) for side in decision.sides if side},
        unmatched=report.unmatched_counts(decision, setup),
    )
