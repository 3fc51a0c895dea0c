"""Holds one shard against its entry in the manifest. Worker processes import this, so it imports little."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from wdsprep.dataset.codecs.arrays import from_npy
from wdsprep.dataset.codecs.members import decode_column
from wdsprep.dataset.codecs.state_types import stored_dtype, stored_shape
from wdsprep.dataset.codecs.states import is_finite
from wdsprep.dataset.columns import RECORD, Column, Role, sized_columns
from wdsprep.dataset.counting import count_missing
from wdsprep.dataset.files import DamagedFile
from wdsprep.dataset.index import repeats_in
from wdsprep.dataset.manifest import ShardEntry
from wdsprep.dataset.opening import open_uncached
from wdsprep.dataset.shard_reader import ShardReader
from wdsprep.dataset.view_sizes import (
    NO_SIZE,
    cells_of,
    count_buckets,
    count_showings,
    count_view_buckets,
    sides_of,
    size_of,
)
from wdsprep.errors import describe
from wdsprep.records import MAIN, Shape, shape_in


@dataclass(frozen=True)
class Verdict:
    faults: dict[str, str]  # by file
    keys: list[str] = field(default_factory=list)  # empty unless the samples are sound


def _expected_shape(column: Column, sizes: Mapping[str | None, Shape]) -> list[int | None]:
    """The sides of a latent, and of the weights on one, follow from the size of its own view."""
    shape = dict(zip(column.axes, stored_shape(column), strict=True))
    if column.role in (Role.LATENT, Role.WEIGHTS) and column.view in sizes:
        shape |= cells_of(column, sizes[column.view])
    return list(shape.values())


def _check_absent(key: str, column: Column, member: bytes) -> None:
    if member:
        raise ValueError(f"{key} lacks the view {column.view}, and yet has {column.member}")


def _check_member(key: str, column: Column, member: bytes, sizes: Mapping[str | None, Shape]) -> None:
    if not column.is_array:
        decode_column(column.dtype, [member])
        return
    array, dtype, shape = from_npy(member), stored_dtype(column), _expected_shape(column, sizes)
    fits = len(shape) == array.ndim and all(x in (None, side) for x, side in zip(shape, array.shape, strict=True))
    if array.dtype != dtype or not fits:
        raise ValueError(f"{key}.{column.member} is {array.dtype} {list(array.shape)}, not {dtype} {shape}")
    if not is_finite(column, array):
        raise ValueError(f"{key}.{column.member} is not finite")


@dataclass(frozen=True)
class ShardCheck:
    """Small enough to send to another process with every shard."""

    location: str  # the dataset's folder
    columns: Mapping[str, Column]
    groups: Mapping[str, Sequence[str]]
    is_finished: bool

    def _sizes(self, members: Mapping[str, bytes], sized: Sequence[Column]) -> dict[str | None, Shape]:
        """Of the main view, and then of each view whose size may vary."""
        main = shape_in(decode_column(RECORD.dtype, [members[RECORD.name]])[0])
        return {MAIN: main, **{column.view: size_of(column, members[column.name]) for column in sized}}

    def _sample_faults(self, shard: ShardReader) -> dict[str, str]:
        """The first fault that the checksums cannot show, because it was there when they were made."""
        sized = sized_columns(self.columns.values())
        tar_of = {column.name: tar.name for tar in shard.tars for column in tar.columns}
        repeats = [1] * len(shard.keys) if shard.repeats is None else shard.repeats.tolist()
        for (key, stored), indexed, its_repeats in zip(shard.scan(), shard.sizes.tolist(), repeats, strict=True):
            members, name = dict(zip(self.columns, stored, strict=True)), RECORD.name
            try:
                sizes = self._sizes(members, sized)
                for name, column in self.columns.items():
                    if column.optional and sizes[column.view] == NO_SIZE:
                        _check_absent(key, column, members[name])
                    elif members[name]:  # `_count_faults` holds the empty ones against the manifest
                        _check_member(key, column, members[name], sizes)
            except (ValueError, KeyError, TypeError, SyntaxError, OSError) as error:  # Pillow raises the last two
                return {tar_of[name]: describe(error).removeprefix("ValueError: ")}
            if [list(sides_of(shape)) for shape in sizes.values()] != indexed:
                return {shard.tars[0].name: f"{key} does not have the size that its index gives"}
            if repeats_in(members[RECORD.name]) != its_repeats:
                return {shard.tars[0].name: f"{key} does not have the repeats that its index gives"}
        return {}

    def _count_faults(self, shard: ShardReader, entry: ShardEntry) -> dict[str, str]:
        if len(shard.keys) != entry.samples or count_buckets(shard.sizes) != entry.buckets:
            return {entry.name: f"its {len(shard.keys):,} samples are not those that the manifest counts"}
        if count_view_buckets(shard.sizes) != entry.view_buckets:
            return {entry.name: "the sizes of its views are not those that the manifest counts"}
        if count_showings(shard.sizes, shard.repeats) != entry.showings:
            return {entry.name: "its samples' repeats are not those that the manifest counts"}
        if count_missing(list(self.columns.values()), [tar.index for tar in shard.tars]) != entry.missing:
            return {entry.name: "its missing values are not those that the manifest counts"}
        return {}

    def __call__(self, entry: ShardEntry) -> Verdict:
        """Only `DamagedFile` is a verdict. Any other error ends the check, or --repair would delete a good shard."""
        files = open_uncached(self.location, shards_at_once=1)
        shard = ShardReader(files, entry, self.columns, self.groups, self.is_finished)
        faults = {}
        for tar in shard.tars:
            try:
                tar.check_digest()
            except DamagedFile as error:
                faults[tar.name] = f"it {error.fault}"
        if faults:
            return Verdict(faults)
        try:
            faults = self._sample_faults(shard) or self._count_faults(shard, entry)
        except DamagedFile as error:
            faults[error.file] = f"it {error.fault}"
        if faults:
            return Verdict(faults)
        bad_indexes = [tar.index_name for tar in shard.tars if tar.has_bad_index()]
        return Verdict(dict.fromkeys(bad_indexes, "it is missing or changed"), shard.keys)
