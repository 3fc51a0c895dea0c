"""Which units to run next: all pending ones at once or, under a limit, a few at a time."""

import math
from collections.abc import Collection, Sequence

from wdsprep.jobs.ledger import Ledger
from wdsprep.jobs.receipts import Receipt
from wdsprep.plan.plan import Plan
from wdsprep.plan.standing import Standing
from wdsprep.records import Task, Unit
from wdsprep.sources import is_downloaded


class Schedule:
    """Without a limit there is one round: this job's share of the pending units."""

    def __init__(self, share: list[Unit], finished: Collection[int]) -> None:
        self.share = share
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

    Only a round's first unit knows how many samples are still wanted. The others are staged, and promoted once
    the prefix reaches them. The unit in which the limit is likely to fall is given its likely share. If that guess
    is wrong, it is encoded again with its exact share, which gives the same bytes however the rounds fell; cutting
    it short would not.
    """

    def __init__(self, plan: Plan, ledger: Ledger, finished: Collection[int], world: int) -> None:
        self.share, self._ledger, self._standing = plan.units, ledger, Standing(plan, ledger)
        self._limit = self._wanted = plan.recipe.limit or 0
        self._world, self._prefix = world, 0
        self._finished = set(finished)
        self._tried: set[int] = set()

    def _fits(self, receipt: Receipt, staged: bool) -> bool:
        """Whether the unit holds what it would if it were encoded now, knowing how many samples are wanted."""
        if receipt.written == self._wanted:
            return receipt.partial or not staged
        return receipt.written < self._wanted and not receipt.partial

    def _usable(self, unit: int, staged: bool) -> Receipt | None:
        """The unit's receipt if it fits. One that does not is revoked."""

        def is_usable(receipt: Receipt) -> bool:
            return self._standing.describes(receipt, unit) and self._fits(receipt, staged)

        receipt = self._ledger.receipt(unit, staged)
        if receipt and is_usable(receipt):
            return receipt
        if receipt:
            self._ledger.revoke(unit, staged, unless=is_usable)
        return None

    def _extend(self, unit: Unit) -> bool:
        receipt = self._usable(unit.index, staged=False)
        if not receipt:
            if staged := self._usable(unit.index, staged=True):
                self._ledger.promote(staged)
            receipt = self._usable(unit.index, staged=False)  # another job may have been first
        if receipt:
            self._wanted -= receipt.written
        return bool(receipt)

    def _caps(self, units: Sequence[Unit]) -> list[int]:
        """For each unit of the next round, the number of kept samples at which it stops."""
        kept = self._limit - self._wanted
        widest = max(self._world, 8 * self._prefix)  # a guess from a few units must not commit to thousands
        if not kept:  # there is nothing to guess from
            count = _units_to_fill(self._wanted, units[:widest])
            return [self._wanted] * count
        typical = math.ceil(kept / self._prefix)
        whole_units, likely_share = divmod(self._wanted - 1, typical)
        if not whole_units:
            return [self._wanted]
        caps = [self._wanted] * min(whole_units, widest) + [likely_share + 1]
        spares = [self._wanted] * (self._world - len(caps))  # they cost no time on ranks that would be idle
        return (caps + spares)[:widest]

    def next_round(self) -> list[Task]:
        while self._wanted and self._prefix < len(self.share) and self._extend(self.share[self._prefix]):
            self._prefix += 1
        if not self._wanted or self._prefix == len(self.share) or self._prefix in self._tried:
            return []
        self._tried.add(self._prefix)
        units = self.share[self._prefix :]
        ahead = zip(units[1:], self._caps(units)[1:], strict=False)
        done = self._finished | self._ledger.finished(staged=True)
        return [Task(units[0], self._wanted), *(Task(u, cap, staged=True) for u, cap in ahead if u.index not in done)]

    @property
    def needed(self) -> list[Unit]:
        return self.share if self._wanted else self.share[: self._prefix]


def _units_to_fill(wanted: int, units: Sequence[Unit]) -> int:
    """All of them, unless they are downloaded whole: then only as many as hold twice the wanted number of rows."""
    rows = 0
    for count, unit in enumerate(units, 1):
        if is_downloaded(unit):
            rows += unit.estimate
        if rows >= 2 * wanted:
            return count
    return len(units)
