"""Rank 0's side of a job. It deals out the units, works on them like any other rank, and watches all ranks."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from wdsprep.errors import Blame, UsageError
from wdsprep.jobs.console import Console
from wdsprep.jobs.passes import Pass, work_on_round
from wdsprep.jobs.progress import Progress, Totals, watching
from wdsprep.jobs.ranks.cluster import Cluster
from wdsprep.jobs.ranks.messages import Message, PassOrder, Round
from wdsprep.records import Failure

T = TypeVar("T")
Answer = TypeVar("Answer", bound=Message)


class Leader:
    def __init__(self, cluster: Cluster, console: Console, out: str) -> None:
        """`out` is the address of what the job writes."""
        self._cluster, self.console, self.out = cluster, console, out
        self.world = cluster.world
        self.failures: dict[str, Failure] = {}  # of all passes so far, by source or by rank
        self._errors: list[str] = []  # any of these ends the job

    @classmethod
    def alone(cls, console: Console, out: str) -> "Leader":
        """For passes that this process runs by itself, whatever has launched it."""
        return cls(Cluster(), console, out)

    def run(self, work: Pass[T], units: Sequence[T], progress: Progress) -> Totals:
        """Runs a pass on all ranks. It returns when every rank has run out of units, or has died."""
        return self.run_rounds(work, [units], progress)

    def run_rounds(
        self,
        work: Pass[T],
        rounds: Iterable[Sequence[T]],
        progress: Progress,
        observe: Callable[[Totals], None] = lambda totals: None,
    ) -> Totals:
        """The same, for a pass whose next units depend on how the last went. `observe` runs in another thread."""
        with watching(self.console, progress, lambda: self.totals(work), observe):
            for units in rounds:
                self._run_round(work, units)
                if self._errors:
                    break
        if self._errors:
            raise UsageError(self._errors[0])
        return self.totals(work)

    def _run_round(self, work: Pass[T], units: Sequence[T]) -> None:
        self._cluster.post(map(work.as_json, units))
        self._cluster.send(Round(pass_name=work.name, count=len(units)))
        own = work_on_round(work, len(units), units.__getitem__, self._cluster, self.out)
        if own.error:
            self._cluster.stopping.set()
        for rank, report in ({0: own} | self._cluster.collect()).items():
            if report is None:
                self.failures[f"rank {rank}"] = Failure(Blame.WORKER, "it stopped answering")
                continue
            self.failures |= report.failures
            if report.error:
                self._errors.append(report.error)

    def totals(self, work: Pass[Any]) -> Totals:
        return Totals.of([status for status in self._cluster.statuses() if status.pass_name == work.name])

    def stop(self, error: str) -> None:
        """Makes all ranks leave their units. The running pass then raises a UsageError with this text."""
        self._errors.append(error)
        self._cluster.stopping.set()

    def tell(self, work: Pass[Any], order: Message) -> None:
        """Has every other rank call `work.obey` with the order, and does not wait for them."""
        self._send_order(work, order, wants_answer=False)

    def ask(self, work: Pass[Any], order: Message, kind: type[Answer]) -> dict[int, Answer | None]:
        """The other ranks' answers. That of a rank that has died or failed is None, and the next round reports it."""
        self._send_order(work, order, wants_answer=True)
        answers: dict[int, Answer | None] = {}
        for rank, report in self._cluster.collect().items():
            if report and report.error:
                raise UsageError(report.error)
            answers[rank] = None if report is None or report.answer is None else kind.model_validate(report.answer)
        return answers

    def _send_order(self, work: Pass[Any], order: Message, wants_answer: bool) -> None:
        if self.world > 1:
            kind, fields = type(order).__name__, order.model_dump()
            self._cluster.send(PassOrder(pass_name=work.name, kind=kind, fields=fields, wants_answer=wants_answer))
