"""The one reader of a stored dataset. Commands, exports, `Dataset` and the Loader all read through it."""

import hashlib
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from wdsprep.dataset import empty_caption, layout
from wdsprep.dataset.codecs.arrays import to_npy
from wdsprep.dataset.codecs.members import decode_columns, decode_sample, with_ranges
from wdsprep.dataset.codecs.padding import pad_text_columns
from wdsprep.dataset.files import MAX_OPEN, Files, damaged
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.opening import Location, open_uncached, read_manifest
from wdsprep.dataset.shard_reader import RawSample, ShardReader
from wdsprep.dataset.tar_reader import stop_if_changed

Place = tuple[int, int]  # a sample's shard and row

_MAX_INDEX_BYTES = 256 * 2**20


class Reader:
    """It keeps the indexes of the last `shards_at_once` shards, as far as they fit a fixed amount of memory.

    Without a manifest, it reads the stored one. For an unfinished run, give the one that its receipts would make.
    """

    def __init__(
        self, files: Files, manifest: Manifest | None = None, is_finished: bool = True, shards_at_once: int = 4
    ) -> None:
        self.files, self.url, self.manifest = files, files.url, manifest or read_manifest(files)
        self.shards, self.columns = self.manifest.shards, self.manifest.columns
        self.in_use = 1  # how many shards are read in turns; their indexes stay, however large
        self._is_finished, self._shards_at_once = is_finished, min(shards_at_once, MAX_OPEN)
        self._recent: OrderedDict[int, ShardReader] = OrderedDict()

    @classmethod
    def open(cls, location: Location, shards_at_once: int = 1) -> "Reader":
        """For a command. It leaves nothing in any cache."""
        return cls(open_uncached(location, shards_at_once), shards_at_once=shards_at_once)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recent": OrderedDict()}

    def _is_full(self) -> bool:
        if len(self._recent) >= self._shards_at_once:
            return True
        shards = self._recent.values()
        return len(shards) >= self.in_use and sum(shard.index_bytes for shard in shards) > _MAX_INDEX_BYTES

    def shard(self, number: int) -> ShardReader:
        if number in self._recent:
            self._recent.move_to_end(number)
            return self._recent[number]
        while self._recent and self._is_full():
            self._recent.popitem(last=False)
        self._recent[number] = shard = self.new_shard(number, self.files)
        return shard

    def new_shard(self, number: int, files: Files) -> ShardReader:
        """One that the reader does not keep. With a copy of the files, it can serve another thread."""
        groups, classes = self.manifest.groups, self.manifest.classes
        return ShardReader(files, self.shards[number], self.columns, groups, self._is_finished, classes)

    def each_shard(self) -> Iterator[ShardReader]:
        return map(self.shard, range(len(self.shards)))

    def scan(self, names: Sequence[str]) -> Iterator[RawSample]:
        """Each sample of the dataset in turn."""
        for shard in self.each_shard():
            yield from shard.scan(names)

    def places_of(self, keys: Collection[str], shards: Iterable[int]) -> dict[str, Place]:
        """Of those KEYs that lie in these shards. No shard is opened once all are found."""
        wanted, places = set(keys), dict[str, Place]()
        for number in shards:
            if len(places) < len(wanted):
                places |= {key: (number, row) for row, key in enumerate(self.shard(number).keys) if key in wanted}
        return places

    def read(self, number: int, row: int, names: Sequence[str]) -> RawSample:
        """A sample's KEY, and the bytes of the named columns."""
        return self.shard(number).read(row, names)

    def sample(self, number: int, row: int, names: Sequence[str]) -> tuple[str, dict[str, Any]]:
        """The same, decoded."""
        key, members = self.read(number, row, names := with_ranges(names, self.columns))
        return key, decode_sample(dict(zip(names, members, strict=True)), self.columns)

    def decoded_empty_caption(self, pad: str | None = None) -> dict[str, np.ndarray]:
        """With `pad`, the columns of the recipe's `text` section are padded as those of a batch are."""
        members = {name: [to_npy(array)] for name, array in self.empty_caption().items() if name in self.columns}
        batch = decode_columns(members, self.columns)
        if pad:
            pad_text_columns(batch, self.columns, pad)
        return {name: column[0] for name, column in batch.items()}

    def empty_caption(self) -> dict[str, np.ndarray]:
        """The arrays as they are stored, which is as a sample's members are."""
        if not self.manifest.empty_caption:
            return {}
        data, sha256 = self.files.read(layout.EMPTY_CAPTION) or b"", self.manifest.empty_caption.sha256
        if hashlib.sha256(data).hexdigest() != sha256:
            data = self.files.read_optional(layout.aside(layout.EMPTY_CAPTION, sha256)) or b""
        if hashlib.sha256(data).hexdigest() != sha256:
            if self._is_finished:
                stop_if_changed(self.files, layout.EMPTY_CAPTION, sha256)
            raise damaged(layout.EMPTY_CAPTION, "is missing or changed")
        return empty_caption.from_bytes(data)
