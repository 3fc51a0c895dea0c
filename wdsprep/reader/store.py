"""The manifest, the offsets, and the raw bytes of any sample's members."""

import hashlib
import io
import json
import os
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wdsprep.errors import SourceError, UsageError
from wdsprep.format import layout, tar
from wdsprep.format.arrays import from_npy
from wdsprep.reader.files import MAX_OPEN, Files, damaged

_KEY_BYTES = 24
_MAX_TABLE_BYTES = 256 * 2**20


def read_manifest(files: Files) -> dict[str, Any]:
    if (data := files.read(layout.MANIFEST)) is None:
        if files.read(f"{layout.PLANS}/000000.json"):
            raise UsageError(f"{files.url} is not complete; run its `wdsprep encode` command again")
        raise UsageError(f"{files.url} has no {layout.MANIFEST}; name the --out folder of `wdsprep encode`")
    try:
        manifest = json.loads(data)
        if manifest["format_version"] > layout.FORMAT_VERSION:
            raise UsageError(f"a newer wdsprep wrote {files.url}; upgrade to read it")
        if any(layout.unit_of_shard(shard["name"]) is None for shard in manifest["shards"]):
            raise ValueError("a shard's name")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{files.url}/{layout.MANIFEST} is damaged, or not wdsprep's ({error!r})") from None
    return manifest


def scan_offsets(read_at: Callable[[int, int], bytes], members: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """A shard's keys and its table of offsets, from the tar alone. Raises SourceError or ValueError."""
    keys, rows, entries = [], [], tar.entries(read_at)
    while sample := [entry for _, entry in zip(members, entries, strict=False)]:
        key = sample[0].name.partition(".")[0]
        if [entry.name for entry in sample] != [f"{key}.{member}" for member in members]:
            raise ValueError(f"{key} does not have the members {', '.join(members)}")
        record = sample[members.index("json")]
        keys.append(key)
        rows.append([*json.loads(read_at(record.offset, record.size))["size"], *(x for e in sample for x in e[1:3])])
    return keys, np.array(rows, np.int64).reshape(len(rows), 2 + 2 * len(members))


class Store:
    def __init__(self, files: Files, manifest: dict[str, Any] | None = None) -> None:
        self.files, self.manifest = files, manifest or read_manifest(files)
        self.shards: list[dict[str, Any]] = self.manifest["shards"]
        self.columns: dict[str, dict[str, Any]] = self.manifest["columns"]
        self._places = {name: 2 + 2 * number for number, name in enumerate(self.columns)}
        self._tables: OrderedDict[int, np.ndarray] = OrderedDict()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tables": OrderedDict()}

    def _load_table(self, shard: dict[str, Any]) -> np.ndarray:
        try:
            table = from_npy(self.files.read(layout.offsets_name(shard["name"])) or b"")
            end = int(table[-1, -2] + table[-1, -1])
            if table.shape == (shard["samples"], 2 + 2 * len(self.columns)) and (
                end + -end % tar.BLOCK + len(tar.END) == shard["bytes"]
            ):
                return table
        except (ValueError, IndexError):
            pass
        descriptor, members = self.files.descriptor(shard), [column["member"] for column in self.columns.values()]
        try:
            _, table = scan_offsets(lambda offset, size: os.pread(descriptor, size, offset), members)
        except (SourceError, ValueError, KeyError) as error:
            raise damaged(shard["name"], f"cannot be read ({error})") from None
        if len(table) != shard["samples"]:
            raise damaged(shard["name"], f"has {len(table)} samples and should have {shard['samples']}")
        return table

    def table(self, shard: int) -> np.ndarray:
        """Read from beside the shard or, if that is gone, rebuilt."""
        if shard not in self._tables:
            self._tables[shard] = self._load_table(self.shards[shard])
            while len(self._tables) > MAX_OPEN or (
                len(self._tables) > 1 and sum(table.nbytes for table in self._tables.values()) > _MAX_TABLE_BYTES
            ):
                self._tables.popitem(last=False)
        return self._tables[shard]

    def forget(self) -> None:
        self._tables.clear()

    def read(self, shard: int, row: int, names: Sequence[str], stray: bool = False) -> tuple[str, list[bytes]]:
        """A sample's key, and the bytes of the named columns."""
        numbers = self.table(shard)[row].tolist()
        spans = [(numbers[at], numbers[at + 1]) for at in map(self._places.__getitem__, names)]
        head, *members = self.files.pieces(self.shards[shard], [(numbers[2] - tar.BLOCK, _KEY_BYTES), *spans], stray)
        return head.partition(b".")[0].decode("ascii", "replace"), members

    def empty_caption(self) -> dict[str, np.ndarray]:
        if not (entry := self.manifest.get("empty_caption")):
            return {}
        data = self.files.read(layout.EMPTY_CAPTION) or b""
        if hashlib.sha256(data).hexdigest() != entry["sha256"]:
            raise damaged(layout.EMPTY_CAPTION, "is missing or changed")
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            return dict(arrays)
