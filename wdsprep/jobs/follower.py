"""The side of every rank but the first: it does what rank 0 orders."""

import contextlib
from collections.abc import Sequence
from typing import Any

from wdsprep.errors import AlreadyReported, Blame, OutputError, UsageError, describe
from wdsprep.jobs.console import Console
from wdsprep.jobs.outcome import Result
from wdsprep.jobs.passes import Pass, work_on_round
from wdsprep.jobs.ranks.cluster import Ranks
from wdsprep.jobs.ranks.messages import Finish, PassOrder, Report, Round
from wdsprep.jobs.ranks.store import LeaderLost
from wdsprep.records import Failure


class Follower:
    def __init__(self, cluster: Ranks, passes: Sequence[Pass[Any]], console: Console, out: str) -> None:
        self._cluster, self._console, self._out = cluster, console, out
        self._passes = {work.name: work for work in passes}
        self._faults: dict[str, Report] = {}  # by pass. After a fault, it is the reply to all of that pass's orders.

    def follow(self) -> Result:
        with contextlib.ExitStack() as exits:
            for work in self._passes.values():
                exits.callback(work.close)
            while not isinstance(order := self._cluster.receive(), Finish):
                report = self._faults.get(order.pass_name) or self._try(order)
                if order.wants_answer:
                    self._reply(report)
        self._reply(Report())
        if order.usage_error:
            raise AlreadyReported(order.usage_error)
        return order.result

    def _reply(self, report: Report) -> None:
        self._cluster.reply(report.model_copy(update={"status": self._cluster.status()}))

    def _try(self, order: PassOrder | Round) -> Report:
        name = f"rank {self._cluster.rank}"
        try:
            return self._carry_out(order, self._passes[order.pass_name])
        except LeaderLost:
            raise
        except UsageError as error:
            fault = Report(error=f"{name}: {error}")
            if not order.wants_answer:  # else rank 0 is about to print it
                self._console.warn(f"{name}: {error}")
        except Exception as error:  # one bad device or machine must not take the other ranks down
            blame = Blame.OUTPUT if isinstance(error, OutputError) else Blame.WORKER
            fault = Report(failures={name: Failure(blame, describe(error))})
            self._console.warn(f"{name}: {describe(error)}")
        self._faults[order.pass_name] = fault
        return fault

    def _carry_out(self, order: PassOrder | Round, work: Pass[Any]) -> Report:
        if isinstance(order, PassOrder):
            kind = next(kind for kind in work.orders if kind.__name__ == order.kind)
            answer = work.obey(kind.model_validate(order.fields), self._cluster.rank)
            return Report(answer=None if answer is None else answer.model_dump())

        def fetch(number: int) -> Any:
            return work.from_json(self._cluster.posted(number))

        report = work_on_round(work, order.count, fetch, self._cluster, self._out)
        if report.error:
            self._console.warn(report.error)
        return report
