"""Receipts. A unit is done when, and only when, it has one."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from pydantic import ValidationError

from wdsprep.format import layout
from wdsprep.records import Receipt, Unit
from wdsprep.storage import Folder, LocalFolder
from wdsprep.storage.folder import Temporary


def _files(receipt: Receipt) -> list[str]:
    shards = [shard.name for shard in receipt.shards]
    names = [*shards, *map(layout.offsets_name, shards)]
    if receipt.skipped:
        names.append(layout.skips_name(receipt.unit))
    return names


def _place(name: str, staged: bool) -> str:
    if staged:
        return f"{layout.STAGED}/{name.removeprefix(layout.STATE + '/')}"
    return name


class Ledger:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def _numbers(self, directory: str) -> set[int]:
        return {int(name[:-5]) for name in self.folder.names(directory) if name[:-5].isdigit()}

    def finished(self, staged: bool = False) -> set[int]:
        return self._numbers(_place(layout.RECEIPTS, staged))

    def receipt(self, unit: int, staged: bool = False) -> Receipt | None:
        """None also for one that cannot be read: its unit is then done again."""
        try:
            return Receipt.model_validate_json(self.folder.read(_place(layout.receipt_name(unit), staged)) or b"")
        except ValidationError:
            return None

    def receipts(self, units: Sequence[int]) -> list[Receipt | None]:
        if isinstance(self.folder, LocalFolder):
            return [self.receipt(unit) for unit in units]
        with ThreadPoolExecutor(32) as pool:
            return list(pool.map(self.receipt, units))

    def commit(self, receipt: Receipt, files: Mapping[str, Temporary], staged: bool = False) -> None:
        """Publish a unit's synced files, then its receipt. If another job was first, its bytes stand."""
        name = _place(layout.receipt_name(receipt.unit), staged)
        with self.folder.lock():
            if self.folder.exists(name):
                return
            for file, temporary in files.items():
                self.folder.publish(temporary, _place(file, staged))
            if not self.folder.create(name, receipt.model_dump_json().encode()):
                # Only where there are no locks: both jobs published, and nobody knows whose bytes are there.
                other = self.receipt(receipt.unit, staged)
                if not other or other.shards != receipt.shards:
                    self.folder.remove(name)
                    raise OSError("another job wrote this unit at the same time")

    def promote(self, receipt: Receipt) -> None:
        """Move a staged unit into the dataset. Safe to repeat after a crash."""
        with self.folder.lock():
            for name in _files(receipt):
                if self.folder.exists(_place(name, True)):
                    self.folder.move(_place(name, True), name)
            self.folder.create(layout.receipt_name(receipt.unit), receipt.model_dump_json().encode())
            self.folder.remove(_place(layout.receipt_name(receipt.unit), True))

    def retract_manifest(self) -> None:
        for name in layout.SUMMARY_FILES:
            self.folder.remove(name)

    def revoke(self, unit: int, staged: bool = False) -> None:
        """Make a unit pending again. The manifest goes first, then the receipt, then what it vouched for."""
        with self.folder.lock():
            receipt = self.receipt(unit, staged)
            if not staged:
                self.retract_manifest()
            for name in [layout.receipt_name(unit), *(_files(receipt) if receipt else ())]:
                self.folder.remove(_place(name, staged))

    def record_failure(self, unit: Unit, error: str) -> None:
        record = {"unit": unit.index, "source": unit.label, "error": error}
        self.folder.write(layout.failure_name(unit.index), json.dumps(record).encode())

    def failed(self) -> set[int]:
        return self._numbers(layout.FAILURES)

    def failures(self, finished: set[int]) -> list[dict[str, str]]:
        units = sorted(self.failed() - finished)
        return [json.loads(data) for unit in units if (data := self.folder.read(layout.failure_name(unit)))]
