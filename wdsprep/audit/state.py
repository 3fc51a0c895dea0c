"""What a folder holds, whether its job is finished or not."""

from dataclasses import dataclass

from wdsprep.dataset.files import open_uncached
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.reader import Store, read_manifest
from wdsprep.jobs.ledger import Ledger
from wdsprep.plan.completion import summarize
from wdsprep.plan.plan import Plan, load_plan
from wdsprep.storage import open_folder

_SHARDS_AT_ONCE = 4  # `preview` and `verify --deep` go twice through the first shards of four units


@dataclass(frozen=True)
class State:
    ledger: Ledger
    plan: Plan | None  # None for a copy that left .wdsprep behind
    finished: set[int]
    complete: bool
    store: Store  # of an unfinished job: the units that are done

    @property
    def manifest(self) -> Manifest:
        return self.store.manifest

    @classmethod
    def of(cls, location: str) -> "State":
        ledger, files = Ledger(open_folder(location)), open_uncached(location, _SHARDS_AT_ONCE)
        finished, complete = ledger.finished(), ledger.is_complete()
        plan = load_plan(ledger.folder)
        if plan:
            ledger.follow(plan.generation)
        if complete or not plan:
            return cls(ledger, plan, finished, True, Store(files, read_manifest(files)))
        receipts = [receipt for receipt in ledger.receipts(sorted(finished)) if receipt]
        return cls(ledger, plan, finished, False, Store(files, summarize(plan, receipts)))
