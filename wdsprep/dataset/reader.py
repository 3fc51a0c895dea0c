"""The manifest, the offsets, and the raw bytes of any sample's members."""

import hashlib
import io
import json
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from wdsprep.dataset import layout
from wdsprep.dataset.codecs.arrays import from_npy
from wdsprep.dataset.codecs.members import decode_sample, with_ranges
from wdsprep.dataset.columns import RECORD, Column
from wdsprep.dataset.files import MAX_OPEN, Files, Span, damaged
from wdsprep.dataset.manifest import Manifest, ShardEntry, damaged_manifest
from wdsprep.dataset.remote.parallel import in_parallel
from wdsprep.dataset.view_sizes import size_of, sized_columns
from wdsprep.errors import SourceError, UsageError
from wdsprep.loader.order.bucketing import Bucketing
from wdsprep.loader.order.passes import Pick
from wdsprep.storage import tar

KEY_BYTES = 32
_MAX_TABLE_BYTES = 256 * 2**20

RawSample = tuple[str, list[bytes]]  # a key, and the bytes of some members


def key_in(header: bytes) -> str:
    """The key of the sample that has a member with this tar header."""
    return header[: header.find(b".")].decode("ascii", "replace")


def read_document(files: Files) -> dict[str, Any]:
    """The manifest as the JSON that is stored."""
    data = files.read(layout.MANIFEST)
    if data is None and files.read(f"{layout.PLANS}/000000.json"):
        raise UsageError(f"{files.url} is not complete; run the command that writes it again")
    if data is None and files.read(f"train/{layout.MANIFEST}"):
        raise UsageError(f"{files.url} holds a dataset for each split; name one of them, such as {files.url}/train")
    if data is None:
        raise UsageError(f"{files.url} has no {layout.MANIFEST}; name the --out folder of `wdsprep encode`")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged_manifest(files.url, error) from None


def read_manifest(files: Files) -> Manifest:
    return Manifest.from_json(read_document(files), files.url)


def scan_offsets(
    read_at: Callable[[int, int], bytes],
    columns: Sequence[Column],
    check: Callable[[str, list[bytes]], None] | None = None,
) -> np.ndarray:
    """A shard's table of offsets, from the tar alone. Raises SourceError or ValueError.

    `check` is given each sample's key and members. Without it, only the members that show a size are read.
    """
    members, sized = [column.member for column in columns], sized_columns(columns)
    with_sizes = {RECORD.member, *(column.member for column in sized)}
    rows, entries = list[list[int]](), tar.entries(read_at)
    while True:
        key, places, contents = "", list[int](), []
        for member, entry in zip(members, entries, strict=False):
            key = key or entry.name.partition(".")[0]
            if entry.name != f"{key}.{member}":
                raise ValueError(f"{entry.name} stands where {key}.{member} should")
            contents.append(read_at(entry.offset, entry.size) if check or member in with_sizes else b"")
            places += entry.offset, entry.size
        if not contents:
            return np.array(rows, np.int64).reshape(len(rows), 2 + 2 * len(members) + 2 * len(sized))
        if len(contents) < len(members):
            raise ValueError(f"{key} lacks members")
        if check:
            check(key, contents)
        rows.append([*json.loads(contents[members.index(RECORD.member)])["size"], *places])
        for column in sized:
            rows[-1] += size_of(column, contents[members.index(column.member)])


class Store:
    def __init__(self, files: Files, manifest: Manifest | None = None) -> None:
        self.files, self.manifest = files, manifest or read_manifest(files)
        self.shards, self.columns = self.manifest.shards, self.manifest.columns
        self.places = {name: 2 + 2 * number for number, name in enumerate(self.columns)}  # in a table's row
        self._tables: OrderedDict[int, np.ndarray] = OrderedDict()
        self._bucket_rows: dict[int, dict[str, np.ndarray]] = {}  # only of shards whose tables are kept
        self.bucketing = Bucketing()  # a Loader sets its own before it reads
        self.in_use = 1  # how many shards are read in turns; their tables stay, however large

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tables": OrderedDict(), "_bucket_rows": {}}

    def _stored_table(self, shard: ShardEntry) -> np.ndarray | None:
        """None if the table beside the shard is gone, or does not fit it."""
        last = 2 * len(self.columns)  # where a row has its last member's offset
        try:
            table = from_npy(self.files.read(layout.offsets_name(shard.name)) or b"")
            end = int(table[-1, last] + table[-1, last + 1])
        except (ValueError, IndexError, PermissionError):  # a bucket that may not be listed refuses a missing file
            return None
        has_its_shape = table.shape == (shard.samples, last + 2 + 2 * len(sized_columns(self.columns.values())))
        if has_its_shape and end + -end % tar.BLOCK + len(tar.END) == shard.bytes:
            return table
        return None

    def _rebuilt_table(self, shard: ShardEntry) -> np.ndarray:
        columns = list(self.columns.values())
        try:
            table = scan_offsets(lambda offset, size: self.files.pieces(shard, [(offset, size)])[0], columns)
        except (SourceError, ValueError, KeyError) as error:
            raise damaged(shard.name, f"cannot be read ({error})") from None
        if len(table) != shard.samples:
            raise damaged(shard.name, f"has {len(table)} samples and should have {shard.samples}")
        return table

    def _load_table(self, shard: ShardEntry) -> np.ndarray:
        table = self._stored_table(shard)
        if table is None:
            return self._rebuilt_table(shard)
        return table

    def _keep_table(self, shard: int, table: np.ndarray) -> None:
        self._tables[shard] = table
        while len(self._tables) > MAX_OPEN or (
            len(self._tables) > self.in_use and sum(x.nbytes for x in self._tables.values()) > _MAX_TABLE_BYTES
        ):
            oldest, _ = self._tables.popitem(last=False)
            self._bucket_rows.pop(oldest, None)

    def table(self, shard: int) -> np.ndarray:
        """Read from beside the shard or, if that is gone, rebuilt."""
        if shard not in self._tables:
            self._keep_table(shard, self._load_table(self.shards[shard]))
        self._tables.move_to_end(shard)
        return self._tables[shard]

    def fetch_tables(self, numbers: Sequence[int], threads: int) -> bool:
        """Fetches these shards' tables several at once. False if one is gone, and must be rebuilt from its shard."""
        lacking = [number for number in numbers[:MAX_OPEN] if number not in self._tables]
        shards = [self.shards[number] for number in lacking]
        tables = in_parallel(self._stored_table, shards, threads, f"fetching offsets from {self.files.url}")
        for number, table in zip(lacking, tables, strict=True):
            if table is not None:
                self._keep_table(number, table)
        return all(table is not None for table in tables)

    def prefetch(self, numbers: Iterable[int], threads: int) -> None:
        """Fetches these shards and their tables several at once, where reading would fetch them one by one."""
        if self.files.cache_bytes is None:
            return
        distinct = list(dict.fromkeys(numbers))
        self.files.prefetch([self.shards[number] for number in distinct], threads)
        self.fetch_tables(distinct, threads)

    def forget(self) -> None:
        self._tables.clear()
        self._bucket_rows.clear()

    def row(self, shard: int, bucket: str, nth: int) -> int:
        """Where the shard's nth sample of that bucket stands among all its samples."""
        entry = self.shards[shard]
        if len(entry.view_buckets or entry.buckets) == 1:
            return nth
        if shard not in self._bucket_rows:
            self._bucket_rows[shard] = self.bucketing.rows(entry, self.table(shard), len(self.columns))
        return self._bucket_rows[shard][bucket][nth]

    def spans(self, shard: int, row: int, names: Sequence[str]) -> list[Span]:
        """Where a sample's key lies, and then each of the named columns."""
        numbers = self.table(shard)[row].tolist()
        members = [(numbers[at], numbers[at + 1]) for at in map(self.places.__getitem__, names)]
        return [(numbers[2] - tar.BLOCK, KEY_BYTES), *members]

    def read(self, shard: int, row: int, names: Sequence[str], stray: bool = False) -> RawSample:
        """A sample's key, and the bytes of the named columns."""
        head, *members = self.files.pieces(self.shards[shard], self.spans(shard, row, names), stray)
        return key_in(head), members

    def read_batch(self, bucket: str, picks: Sequence[Pick], names: Sequence[Sequence[str]]) -> list[RawSample]:
        """`names` has the columns to read for each pick."""
        return [
            self.read(shard, self.row(shard, bucket, nth), wanted, stray)
            for (shard, nth, stray, _), wanted in zip(picks, names, strict=True)
        ]

    def sample(self, shard: int, row: int, names: Sequence[str]) -> tuple[str, dict[str, Any]]:
        """The same, decoded."""
        key, members = self.read(shard, row, names := with_ranges(names, self.columns))
        return key, decode_sample(dict(zip(names, members, strict=True)), self.columns)

    def empty_caption(self) -> dict[str, np.ndarray]:
        if not self.manifest.empty_caption:
            return {}
        data = self.files.read(layout.EMPTY_CAPTION) or b""
        if hashlib.sha256(data).hexdigest() != self.manifest.empty_caption.sha256:
            raise damaged(layout.EMPTY_CAPTION, "is missing or changed")
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            return dict(arrays)
