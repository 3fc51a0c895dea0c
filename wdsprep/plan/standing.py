"""Which receipts still stand."""

import re
from collections.abc import Callable, Mapping

from wdsprep.jobs.ledger import Ledger
from wdsprep.jobs.receipts import Receipt
from wdsprep.plan.plan import Plan
from wdsprep.sources import NOT_NAMED

# The first release's words for a source that was out of reach.
_OUT_OF_REACH = re.compile(
    r"its command exited|cannot reach|the server answers|the connection|reading failed|outage|\[Errno|Error: "
)


def was_never_tried(receipt: Receipt) -> bool:
    """The first release gave up a source that a call merely did not name."""
    return receipt.damage == NOT_NAMED


def may_have_failed_only_once(receipt: Receipt) -> bool:
    """The first release took any failure of a unit, such as a failed upload, for its source's first."""
    return not (receipt.source_failed or receipt.written) and bool(_OUT_OF_REACH.search(receipt.damage))


class Standing:
    """Holds receipts against one plan."""

    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        self._plan, self._ledger, self._digest = plan, ledger, plan.recipe.digest()

    def describes(self, receipt: Receipt, unit: int) -> bool:
        planned = unit, self._plan.units[unit].version.text, self._digest
        is_cut_by_an_old_limit = receipt.partial and not self._plan.recipe.limit
        return (receipt.unit, receipt.identity, receipt.recipe) == planned and not is_cut_by_an_old_limit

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
