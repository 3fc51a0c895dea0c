"""Which receipts still stand."""

from collections.abc import Callable, Mapping

from wdsprep.jobs.ledger import Ledger
from wdsprep.jobs.receipts import Receipt
from wdsprep.plan.plan import Plan


class Standing:
    """Holds receipts against one plan."""

    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        self._plan, self._ledger = plan, ledger

    def describes(self, receipt: Receipt, unit: int) -> bool:
        plan = self._plan
        is_of_its_source = receipt.identity in (plan.units[unit].version.text, plan.encoded_as.get(unit))
        is_cut_by_an_old_limit = receipt.partial and not plan.recipe.limit
        return (receipt.unit, receipt.recipe) == (unit, plan.digest) and is_of_its_source and not is_cut_by_an_old_limit

    def holds(self, receipt: Receipt, unit: int, sizes: Callable[[], Mapping[str, int]]) -> bool:
        """`sizes` gives those of the folder's files."""
        return self.describes(receipt, unit) and all(sizes().get(x.name) == x.bytes for x in receipt.shards)

    def sort_out(self) -> tuple[dict[int, Receipt], list[int]]:
        """The receipts that hold, and the planned units that have one that does not."""
        units = sorted(unit for unit in self._ledger.finished() if unit < len(self._plan.units))
        receipts = self._ledger.receipts(units)
        sizes = self._ledger.folder.sizes()  # after the receipts, since a shard is there before its receipt
        good = {n: x for n, x in zip(units, receipts, strict=True) if x and self.holds(x, n, lambda: sizes)}
        return good, [unit for unit in units if unit not in good]

    def revoke(self, unit: int, rejected: Receipt | None = None) -> None:
        """Unless another job has put it right meanwhile. `rejected` is to go even if it holds."""
        sizes = self._ledger.folder.sizes
        self._ledger.revoke(unit, unless=lambda receipt: receipt != rejected and self.holds(receipt, unit, sizes))
