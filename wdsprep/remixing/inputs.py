"""The datasets that are remixed. Nothing here writes to them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from wdsprep.dataset.files import MAX_OPEN
from wdsprep.dataset.manifest import Manifest, ShardEntry
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.shard_reader import ShardReader
from wdsprep.dataset.splits import Side, sides_of
from wdsprep.errors import UsageError
from wdsprep.storage.addresses import is_url
from wdsprep.text import storable


@dataclass(frozen=True)
class Input:
    number: int  # among the datasets of the call
    side: str  # of the split that was named, if one was
    reader: Reader

    @classmethod
    def at(cls, side: Side, number: int, datasets: int) -> "Input":
        """Of a remote dataset, one shard at a time lies in a temporary file."""
        is_remote = is_url(side.location.removeprefix("file://"))
        return cls(number, side.name, Reader.open(side.location, 1 if is_remote else max(1, MAX_OPEN // datasets)))

    @property
    def manifest(self) -> Manifest:
        return self.reader.manifest

    @property
    def name(self) -> str:
        """Free of credentials."""
        return storable(self.reader.url)

    @property
    def is_remote(self) -> bool:
        return is_url(self.reader.url)

    @property
    def is_read_in_order(self) -> bool:
        """Whether coming back to a shard is costly: it would be downloaded, or the indexes of its groups loaded."""
        return self.is_remote or bool(self.manifest.groups)

    @property
    def members(self) -> list[str]:
        return [column.member for column in self.manifest.columns.values()]

    @property
    def digest(self) -> str:
        return self.manifest.digest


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

    @property
    def reader(self) -> ShardReader:
        return self.dataset.reader.shard(self.place)

    def on_its_own(self) -> "InputShard":
        """The same shard with another reader, so that the dataset's does not hold on to its index."""
        reader = Reader(self.dataset.reader.files, self.dataset.manifest)
        return dataclasses.replace(self, dataset=dataclasses.replace(self.dataset, reader=reader))


def open_inputs(locations: Sequence[str]) -> list[Input]:
    """A split gives one for each of its sides."""
    sides = [side for location in locations for side in sides_of(location)]
    inputs = [Input.at(side, number, len(sides)) for number, side in enumerate(sides)]
    names = [dataset.name for dataset in inputs]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"{name} is named twice, so its samples would be too; name it once")
    return inputs


def shards_of(inputs: Sequence[Input]) -> list[InputShard]:
    places = [(dataset, place) for dataset in inputs for place in range(len(dataset.manifest.shards))]
    return [InputShard(number, dataset, place) for number, (dataset, place) in enumerate(places)]
