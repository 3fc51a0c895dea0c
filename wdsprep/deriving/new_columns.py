"""Reads the scratch dataset of a first pass, in the order in which a stored shard needs its samples."""

import shutil
import tempfile
from collections.abc import Sequence

from wdsprep.dataset.manifest import Runtime
from wdsprep.dataset.notes import is_about
from wdsprep.dataset.reader import Place, Reader
from wdsprep.jobs.ledger import Ledger
from wdsprep.remixing.copy.writing import ONLY_COPIED
from wdsprep.storage import Folder
from wdsprep.storage.addresses import is_url

_MOST_OPEN_SHARDS = 200
_BYTES_AT_ONCE = 64 * 2**20  # of new columns. They are read in the order in which they lie, which saves much seeking.

Members = dict[str, bytes]  # by their names after the KEY


class NewColumns:
    def __init__(self, folder: Folder) -> None:
        self._ledger, self._location = Ledger(folder), folder.location("")
        self.reader, self._at_once = Reader.open(self._location), 1

    def keep_open(self, shards: int) -> None:
        """A shuffled parent's shard needs a little of each of them. Remote ones take room in the temporary folder."""
        shards = min(shards, _MOST_OPEN_SHARDS)
        if is_url(self._location):
            largest = max((shard.bytes for shard in self.reader.shards), default=1)
            shards = min(shards, shutil.disk_usage(tempfile.gettempdir()).free // 4 // largest)
        if shards > self._at_once:
            self.reader, self._at_once = Reader.open(self._location, shards), shards

    @property
    def samples_at_once(self) -> int:
        manifest = self.reader.manifest
        return max(1, _BYTES_AT_ONCE * manifest.samples // max(1, manifest.total_bytes))

    def read(self, places: Sequence[Place]) -> dict[Place, Members]:
        names, members = list(self.reader.columns), [column.member for column in self.reader.columns.values()]
        return {x: dict(zip(members, self.reader.read(*x, names)[1], strict=True)) for x in sorted(places)}

    def runtime(self, place: Place) -> Runtime:
        receipt = self._ledger.receipt(self.reader.shards[place[0]].unit)
        return receipt.runtime if receipt else ONLY_COPIED

    def notes(self, place: Place) -> dict[str, int]:
        """What was counted of a unit's new encoders and views goes with its first sample."""
        (shard, row), shards = place, self.reader.shards
        if row or (shard and shards[shard - 1].unit == shards[shard].unit):
            return {}
        receipt = self._ledger.receipt(shards[shard].unit)
        owners = {owner for column in self.reader.columns.values() for owner in (column.encoder, column.view) if owner}
        return {name: count for name, count in (receipt.notes if receipt else {}).items() if is_about(name, owners)}
