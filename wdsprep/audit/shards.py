"""Holds one shard against its entry in the manifest. Worker processes import this, so it imports little."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from wdsprep.dataset import layout
from wdsprep.dataset.codecs.arrays import from_npy, to_npy
from wdsprep.dataset.codecs.members import decode_column
from wdsprep.dataset.columns import RECORD, Column, Role
from wdsprep.dataset.manifest import ShardEntry
from wdsprep.dataset.reader import scan_offsets
from wdsprep.dataset.shard import bucket_name
from wdsprep.dataset.view_sizes import count_view_buckets
from wdsprep.errors import SourceError, describe
from wdsprep.records import MAIN
from wdsprep.storage import Folder, open_folder
from wdsprep.storage.files import File
from wdsprep.storage.streams.readers import HashingReader


@dataclass(frozen=True)
class Verdict:
    fault: str | None = None  # of the shard itself; the other fields count only if there is none
    keys: list[str] = field(default_factory=list)
    has_wrong_offsets: bool = False


def _expected_shape(column: Column, size: Sequence[int]) -> list[int | None]:
    """The sides of the main latent, and of the weights on it, follow from the sample's size."""
    shape = dict(zip(column.axes, column.shape, strict=True))
    if column.role is Role.WEIGHTS or (column.role is Role.LATENT and column.view == MAIN):
        shape["width"], shape["height"] = (side // column.settings["stride"] for side in size)
    return list(shape.values())


def _check_sample(key: str, members: Mapping[str, bytes], columns: Mapping[str, Column]) -> None:
    """Raises ValueError."""
    size = decode_column(RECORD.dtype, [members[RECORD.name]])[0]["size"]
    for name, column in columns.items():
        if not column.is_array:
            decode_column(column.dtype, [members[name]])
            continue
        array, shape = from_npy(members[name]), _expected_shape(column, size)
        fits = len(shape) == array.ndim and all(x in (None, side) for x, side in zip(shape, array.shape, strict=True))
        if array.dtype != column.dtype or not fits:
            raise ValueError(f"{key}.{column.member} is {array.dtype} {list(array.shape)}, not {column.dtype} {shape}")
        if not np.isfinite(array).all():
            raise ValueError(f"{key}.{column.member} is not finite")


def _read_shard(folder: Folder, columns: Mapping[str, Column], shard: ShardEntry) -> Verdict:
    fault, keys = None, list[str]()

    def check(key: str, members: list[bytes]) -> None:
        keys.append(key)
        _check_sample(key, dict(zip(columns, members, strict=True)), columns)

    try:
        file = File.at(folder.location(shard.name))
    except FileNotFoundError:
        return Verdict("it is missing")
    if file.size != shard.bytes:
        return Verdict(f"it has {file.size:,} bytes and should have {shard.bytes:,}")
    with file.open(ahead=True) as handle:
        stream = HashingReader(handle)
        try:
            table = scan_offsets(stream.read_at, list(columns.values()), check)
        except (SourceError, ValueError, KeyError, TypeError, SyntaxError, OSError) as error:
            fault = describe(error).removeprefix("ValueError: ")
        checksum = stream.finish()
    if stream.position != file.size:  # no verdict on the shard, or --repair would delete a good one
        raise OSError(f"{shard.name} could not be read to its end ({fault}); try again")
    if checksum != shard.sha256:
        return Verdict("its checksum is wrong" + (f" ({fault})" if fault else ""))
    if fault:
        return Verdict(fault)
    if len(keys) != shard.samples or Counter(map(bucket_name, table[:, :2].tolist())) != shard.buckets:
        return Verdict(f"its {len(keys):,} samples are not those that the manifest counts")
    if count_view_buckets(table, len(columns)) != shard.view_buckets:
        return Verdict("the sizes of its views are not those that the manifest counts")
    stored_offsets = folder.read(layout.offsets_name(shard.name))
    return Verdict(None, keys, stored_offsets not in (None, to_npy(table)))


def check_shard(location: str, columns: Mapping[str, Column], shard: ShardEntry) -> Verdict:
    """`location` is the dataset's folder."""
    try:
        return _read_shard(open_folder(location), columns, shard)
    except SourceError as error:  # not every subclass survives the way back from a worker process
        raise SourceError(f"{shard.name} could not be read ({error}); try again") from None
