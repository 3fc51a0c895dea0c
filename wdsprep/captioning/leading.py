"""Rank 0's steps in the captioners' passes. `CaptionLeader.write` is the whole story.

They run before the plan is saved. So a finished dataset can be read meanwhile, and whoever stops a new one to change
the prompt, or any other field, can simply start again: the answers that still fit are kept.
"""

import time
from collections.abc import Iterator, Sequence

from wdsprep.captioning.caption_pass import Ask, CaptionPass, FreeModel
from wdsprep.captioning.store import Saved, Store, save_pin
from wdsprep.captioning.stored import save_stored_answers
from wdsprep.encoders import checkpoint
from wdsprep.jobs.leader import Leader
from wdsprep.jobs.progress import Progress
from wdsprep.plugins import Plugin
from wdsprep.recipe import Recipe
from wdsprep.records import Task, Unit
from wdsprep.run.coordination.messages import Placement
from wdsprep.run.drafting import Draft
from wdsprep.run.startup import Setup
from wdsprep.text import counted, human_rate, human_time


class LimitRounds:
    """Under a limit: has the first units read until they are sure to give enough samples, and hardly more."""

    def __init__(self, draft: Draft, store: Store) -> None:
        self._draft, self._store = draft, store
        self._readings: dict[int, list[Saved]] = {}  # by unit, of this run

    def _cap(self, unit: Unit, wanted: int) -> int:
        """Where a condition goes by the new text, each reading finds that some more samples are needed."""
        readings = len(self._readings.get(unit.index, ()))
        return wanted + (2**readings if readings > 1 else 0)

    def _next_round(self) -> list[Task]:
        draft, tasks = self._draft, list[Task]()
        wanted, whole_units = draft.plan.recipe.limit or 0, list[int]()
        for unit in draft.plan.units:
            receipt, last = draft.receipts.get(unit.index), self._readings.get(unit.index, [None])[-1]
            if wanted <= 0 or (last and last.kept is None):  # the ordinary pass reports a unit that cannot be read
                break
            if receipt or unit.access is None:
                wanted -= receipt.written if receipt else 0
            elif last and last.kept is not None and (last.is_all or last.kept >= wanted):
                wanted -= last.kept
                whole_units.append(last.kept)
            else:
                tasks.append(Task(unit, self._cap(unit, wanted)))
                if not any(whole_units) or len(tasks) >= 8 * len(whole_units):  # there is too little to guess from
                    break
                wanted -= max(whole_units)
        return tasks

    def __iter__(self) -> Iterator[list[Task]]:
        while tasks := self._next_round():
            yield tasks
            for task in tasks:
                reading = self._store.last_reading(task.unit)
                self._readings.setdefault(task.unit.index, []).append(Saved(kept=reading.kept, is_all=reading.is_all))


class CaptionLeader:
    def __init__(self, leader: Leader, work: CaptionPass, setup: Setup, draft: Draft) -> None:
        self._leader, self._work, self._setup, self._draft = leader, work, setup, draft
        self._site, self._names = work.site, list(setup.work.captioners)
        self._stores = {x: Store(self._site.answers, draft.plan, x) for x in self._names}
        self._earlier_failures = set(leader.failures)

    @property
    def _has_failed(self) -> bool:
        """A server is out, a rank has died, or the answers cannot be written."""
        return bool(self._leader.failures.keys() - self._earlier_failures)

    def check(self) -> None:
        """Raises UsageError now for what the last captioner would only meet hours later."""
        for name in self._names:
            spec = self._work.recipe.captioners[name]
            if spec.use:
                Plugin.find(spec.use).load()
            elif spec.served and self._stores[name].is_empty:  # else it may have nothing to ask
                self._work.connect(name, spec)

    def write(self, pending: Sequence[Unit], placements: list[Placement]) -> bool:
        """Has the pending units' samples captioned, by one captioner after another. False if that has failed."""
        plan = self._draft.plan
        self.check()
        strays = {name: store.index_strays(plan.units) for name, store in self._stores.items()}
        order = Ask(
            captioner="",
            plan=plan.outline(),
            placements=placements,
            file_digests=checkpoint.file_digests,
            strays=strays,
            is_new=not self._draft.stored,
        )
        # Under a limit, all must make up for the samples that a later captioner's texts leave out.
        may_fall_short = plan.recipe.limit and plan.recipe.filter.may_go_by_captions and len(self._names) > 1
        while True:
            asked = sum(self._run(order.model_copy(update={"captioner": name}), pending) for name in self._names)
            if self._has_failed or not (may_fall_short and asked):
                return not self._has_failed

    def _units_to_read(self, store: Store, pending: Sequence[Unit]) -> list[Unit]:
        """A unit that the ordinary pass has failed on may have given it a sample that was not there before."""
        failed = {record["source"] for record in self._site.ledger.failures()}
        unfinished = {unit.index for unit in store.unfinished(pending)}
        return [unit for unit in pending if unit.index in unfinished or unit.label in failed]

    def _until_failed(self, rounds: LimitRounds) -> Iterator[list[Task]]:
        for tasks in rounds:
            if self._has_failed:
                return
            yield tasks

    def _run(self, order: Ask, pending: Sequence[Unit]) -> int:
        """Gives the number of new answers."""
        leader, work, limit = self._leader, self._work, self._draft.plan.recipe.limit
        store = self._stores[order.captioner]
        units = pending if limit else self._units_to_read(store, pending)
        if self._has_failed or not units:
            return 0
        save_pin(self._site.answers, self._draft.plan, order.captioner)
        leader.console.note(f"Units to caption for {order.captioner}: {len(units):,}")
        began = time.monotonic()
        leader.tell(work, order)
        work.start(self._setup, order)
        rounds = self._until_failed(LimitRounds(self._draft, store)) if limit else [list(map(Task, units))]
        try:
            totals = leader.run_rounds(work, rounds, Progress(len(pending), len(pending) - len(units), limit))
        finally:
            work.close()
        leader.tell(work, FreeModel())
        if totals.written:
            seconds = time.monotonic() - began
            pace = f"in {human_time(seconds)}, at {human_rate(totals.written / seconds)}"
            leader.console.note(f"Captioned {counted(totals.written, 'sample')} for {order.captioner} {pace}.")
        return totals.written


def write_captions(
    leader: Leader, recipe: Recipe, setup: Setup, draft: Draft, pending: Sequence[Unit], placements: list[Placement]
) -> bool:
    """`recipe` is the call's own. False if the ordinary pass cannot follow. The leader's failures say why."""
    if not setup.work.captioners:
        return True
    save_stored_answers(setup.site.ledger, draft.stored, draft.finished, setup.site.answers)
    return CaptionLeader(leader, CaptionPass(recipe, setup.site), setup, draft).write(pending, placements)
