"""One unit's files while they are temporaries, and its receipt."""

import json
from collections import Counter
from collections.abc import Sequence

import numpy as np

from wdsprep.dataset import layout
from wdsprep.dataset.codecs.arrays import Member, as_member, dequantize, from_npy
from wdsprep.dataset.codecs.members import with_ranges
from wdsprep.dataset.columns import Column, main_latent
from wdsprep.dataset.counting import as_group_tar, with_groups
from wdsprep.dataset.manifest import Runtime, Shard, columns_by_tar
from wdsprep.dataset.shard import ShardWriter, stored_size
from wdsprep.encoders.base import Arrays
from wdsprep.jobs.receipts import Receipt, Sums
from wdsprep.plan.plan import Plan
from wdsprep.records import Batch, End, Task
from wdsprep.storage import Folder, tar
from wdsprep.storage.output.temporary import Temporary
from wdsprep.text import storable


class UnitOutput:
    def __init__(self, task: Task, plan: Plan, folder: Folder) -> None:
        self.task, self._plan, self._folder = task, plan, folder
        self.files: dict[str, Temporary] = {}  # by final name
        self.written, self.progress = 0, 0.0
        self.skipped: Counter[str] = Counter()
        self.notes: Counter[str] = Counter()
        self._columns = {column.name: column for column in plan.columns}
        self._by_tar = columns_by_tar(self._columns, plan.groups)
        self._groups: dict[str, ShardWriter] = {}  # of the open shard
        self._latent = main_latent(plan.columns)
        self._shards: list[Shard] = []
        self._shard: ShardWriter | None = None
        self._sums = Sums()

    def _finish(self, writer: ShardWriter) -> Shard:
        tar, index = writer.finish()
        self._open(layout.index_name(tar.name)).file.write(index)
        return tar

    def _close_shard(self) -> None:
        if not self._shard:
            return
        shard = self._finish(self._shard)
        if self._groups:
            groups = {group: as_group_tar(self._finish(writer)) for group, writer in self._groups.items()}
            indexes = [writer.index for writer in (self._shard, *self._groups.values())]
            shard = with_groups(shard, groups, self._plan.columns, indexes)
        self._shards.append(shard)
        self._shard = None

    def _writer(self, name: str, group: str | None) -> ShardWriter:
        return ShardWriter(name, self._open(name).file, self._by_tar[group])

    def _open(self, name: str) -> Temporary:
        if name not in self.files:
            self.files[name] = self._folder.temporary()
        return self.files[name]

    def _shard_for(self, size: int) -> ShardWriter:
        if self._shard and self._shard.size + size + len(tar.END) > self._plan.recipe.shard_bytes:
            self._close_shard()
        if not self._shard:
            name = layout.shard_name(self.task.unit.index, len(self._shards))
            self._shard = self._writer(name, None)
            self._groups = {group: self._writer(layout.group_tar(group, name), group) for group in self._plan.groups}
        return self._shard

    def _latents(self, latent: Column, batch: Batch, arrays: Arrays) -> np.ndarray:
        """As a reader will get them."""
        names = with_ranges([latent.name], self._columns)
        if latent.name not in arrays:  # some are reused
            arrays = {name: list(map(from_npy, batch.members[f"{name}.npy"])) for name in names}
        values = [np.asarray(arrays[name]) for name in names]
        if len(values) == 2:  # codes, and their ranges
            return dequantize(*values)
        return values[0]

    def _measure(self, latents: np.ndarray) -> None:
        import torch  # its float16 conversion is ten times as fast as numpy's

        self._sums = self._sums.plus(Sums.of(torch.from_numpy(latents).float().numpy()))

    def add(self, batch: Batch, arrays: Arrays) -> None:
        for skip in batch.skips:
            record = {"key": storable(skip.key), "reason": skip.reason, "detail": storable(skip.detail[:500])}
            record |= {"source": self.task.unit.source, **skip.more}
            self._open(layout.skips_name(batch.unit)).file.write(json.dumps(record).encode() + b"\n")
            self.skipped[skip.reason] += 1
        self.notes.update(batch.notes)
        self.progress = batch.progress
        if not batch.keys:
            return
        members: dict[str, Sequence[Member]] = dict(batch.members)
        members |= {f"{name}.npy": list(map(as_member, column)) for name, column in arrays.items()}
        by_tar = (zip(*(members[x.member] for x in columns), strict=True) for columns in self._by_tar.values())
        for key, own, *others in zip(batch.keys, *by_tar, strict=True):
            shard = self._shard_for(stored_size(own))
            shard.add(key, batch.size, own)
            for writer, sample in zip(self._groups.values(), others, strict=True):
                writer.add(key, (), sample)
        for writer in (shard, *self._groups.values()):
            writer.flush()
        self.written += len(batch.keys)
        if self._latent:
            self._measure(self._latents(self._latent, batch, arrays))

    def seal(self, end: End, runtime: Runtime) -> Receipt:
        """Brings every file to the disk. After this, only renames are left."""
        if end.read != self.written + self.skipped.total():
            raise RuntimeError(f"read {end.read} samples, but wrote {self.written} and skipped {self.skipped}")
        self._close_shard()
        for temporary in self.files.values():
            temporary.sync()
        return Receipt(
            unit=end.unit,
            identity=self.task.unit.version.text,
            recipe=self._plan.digest,
            read=end.read,
            written=self.written,
            skipped=self.skipped,
            notes=self.notes,
            shards=self._shards,
            sums=self._sums,
            partial=end.partial,
            damage=storable(end.damage),
            runtime=runtime,
            content=end.content,
        )

    def discard(self) -> None:
        for temporary in self.files.values():
            temporary.discard()
