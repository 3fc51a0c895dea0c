"""One process of a remix. It claims tasks of either pass, as a rank of `encode` claims units."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator

import numpy as np

from wdsprep.dataset.manifest import Runtime
from wdsprep.errors import Blame, OutputError, SourceError, UsageError, blame_for, describe
from wdsprep.jobs.claims import Claims
from wdsprep.jobs.ranks.cluster import Cluster
from wdsprep.jobs.ranks.messages import Chore, Remix, Report
from wdsprep.records import Begin, End, Failure, Task, Unit
from wdsprep.remixing.copy.fetching import Fetcher, fetching, lengths_of
from wdsprep.remixing.copy.packed import batches
from wdsprep.remixing.copy.rewriting import Rewriter
from wdsprep.remixing.copy.writing import CopiedBatch, DroppedBatch, RemixWriter
from wdsprep.remixing.decide.survey import survey_shard
from wdsprep.remixing.index import COPIED, DECISION, ROW, Workspace
from wdsprep.remixing.outputs import Output
from wdsprep.remixing.setup import Setup
from wdsprep.run.writing.writer import Tally, Writer
from wdsprep.storage import Folder

_SECONDS_FOR_LAST_COMMITS = 2  # after Ctrl-C
_RUNTIME = Runtime(device="copy", precisions={}, forms={}, batch_size=0, threads=1)


class _Stopped(Exception):
    """The job is ending, so the rest of a chore is left undone."""


def _failure(error: Exception) -> Failure:
    """An input is never given up as a source can be, so its faults count as the call's."""
    blame = blame_for(error)
    return Failure(Blame.CALL if blame is Blame.SOURCE else blame, describe(error))


class RemixRank:
    def __init__(self, cluster: Cluster, setup: Setup, top: Folder, workspace: Workspace) -> None:
        self._cluster, self._setup, self._top, self._workspace = cluster, setup, top, workspace
        self._rewriter = Rewriter(setup.shards, setup.schema.columns, setup.schema.classes, setup.request.anonymous)
        self._tally = Tally()

    def run(self, order: Remix, chore: Callable[[int], Chore]) -> Report:
        """Works until no chore is left to claim, and reports. `chore` gives one by its number."""
        self._tally, error = Tally(), None
        self._cluster.status = functools.partial(self._tally.status, {})
        claimed = self._claimed(self._cluster.claims(order.count), chore)
        try:
            if order.is_survey:
                self._survey_all(claimed)
            else:
                self._write_all(claimed)
        except _Stopped:
            pass
        except UsageError as problem:
            error = str(problem)
        except OutputError as problem:
            self._tally.failures[self._top.url] = Failure(Blame.OUTPUT, str(problem))
        return Report(failures=self._tally.failures, error=error, status=self._cluster.status())

    def _go_on(self) -> None:
        if self._cluster.stopping.is_set() or self._tally.must_stop:
            raise _Stopped

    def _claimed(self, claims: Claims, chore: Callable[[int], Chore]) -> Iterator[Chore]:
        while (number := claims.take(held=0)) is not None:
            self._go_on()
            yield chore(number)
            claims.finish()

    def _survey_all(self, chores: Iterator[Chore]) -> None:
        """An earlier run or another part may have done a shard, or have come to the decision already."""
        folder = self._workspace.folder
        for chore in chores:
            shard = self._setup.shards[chore.shard or 0]
            name = self._workspace.survey_name(self._setup.digest, shard.number)
            if not folder.exists(name):
                if folder.exists(DECISION):
                    return
                try:
                    survey = survey_shard(shard, self._setup)
                except (OSError, SourceError) as error:
                    self._tally.failures[shard.name] = _failure(error)
                    continue
                folder.write(name, survey)
            self._tally.units += 1
            self._tally.written += shard.entry.samples

    @contextlib.contextmanager
    def _writer(self, output: Output) -> Iterator[Writer]:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            output.ledger.folder.sweep()
        tasks = {unit.index: Task(unit) for unit in output.plan.units}
        writer = RemixWriter(output.plan, output.ledger, tasks, self._tally, lambda: _RUNTIME)
        try:
            yield writer
        except KeyboardInterrupt:
            output.ledger.folder.patience.call_off("interrupted")
            writer.close(_SECONDS_FOR_LAST_COMMITS)
            raise
        except Exception:
            writer.close()  # units that had ended are sound
            raise
        writer.close()

    def _write_all(self, chores: Iterator[Chore]) -> None:
        outputs = {side: Output.stored(self._top, side) for side in self._setup.request.sides}
        with contextlib.ExitStack() as exits:
            writers = {side: exits.enter_context(self._writer(output)) for side, output in outputs.items()}
            for chore in chores:
                self._write([(writers[side], outputs[side].plan.units[number]) for side, number in chore.units])

    def _rows(self, unit: Unit) -> np.ndarray:
        if unit.kind != COPIED:
            return np.empty(0, ROW)
        return self._workspace.rows(unit.version.text)

    def _write(self, units: list[tuple[Writer, Unit]]) -> None:
        all_rows, done = [self._rows(unit) for _, unit in units], 0
        try:
            with fetching(self._setup.shards, np.concatenate(all_rows), self._go_on) as fetcher:
                for (writer, unit), rows in zip(units, all_rows, strict=True):
                    self._write_unit(writer, unit, rows, fetcher)
                    done += 1
        except OutputError:
            raise
        except (OSError, SourceError) as error:
            for writer, unit in units[done:]:
                writer.put(Begin(unit.index))
                writer.put(End(unit.index, failure=_failure(error)))

    def _write_unit(self, writer: Writer, unit: Unit, rows: np.ndarray, fetcher: Fetcher) -> None:
        writer.put(Begin(unit.index))
        if unit.kind != COPIED:
            writer.put(DroppedBatch(unit.index, lines=self._workspace.piece(unit.version.text), progress=1))
        for run in batches(lengths_of(rows)):
            self._go_on()
            packed = self._rewriter.rewrite(fetcher.fetch(rows[run]), rows[run])
            writer.put(CopiedBatch(unit.index, packed=packed, rows=rows[run], progress=run.stop / len(rows)))
        writer.put(End(unit.index, read=unit.estimate))
