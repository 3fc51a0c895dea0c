"""Receipts. A unit is done when, and only when, it has one.

Every change is fenced: it is made only while the plan that this job follows is the newest. The folder's lock
lets jobs take turns, but may not reach other hosts, so the fence rests on `handover.py`.

Nothing here removes a manifest. Before anything that it vouches for is touched, the dataset is marked as changing.
Before one of its tars or indexes is replaced, that is put aside where readers find it, so the old version stays whole.
"""

import contextlib
import json
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from wdsprep.dataset import layout
from wdsprep.dataset.changing import is_complete
from wdsprep.dataset.foreign import remove_energon_index
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.migrations.runs import receipt_as_today
from wdsprep.errors import Blame, Overtaken, UsageError
from wdsprep.jobs.handover import Handover
from wdsprep.jobs.receipts import Receipt
from wdsprep.records import Failure, Unit
from wdsprep.storage import Folder, LocalFolder
from wdsprep.storage.output.temporary import Temporary


def _files(receipt: Receipt) -> list[str]:
    names = [name for shard in receipt.shards for name in layout.files_of(shard.name, shard.groups)]
    if receipt.skipped:
        names.append(layout.skips_name(receipt.unit))
    return names


def _place(name: str, staged: bool) -> str:
    if staged:
        return f"{layout.STAGED}/{name.removeprefix(layout.STATE + '/')}"
    return name


def _is_as_good(found: Receipt, new: Receipt) -> bool:
    """Whether a receipt that another job wrote first may stand. One of an earlier plan may not always."""
    is_of_the_same_data = (found.identity, found.recipe) == (new.identity, new.recipe)
    stops_early = found.partial and found.written < new.written
    return is_of_the_same_data and not stops_early


def _never(receipt: Receipt) -> bool:
    return False


class Ledger:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.generation = 0  # of the plan that this job follows
        self._has_marked = False
        self._vouched: dict[str, str] | None = None

    def follow(self, generation: int) -> None:
        """Sets the fence."""
        self.generation, self._has_marked, self._vouched = generation, False, None

    def is_complete(self) -> bool:
        return is_complete(self.folder.exists)

    def manifest(self) -> Manifest | None:
        """During a change, it is the old version's. None if there is none that can be read."""
        with contextlib.suppress(ValueError, UsageError):
            return Manifest.from_json(json.loads(self.folder.read(layout.MANIFEST) or b""), self.folder.url)
        return None

    def condemned(self) -> set[int]:
        """The units whose stored bytes must not be used again, even where they have their checksums."""
        with contextlib.suppress(ValueError, TypeError):
            return set(json.loads(self.folder.read(layout.CONDEMNED) or b""))
        return set()

    def condemn(self, units: Collection[int]) -> None:
        """Makes them pending again."""
        with self.fenced():
            self.mark_as_changing()
            if self.folder.exists(layout.MANIFEST):
                self.folder.write(layout.CONDEMNED, json.dumps(sorted(self.condemned().union(units))).encode())
        for unit in sorted(units):
            self.revoke(unit)

    def check_fence(self) -> None:
        if self.folder.exists(layout.plan_name(self.generation + 1)):
            raise Overtaken(f"another job has changed the plan of {self.folder.url}, so this one has stopped")

    @contextlib.contextmanager
    def fenced(self, unit: int | None = None) -> Iterator[None]:
        """Surrounds a change to one unit, or to the whole dataset."""
        with self.folder.lock(unit):
            self.check_fence()
            yield

    def remove_fenced(self, name: str, is_due: Callable[[], bool] = lambda: True) -> bool:
        """Inside `fenced`: deletes a file, unless a newer plan or a newer file has come meanwhile."""

        def may_go() -> bool:
            self.check_fence()
            return is_due()

        return self.folder.remove_if(name, may_go)

    def _numbers(self, directory: str) -> set[int]:
        return {int(name[:-5]) for name in self.folder.names(directory) if name[:-5].isdigit()}

    def finished(self, staged: bool = False) -> set[int]:
        return self._numbers(_place(layout.RECEIPTS, staged))

    def receipt(self, unit: int, staged: bool = False) -> Receipt | None:
        """None also for one that cannot be read: its unit is then done again."""
        data = self.folder.read(_place(layout.receipt_name(unit), staged))
        try:
            return Receipt.model_validate(receipt_as_today(json.loads(data or b"")))
        except (ValueError, KeyError, TypeError, AttributeError):
            return None

    def receipts(self, units: Sequence[int]) -> list[Receipt | None]:
        if isinstance(self.folder, LocalFolder):
            return [self.receipt(unit) for unit in units]
        with ThreadPoolExecutor(32) as pool:
            try:
                return list(pool.map(self.receipt, units))
            except KeyboardInterrupt:
                self.folder.patience.call_off("interrupted")
                raise

    def _lacks(self, unit: int, staged: bool) -> bool:
        """Whether this plan still wants the unit's files. A complete dataset has no use for staged ones."""
        self.check_fence()
        name = layout.receipt_name(unit)
        if staged and (self.folder.exists(_place(name, staged)) or self.is_complete()):
            return False
        return not self.folder.exists(name)

    def _handover(self, unit: int, staged: bool) -> Handover:
        subject = f"staged-{unit:06d}" if staged else f"{unit:06d}"
        return Handover(self.folder, self.generation, subject, lambda: self._lacks(unit, staged))

    def _put_aside(self, receipt: Receipt) -> None:
        """The manifest's files that this receipt's are about to replace. One that is aside already stays as it is."""
        if self._vouched is None:
            manifest = self.manifest()
            self._vouched = {tar.name: tar.sha256 for x in (manifest.shards if manifest else ()) for tar in x.tars}
        for tar in (tar for shard in receipt.shards for tar in shard.tars):
            if (old := self._vouched.get(tar.name, tar.sha256)) != tar.sha256:
                for name in (layout.index_name(tar.name), tar.name):
                    self.folder.copy(name, layout.aside(name, old))

    def commit(self, receipt: Receipt, files: Mapping[str, Temporary], staged: bool = False) -> None:
        """Publish a unit's synced files, then its receipt. If another job was first, its bytes stand."""
        unit, proof = receipt.unit, self.folder.temporary(receipt.model_dump_json().encode())
        placed = {_place(name, staged): file for name, file in {**files, layout.receipt_name(unit): proof}.items()}
        try:
            with self.fenced(unit):
                if not staged:
                    self._revoke(unit, False, lambda found: _is_as_good(found, receipt))
                    self._revoke(unit, True, _never)
                    self._mark_if_lacking(unit)
                if self._lacks(unit, staged):
                    if not staged:
                        self._put_aside(receipt)
                    self._handover(unit, staged).deliver(placed)
        finally:
            proof.discard()

    def promote(self, receipt: Receipt) -> None:
        """Move a staged unit into the dataset, unless another job has. Safe to repeat after a crash."""
        moves = [[_place(name, True), name] for name in (*_files(receipt), layout.receipt_name(receipt.unit))]
        with self.fenced(receipt.unit):
            if self.receipt(receipt.unit, staged=True) == receipt and self._lacks(receipt.unit, staged=False):
                self._mark_if_lacking(receipt.unit)
                self._put_aside(receipt)
                self._handover(receipt.unit, staged=False).move(moves)

    def mark_as_changing(self, is_due: Callable[[], bool] = lambda: True) -> None:
        """Inside `fenced`: says that the manifest, if there is one, no longer describes the folder.

        A job's first mark replaces any that it finds, with other bytes. A job that is about to remove the old mark
        then leaves it alone.
        """
        if not self.folder.exists(layout.MANIFEST):
            return
        found = self.folder.read(layout.CHANGING)
        if found and self._has_marked:
            return

        def is_wanted() -> bool:
            self.check_fence()
            return self.folder.read(layout.CHANGING) in (found, None) and is_due()

        if is_wanted():
            mark = self.folder.temporary(uuid.uuid4().hex.encode())
            try:
                Handover(self.folder, self.generation, "change", is_wanted).deliver({layout.CHANGING: mark})
            finally:
                mark.discard()
            self._has_marked = True
            if note := remove_energon_index(self.folder):
                self.folder.patience.warn(note)

    def _mark_if_lacking(self, unit: int) -> None:
        self.mark_as_changing(lambda: self._lacks(unit, staged=False))

    def retract_manifest(self) -> None:
        """Has the next run write the manifest again."""
        with self.fenced():
            self.mark_as_changing()

    def revoke(self, unit: int, staged: bool = False, unless: Callable[[Receipt], bool] = _never) -> None:
        """Make a unit pending again. `unless` spares a receipt that another job has put right meanwhile."""
        with self.fenced(unit):
            if not staged:  # the receipt itself may be what was lost
                self._mark_if_lacking(unit)
            self._revoke(unit, staged, unless)

    def _revoke(self, unit: int, staged: bool, unless: Callable[[Receipt], bool]) -> None:
        """The dataset is marked first. Then the receipt goes, and then its other files."""
        name = _place(layout.receipt_name(unit), staged)
        if not self.folder.exists(name):
            return
        receipt = self.receipt(unit, staged)
        if receipt and unless(receipt):
            return

        def is_unchanged() -> bool:
            return self.receipt(unit, staged) == receipt

        if not staged:
            self.mark_as_changing(is_unchanged)
        if not (self.remove_fenced(name, is_unchanged) and receipt):
            return
        # A late delete could hit the unit's next shard. So the old one stays until it is replaced, or the change ends.
        for file in _files(receipt) if staged else [layout.skips_name(unit)]:
            self.remove_fenced(_place(file, staged), lambda: not self.folder.exists(name))

    def record_failure(self, unit: Unit, failure: Failure) -> None:
        record = {
            "unit": unit.index,
            "source": unit.label,
            "error": failure.error,
            "blame": failure.blame,
            "identity": unit.version.text,
        }
        with self.fenced(unit.index):
            self.folder.write(layout.failure_name(unit.index), json.dumps(record).encode())

    def failures(self, finished: Collection[int] = ()) -> list[dict[str, str]]:
        """The last failure of each unit that has had one, and is not among `finished`."""
        records = []
        for unit in sorted(self._numbers(layout.FAILURES).difference(finished)):
            with contextlib.suppress(ValueError):
                records.append(json.loads(self.folder.read(layout.failure_name(unit)) or b""))
        return records

    def failed_sources(self, units: Sequence[Unit]) -> set[int]:
        """The units whose source, as it is now, has itself failed."""
        return {
            int(record["unit"])
            for record in self.failures()
            if record.get("blame") == Blame.SOURCE
            and int(record["unit"]) < len(units)
            and record["identity"] == units[int(record["unit"])].version.text
        }
