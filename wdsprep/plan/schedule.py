"""Which units to run next: all pending ones at once or, under a limit, a few at a time."""

from collections.abc import Collection

from wdsprep.plan.ledger import Ledger
from wdsprep.plan.plan import Plan
from wdsprep.records import Receipt, Task, Unit


def describes(receipt: Receipt, unit: Unit, digest: str) -> bool:
    return (receipt.unit, receipt.identity, receipt.recipe) == (unit.index, unit.identity, digest)


class Schedule:
    """Without a limit there is one round: this job's share of the pending units."""

    def __init__(self, plan: Plan, ledger: Ledger, finished: Collection[int], part: tuple[int, int]) -> None:
        self.share = [unit for unit in plan.units if unit.index % part[1] == part[0]]
        self._pending = [unit for unit in self.share if unit.index not in finished]

    def next_round(self) -> list[Task]:
        tasks, self._pending = [Task(unit) for unit in self._pending], []
        return tasks

    @property
    def needed(self) -> list[Unit]:
        """The units that make the dataset."""
        return self.share


class LimitedSchedule(Schedule):
    """Grows a prefix of finished units until it holds exactly `limit` samples.

    Only a round's first unit knows how many samples are still wanted. The others are staged, and
    promoted once the prefix reaches them. The one that straddles the limit is encoded again with its
    exact share, which gives the same bytes however the rounds fell; cutting it short would not.
    """

    def __init__(self, plan: Plan, ledger: Ledger, finished: Collection[int], part: tuple[int, int]) -> None:
        self.share, self._ledger, self._digest = plan.units, ledger, plan.recipe.digest()
        self._wanted = plan.recipe.limit or 0
        self._prefix = self._largest = 0
        self._finished = set(finished)
        self._tried: set[int] = set()

    def _extend(self, unit: Unit) -> bool:
        for staged in (False, True):
            receipt = self._ledger.receipt(unit.index, staged)
            if receipt and describes(receipt, unit, self._digest):
                exact = not staged and receipt.written == self._wanted
                if exact or (receipt.written < self._wanted and not receipt.partial):
                    if staged:
                        self._ledger.promote(receipt)
                    self._wanted -= receipt.written
                    self._largest = max(self._largest, receipt.written)
                    return True
            if receipt or (not staged and unit.index in self._finished):
                self._ledger.revoke(unit.index, staged)
        return False

    def next_round(self) -> list[Task]:
        while self._wanted and self._prefix < len(self.share) and self._extend(self.share[self._prefix]):
            self._prefix += 1
        if not self._wanted or self._prefix == len(self.share) or self._prefix in self._tried:
            return []
        self._tried.add(self._prefix)
        # As many as would still fit if each were as large as the largest so far.
        count = min(self._wanted // max(self._largest, 1), 8 * self._prefix)
        first, *ahead = self.share[self._prefix : self._prefix + max(count, 1)]
        done = self._finished | self._ledger.finished(staged=True)
        return [
            Task(first, self._wanted),
            *(Task(u, self._wanted, True) for u in ahead if u.index not in done),
        ]

    @property
    def needed(self) -> list[Unit]:
        return self.share if self._wanted else self.share[: self._prefix]
