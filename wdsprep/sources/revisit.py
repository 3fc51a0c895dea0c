"""A prepared dataset's samples together with their original images, for a column that needs pixels.

A unit is one of the original sources' units, so each source is read once and in order. The stored members are fetched
to meet it. If the dataset's keys still tell a sample's place in its source, they are in that unit's own shards.
Otherwise, as after `remix`, an index of all its shards says where they are.
"""

import contextlib
import dataclasses
import functools
import hashlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from wdsprep import sources
from wdsprep.dataset import layout
from wdsprep.dataset.migrations import places
from wdsprep.errors import NotDamage, Rejected
from wdsprep.records import MAIN, Sample, Skip, Unit
from wdsprep.sources import stored
from wdsprep.sources.base import Context, Damage, Listing, Source, leave_uncorrected
from wdsprep.sources.kinds import source_of
from wdsprep.sources.prepared import ShardAccess, stored_sample
from wdsprep.sources.spec import SourceSpec
from wdsprep.storage.files import File
from wdsprep.storage.output.database import query
from wdsprep.text import storable

_MOST_OPEN_SHARDS = 64


@dataclass(frozen=True, slots=True)
class Reading:
    """How the original sources were read."""

    spec: dict[str, Any]  # the recipe's `source`
    view_files: Sequence[str]
    raw: str  # where their downloads are
    is_older: bool  # as the first release did
    colors: dict[str, Any]
    is_joined: bool

    def context(self, new: Context) -> Context:
        """A view that is new must not make a source seem changed, so its files are no part of any version."""
        context = dataclasses.replace(
            new,
            spec=SourceSpec.model_validate(self.spec),
            raw=new.own_raw or self.raw,
            damage=Damage.REFUSED,
            updating=False,
            view_files=tuple(dict.fromkeys([*self.view_files, *new.view_files])),
            new_view_files=tuple(file for file in new.view_files if file not in self.view_files),
            colors=new.colors.model_validate(self.colors),
            is_joined=self.is_joined,
        )
        return dataclasses.replace(context, corrects=leave_uncorrected) if self.is_older else context


@dataclass(frozen=True, slots=True)
class RevisitAccess:
    original: Unit  # without its access, which is in `way`
    way: Any
    reading: Reading
    dataset: str  # its name
    folder: str  # its location
    shards: list[ShardAccess] | None  # the unit's own; None if the index must be asked
    classes: list[str]
    members: int
    may_download: bool  # the samples have their images' hashes, so an image that is fetched again can be trusted
    is_cut_short: bool  # by a limit or by damage, so it is not read past its last sample


def _original(access: RevisitAccess) -> Unit:
    return sources.with_access(access.original, access.way)


class _OwnShards:
    """The samples of a unit whose keys are its positions."""

    def __init__(self, access: RevisitAccess, exits: contextlib.ExitStack) -> None:
        self._handles, self._rows, self._count = dict[str, BinaryIO](), dict[int, stored.Row](), access.members
        for shard in access.shards or ():
            handle = exits.enter_context(shard.file.open())
            if not shard.file.is_local:  # its samples are wanted in another order than they stand in
                remote, handle = handle, exits.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(remote, handle)
                handle.seek(0)
            for row in stored.scan(handle, shard, access.dataset):
                self._handles[row.shard], self._rows[layout.split_key(row.key)[1]] = handle, row
        self._keys = {row.source_key for row in self._rows.values()}

    def has(self, sample: Sample) -> bool:
        return storable(sample.key) in self._keys

    def take(self, sample: Sample, position: int) -> list[stored.Row]:
        row = self._rows.get(position)
        if not row or row.source_key != storable(sample.key):
            return []
        if row.sha256 and not _is_its_image(row, sample, None):
            raise NotDamage(f"the image of {row.source_key} is not the one that was encoded")
        return [self._rows.pop(position)]

    def members(self, row: stored.Row) -> dict[str, bytes]:
        return stored.read_members(self._handles[row.shard], row, self._count)

    @property
    def first_left(self) -> stored.Row | None:
        return next(iter(self._rows.values()), None)


class _Indexed:
    """The samples of a dataset in any order. An image is known by its name, and its size or its hash."""

    def __init__(self, access: RevisitAccess, context: Context, exits: contextlib.ExitStack) -> None:
        self._access, self._context = access, context
        self._handles: dict[str, BinaryIO] = {}
        self._taken: dict[tuple[str, int], str] = {}  # the hash of the image that each row went to
        exits.callback(self._close)

    def _close(self) -> None:
        while self._handles:
            self._handles.popitem()[1].close()

    def _rows(self, sample: Sample) -> list[stored.Row]:
        assert self._context.stored_index
        names = storable(sample.key), self._access.original.source, self._access.dataset
        return [stored.Row(*row) for row in query(self._context.stored_index, stored.QUERY, *names)]

    def has(self, sample: Sample) -> bool:
        return bool(self._rows(sample))

    def take(self, sample: Sample, position: int) -> list[stored.Row]:
        rows = [row for row in self._rows(sample) if _is_its_image(row, sample, self._context)]
        digest = hashlib.sha256(sample.images[MAIN]()).hexdigest() if rows else ""
        new = [row for row in rows if (row.shard, row.start) not in self._taken]
        if any(self._taken.setdefault((row.shard, row.start), digest) != digest for row in rows):
            raise NotDamage(
                f"two images are named {sample.key}, and the dataset no longer says which it has. Add the column to "
                "the dataset that was encoded from them"
            )
        return new

    def members(self, row: stored.Row) -> dict[str, bytes]:
        if row.shard not in self._handles:
            if len(self._handles) == _MOST_OPEN_SHARDS:
                self._handles.pop(next(iter(self._handles))).close()
            self._handles[row.shard] = File.at(f"{self._access.folder}/{row.shard}").open()
        return stored.read_members(self._handles[row.shard], row, self._access.members)


def _is_its_image(row: stored.Row, sample: Sample, context: Context | None) -> bool:
    from wdsprep.media.images.decode import read_header  # a finished job's rerun must not wait for NumPy and Pillow

    try:
        data = sample.images[MAIN]()
        if row.sha256 or not context:
            return hashlib.sha256(data).hexdigest() == row.sha256
        return (sample.original_size or read_header(data, context.limits).size) == (row.width, row.height)
    except Rejected:
        return False


class Revisits(Source[RevisitAccess]):
    access_type = RevisitAccess

    def list_units(self, found: Any, context: Context, listing: Listing) -> None:
        """plan/origins.py lists them, since that takes the prepared dataset's plan."""

    def file_of(self, access: RevisitAccess) -> File | None:
        original = _original(access)
        return source_of(original.kind).file_of(original.access)

    def sketch(self, access: RevisitAccess) -> str:
        return ""

    def read(self, unit: Unit, access: RevisitAccess, context: Context) -> Iterator[Sample | Skip]:
        return self._read(access, context, again=False)

    def read_again(self, unit: Unit, access: RevisitAccess, context: Context) -> Iterator[Sample | Skip]:
        return self._read(access, context, again=True)

    def _read(self, access: RevisitAccess, context: Context, again: bool) -> Iterator[Sample]:
        with contextlib.ExitStack() as exits:
            rows = _Indexed(access, context, exits) if access.shards is None else _OwnShards(access, exits)
            reading = dataclasses.replace(
                access.reading.context(context),
                is_wanted=rows.has,
                seems_incomplete=lambda sample: len(sample.images) <= len(context.view_files),
                may_download=access.may_download,
            )
            originals = exits.enter_context(contextlib.closing(sources.read_unit(_original(access), reading, again)))
            for position, original in enumerate(originals):
                if isinstance(original, Skip) or not rows.has(original):
                    continue
                read_once = {name: functools.cache(read) for name, read in original.images.items()}
                original = dataclasses.replace(original, images=read_once)
                for row in rows.take(original, position):
                    yield _with_images(row, rows.members(row), original, position, access, context)
                if isinstance(rows, _OwnShards) and not rows.first_left and access.is_cut_short:
                    return
            if isinstance(rows, _OwnShards) and rows.first_left:
                raise NotDamage(f"it no longer gives the image {rows.first_left.source_key} as it did")


def _with_images(
    row: stored.Row, members: dict[str, bytes], original: Sample, position: int, access: RevisitAccess, context: Context
) -> Sample:
    sample = stored_sample(row.key, members, access.classes, original.progress, context)
    sample = dataclasses.replace(
        sample, images=original.images, others=original.others, original_size=original.original_size
    )
    assert sample.stored
    if not access.original.is_keyed_by_place:
        return sample
    drawn_for = places.key_at(access.original.index, position)
    return dataclasses.replace(sample, stored=dataclasses.replace(sample.stored, drawn_for=drawn_for))
