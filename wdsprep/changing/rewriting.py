"""Revises one shard. Only those of its tars are written in which a byte changes, and they are put aside."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from pydantic import BaseModel

from wdsprep.dataset import layout
from wdsprep.dataset.codecs.members import decode_columns, with_ranges
from wdsprep.dataset.columns import RECORD, Column, Role, main_latent, sized_views, with_role
from wdsprep.dataset.counting import as_group_tar, with_groups
from wdsprep.dataset.index import TarIndex
from wdsprep.dataset.manifest import Gap, Runtime, Shard, columns_by_tar
from wdsprep.dataset.shard import ShardWriter
from wdsprep.dataset.shard_reader import ShardReader
from wdsprep.jobs.receipts import Sums
from wdsprep.plan.plan import Plan
from wdsprep.records import Shape, bucket_name
from wdsprep.storage import Folder

Values = dict[str, bytes]  # one sample's members, by the names of their columns
_SAMPLES_IN_ONE_WRITE = 64


class Revised(BaseModel, frozen=True, defer_build=True):
    """What has become of a shard, and by how much its unit's counts change."""

    name: str
    shard: Shard | None  # None if it has lost all its samples
    gaps: list[Gap]
    sums: Sums
    notes: dict[str, int]
    runtime: Runtime | None  # of its new values


class NewValues:
    """What `add` has computed for a shard. This base has nothing."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self.replaced: set[str] = set()  # the stored columns in which some sample's value changes
        self.notes: Counter[str] = Counter()
        self.runtime: Runtime | None = None

    def __iter__(self) -> Iterator[tuple[Values, Shape | None]]:
        """For each sample: its new members, and its bucket if that changes."""
        return (({}, None) for _ in range(self._samples))


def _caption_notes(columns: Collection[Column], indexes: Sequence[TarIndex]) -> Counter[str]:
    captions = [column.member for column in with_role(columns, Role.CAPTION)]
    if not (captions and indexes):
        return Counter()
    is_empty = {
        x: index.lengths[:, index.members.index(x)] == 0 for index in indexes for x in captions if x in index.members
    }
    notes = Counter(empty_captions=int(np.all(list(is_empty.values()), 0).sum()))
    if len(captions) > 1:
        notes.update({f"{member}_missing": int(rows.sum()) for member, rows in is_empty.items()})
    return notes


class ShardRevision:
    def __init__(self, old: ShardReader, plan: Plan, leaving: Collection[int], new: NewValues | None) -> None:
        """`plan` is the revised one, and `leaving` are rows."""
        self._old, self._plan, self._leaving = old, plan, set(leaving)
        self._new = new or NewValues(old.record.samples)
        self._columns = {column.name: column for column in plan.columns}
        self._by_tar = columns_by_tar(self._columns, plan.groups)
        self._old_tars = {tar.name: tar for tar in old.tars}
        self._sums = Sums()

    def _name_of(self, group: str | None) -> str:
        return layout.group_tar(group, self._old.record.name) if group else self._old.record.name

    def _stays(self, group: str | None) -> bool:
        stored, names = self._old_tars.get(self._name_of(group)), [column.name for column in self._by_tar[group]]
        has_the_same_columns = stored is not None and [column.name for column in stored.columns] == names
        return has_the_same_columns and not self._leaving and set(names).isdisjoint(self._new.replaced)

    def _count_latent(self, values: Values, sign: int) -> None:
        """For the statistics in the manifest."""
        latent = main_latent(self._plan.columns)
        if latent and values.get(latent.name):
            members = {name: [values[name]] for name in with_ranges([latent.name], self._columns)}
            self._sums = self._sums.plus(Sums.of(decode_columns(members, self._columns)[latent.name]), sign)

    def _samples(self, names: Sequence[str]) -> Iterator[tuple[str, Values, Shape]]:
        stored = [name for name in names if name in self._old.columns]
        rows = zip(self._old.keys, self._old.sizes[:, 0].tolist(), self._new, strict=True)
        for row, (key, size, (new, new_size)) in enumerate(rows):
            old = dict(zip(stored, self._old.read(row, stored)[1], strict=True)) if stored else {}
            if row in self._leaving:
                self._count_latent(old, -1)
            else:
                self._count_latent(new, 1)
                yield key, old | new, new_size or tuple(size)

    def _write(self, groups: Sequence[str | None], folder: Folder) -> dict[str | None, tuple[Shard, TarIndex]]:
        """Empty if no sample stays."""
        with contextlib.ExitStack() as exits:
            files = {group: exits.enter_context(folder.temporary()) for group in groups}
            writers = {x: ShardWriter(self._name_of(x), files[x].file, self._by_tar[x]) for x in groups}
            names, count = [column.name for group in groups for column in self._by_tar[group]], 0
            for count, (key, values, size) in enumerate(self._samples(names) if groups else (), 1):
                for group, writer in writers.items():
                    members = [values.get(column.name, b"") for column in self._by_tar[group]]
                    writer.add(key, size if RECORD in self._by_tar[group] else (), members)
                    if not count % _SAMPLES_IN_ONE_WRITE:
                        writer.flush()
            written = {}
            for group, writer in writers.items() if count else ():
                tar, index = writer.finish()
                files[group].sync()
                folder.publish(files[group], layout.aside(tar.name, tar.sha256))
                folder.write(layout.aside(layout.index_name(tar.name), tar.sha256), index)
                written[group] = tar, writer.index
            return written

    def _gaps(self) -> list[Gap]:
        record, rows = self._old.record, sorted(self._leaving)
        repeats = [1] * len(rows) if self._old.repeats is None else self._old.repeats[rows].tolist()
        views = sized_views(self._old.columns.values())
        all_sizes = [dict(zip(views, map(bucket_name, own), strict=True)) for own in self._old.sizes[rows].tolist()]
        return [
            Gap(shard=record.name, first_sha256=record.first_sha256 or record.sha256, row=row, sizes=sizes, repeats=n)
            for row, sizes, n in zip(rows, all_sizes, repeats, strict=True)
        ]

    def _described(self, written: Mapping[str | None, tuple[Shard, TarIndex]]) -> tuple[Shard, list[TarIndex]]:
        old = self._old.record
        indexes = [written[x][1] if x in written else self._old_tars[self._name_of(x)].index for x in self._by_tar]
        groups = {x: as_group_tar(written[x][0]) if x in written else old.groups[x] for x in self._plan.groups}
        own = Shard(**old.model_dump(exclude={"source"}))
        if None in written:
            sizes_before = np.delete(self._old.sizes[:, 0], sorted(self._leaving), 0)
            keeps_its_buckets = np.array_equal(indexes[0].sizes[:, 0], sizes_before)
            first = (old.first_sha256 or old.sha256) if keeps_its_buckets else ""
            own = written[None][0].model_copy(update={"first_sha256": first})
        return with_groups(own, groups, self._plan.columns, indexes), indexes

    def write_into(self, folder: Folder) -> Revised:
        written = self._write([group for group in self._by_tar if not self._stays(group)], folder)
        shard, indexes = None, list[TarIndex]()
        if len(self._leaving) < self._old.record.samples:
            shard, indexes = self._described(written)
        notes = _caption_notes(self._plan.columns, indexes)
        notes.subtract(_caption_notes(self._old.columns.values(), [tar.index for tar in self._old.tars]))
        notes.update(self._new.notes)
        gaps = self._gaps() if self._leaving else []
        name, runtime = self._old.record.name, self._new.runtime
        return Revised(name=name, shard=shard, gaps=gaps, sums=self._sums, notes=notes, runtime=runtime)
