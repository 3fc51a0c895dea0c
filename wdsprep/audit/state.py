"""What a folder holds, whether its job is finished or not."""

import functools
from dataclasses import dataclass

from wdsprep.dataset import layout
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.splits import sides_of
from wdsprep.errors import UsageError
from wdsprep.jobs.ledger import Ledger
from wdsprep.plan.plan import Plan, load_plan
from wdsprep.plan.revision import unfinished_revision
from wdsprep.plan.unfinished import read_finished_units
from wdsprep.run.staleness import describe_changed_sources
from wdsprep.storage import open_folder
from wdsprep.storage.addresses import is_on_the_web

_SHARDS_AT_ONCE = 4  # `preview` and `verify --deep` go twice through the first shards of four units


@dataclass(frozen=True)
class State:
    location: str  # it may hold credentials
    plan: Plan | None  # None for a copy that left .wdsprep behind, and on a web server
    finished: set[int]
    complete: bool
    reader: Reader  # of an unfinished job: the units that are done
    is_being_revised: bool = False

    @property
    def manifest(self) -> Manifest:
        return self.reader.manifest

    @functools.cached_property
    def ledger(self) -> Ledger:
        if is_on_the_web(self.location):
            raise UsageError(f"a web server gives only the samples of {self.reader.url}; download the dataset for more")
        ledger = Ledger(open_folder(self.location))
        if self.plan:
            ledger.follow(self.plan.generation)
        return ledger

    def remarks(self) -> list[str]:
        """Lines on a change that is unfinished, or that the sources call for."""
        if not self.plan:
            return []
        if self.complete:
            return describe_changed_sources(self.plan, self.ledger)
        if self.ledger.folder.exists(layout.MANIFEST) and not self.ledger.condemned():
            return ["A change is unfinished. Until its command has run to its end, a Loader gets the old version."]
        return []

    def file_names(self) -> list[str]:
        """At the top of the folder, as far as it can be listed."""
        return [] if is_on_the_web(self.location) else self.ledger.folder.names()

    @classmethod
    def of(cls, location: str) -> "State":
        if is_on_the_web(location):
            return cls(location, None, set(), True, Reader.open(location, _SHARDS_AT_ONCE))
        ledger = Ledger(open_folder(location))
        if unfinished_revision(ledger.folder):  # its manifest is whole, and its plan and receipts may not fit that yet
            return cls(location, None, set(), True, Reader.open(location, _SHARDS_AT_ONCE), is_being_revised=True)
        finished, plan = ledger.finished(), load_plan(ledger.folder)
        if not plan or ledger.is_complete():
            return cls(location, plan, finished, True, Reader.open(location, _SHARDS_AT_ONCE))
        receipts = [receipt for receipt in ledger.receipts(sorted(finished)) if receipt]
        reader = read_finished_units(location, plan, receipts, _SHARDS_AT_ONCE)
        return cls(location, plan, finished, False, reader)

    @classmethod
    def of_sides(cls, location: str) -> dict[str, "State"]:
        """By the side's name, which is empty for a dataset that is not split."""
        return {side.name: cls.of(side.location) for side in sides_of(location)}
