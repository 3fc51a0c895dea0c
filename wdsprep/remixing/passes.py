"""The two passes of a remix, as every rank runs them."""

import contextlib
import os
from collections.abc import Callable, Iterator

import numpy as np

from wdsprep.dataset.migrations import remixes
from wdsprep.dataset.view_sizes import SIDES
from wdsprep.errors import Blame, OutputError, SourceError, blame_for, describe
from wdsprep.jobs.passes import Pass, UnitQueue
from wdsprep.records import Begin, End, Failure, Task, Unit
from wdsprep.remixing.copy.fetching import SampleFetcher, fetching, lengths_of
from wdsprep.remixing.copy.packed import batches
from wdsprep.remixing.copy.rewriting import Rewriter
from wdsprep.remixing.copy.writing import ONLY_COPIED, CopiedBatch, DroppedBatch, RemixWriter
from wdsprep.remixing.decide.survey import survey_shard
from wdsprep.remixing.index import DECISION, DROPPED, UnitRows
from wdsprep.remixing.outputs import Output
from wdsprep.remixing.setup import RemixSetup
from wdsprep.run.writing.writer import Writer

Chore = list[tuple[str, int]]  # units to write in one go through the inputs: the side and the number of each


class _Stopped(Exception):
    """The job is ending, so the rest of a chore is left undone."""


@contextlib.contextmanager
def _blaming_the_output() -> Iterator[None]:
    """Surrounds steps that handle the inputs' faults themselves."""
    try:
        yield
    except OSError as error:
        raise OutputError(describe(error)) from error


def _failure(error: Exception) -> Failure:
    """An input is never given up as a source can be, so its faults count as the call's."""
    blame = blame_for(error)
    return Failure(Blame.CALL if blame is Blame.SOURCE else blame, describe(error))


class SurveyPass(Pass[int]):
    """Its units are the numbers of the inputs' shards."""

    def __init__(self, setup: Callable[[], RemixSetup]) -> None:
        super().__init__()
        self._setup = setup

    def work(self, units: UnitQueue[int]) -> None:
        """An earlier run or another part may have done a shard, or have come to the decision already."""
        setup = self._setup()
        folder = setup.workspace.folder
        for number in units:
            shard, name = setup.shards[number], setup.workspace.survey_name(setup.digest, number)
            if not folder.exists(name):
                if folder.exists(DECISION):
                    return
                try:
                    survey = survey_shard(shard, setup)
                except (OSError, SourceError) as error:
                    self.tally.failures[shard.name] = _failure(error)
                    continue
                with _blaming_the_output():
                    folder.write(name, survey)
            self.tally.units += 1
            self.tally.written += shard.entry.samples


class CopyPass(Pass[Chore]):
    def __init__(self, setup: Callable[[], RemixSetup]) -> None:
        super().__init__()
        self._setup = setup

    def work(self, units: UnitQueue[Chore]) -> None:
        setup, self._must_stop = self._setup(), units.must_stop
        self._rows = UnitRows(setup.workspace, setup.shards)
        self._rewriter = Rewriter(setup.shards, setup.schema.columns, setup.schema.classes, setup.request.anonymous)
        with contextlib.suppress(_Stopped), _blaming_the_output(), contextlib.ExitStack() as exits:
            outputs = {side: Output.stored(setup.top, side) for side in setup.sides}
            writers = {side: exits.enter_context(self._writer(output)) for side, output in outputs.items()}
            for chore in units:
                self._write([(writers[side], outputs[side].plan.units[number]) for side, number in chore])

    def _go_on(self) -> None:
        if self._must_stop():
            raise _Stopped

    def _writer(self, output: Output) -> Writer:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            output.ledger.folder.sweep()
        tasks = {unit.index: Task(unit) for unit in output.plan.units}
        return RemixWriter(output.plan, output.ledger, tasks, self.tally, lambda: ONLY_COPIED)

    def _write(self, units: list[tuple[Writer, Unit]]) -> None:
        done = 0
        try:
            all_rows = [self._rows.of(unit) for _, unit in units]
            with fetching(self._setup().shards, np.concatenate(all_rows), self._go_on) as fetcher:
                for (writer, unit), rows in zip(units, all_rows, strict=True):
                    self._write_unit(writer, unit, rows, fetcher)
                    done += 1
        except OutputError:
            raise
        except (OSError, SourceError) as error:
            for writer, unit in units[done:]:
                writer.put(Begin(unit.index))
                writer.put(End(unit.index, failure=_failure(error)))

    def _write_unit(self, writer: Writer, unit: Unit, rows: np.ndarray, fetcher: SampleFetcher) -> None:
        writer.put(Begin(unit.index))
        if unit.kind == DROPPED:
            writer.put(DroppedBatch(unit.index, lines=self._setup().workspace.piece(unit.version.text), progress=1))
        for run in batches(lengths_of(rows)):
            self._go_on()
            own, new_keys = rows[run], []
            if remixes.renumbers(unit.kind):
                new_keys = remixes.new_keys(unit.index, range(len(rows))[run])
            packed = self._rewriter.rewrite(fetcher.fetch(own), own, new_keys)
            sizes = np.column_stack([own[side] for side in SIDES])
            writer.put(CopiedBatch(unit.index, packed=packed, sizes=sizes, progress=run.stop / len(rows)))
        writer.put(End(unit.index, read=unit.estimate))
