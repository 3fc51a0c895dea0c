"""The datasets that are remixed. Nothing here writes to them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from wdsprep.dataset.files import MAX_OPEN, open_files, open_uncached
from wdsprep.dataset.manifest import Manifest, ShardEntry
from wdsprep.dataset.reader import Store
from wdsprep.errors import UsageError
from wdsprep.storage.addresses import fingerprint, is_url
from wdsprep.text import storable


@dataclass(frozen=True)
class Input:
    number: int  # among the datasets of the call
    store: Store

    @classmethod
    def at(cls, location: str, number: int, datasets: int) -> "Input":
        """Of a remote dataset, one shard at a time lies in a temporary file."""
        if is_url(location.removeprefix("file://")):
            return cls(number, Store(open_uncached(location, shards_at_once=1)))
        return cls(number, Store(open_files(location, None, 0, max_open=max(1, MAX_OPEN // datasets))))

    @property
    def manifest(self) -> Manifest:
        return self.store.manifest

    @property
    def name(self) -> str:
        """Free of credentials."""
        return storable(self.store.files.url)

    @property
    def is_remote(self) -> bool:
        return is_url(self.store.files.url)

    @property
    def members(self) -> list[str]:
        return [column.member for column in self.manifest.columns.values()]

    @property
    def digest(self) -> str:
        """The same wherever the dataset lies."""
        checksums = [shard.sha256 for shard in self.manifest.shards]
        columns = [column.as_json() for column in self.manifest.columns.values()]
        return fingerprint(json.dumps([checksums, columns, self.manifest.classes]), 16)


@dataclass(frozen=True)
class InputShard:
    number: int  # among the shards of all datasets
    dataset: Input
    place: int  # among its own dataset's

    @property
    def entry(self) -> ShardEntry:
        return self.dataset.manifest.shards[self.place]

    @property
    def name(self) -> str:
        return f"{self.dataset.name}/{self.entry.name}"

    def read(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """The bytes at each offset and size."""
        return self.dataset.store.files.pieces(self.entry, spans)


def open_inputs(locations: Sequence[str]) -> list[Input]:
    inputs = [Input.at(location, number, len(locations)) for number, location in enumerate(locations)]
    names = [dataset.name for dataset in inputs]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"{name} is named twice, so its samples would be too; name it once")
    return inputs


def shards_of(inputs: Sequence[Input]) -> list[InputShard]:
    places = [(dataset, place) for dataset in inputs for place in range(len(dataset.manifest.shards))]
    return [InputShard(number, dataset, place) for number, (dataset, place) in enumerate(places)]
