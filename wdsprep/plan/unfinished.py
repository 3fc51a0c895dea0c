"""Reads the finished units of a run that has no manifest yet."""

from collections.abc import Iterable

from wdsprep.dataset.opening import open_uncached
from wdsprep.dataset.reader import Reader
from wdsprep.jobs.receipts import Receipt
from wdsprep.plan.completion import summarize
from wdsprep.plan.plan import Plan


def read_finished_units(location: str, plan: Plan, receipts: Iterable[Receipt], shards_at_once: int = 1) -> Reader:
    """A reader of the dataset that these receipts alone would make."""
    return Reader(open_uncached(location, shards_at_once), summarize(plan, list(receipts)), is_finished=False)
