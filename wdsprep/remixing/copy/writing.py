"""The writer of `encode`, for samples that are in tar form already."""

import json
from dataclasses import dataclass

import numpy as np

from wdsprep.dataset import layout
from wdsprep.dataset.codecs.members import decode_columns, with_ranges
from wdsprep.dataset.columns import Column, Role, with_role
from wdsprep.dataset.manifest import Runtime
from wdsprep.encoders.base import Arrays
from wdsprep.records import Batch
from wdsprep.remixing.copy.packed import Packed
from wdsprep.run.writing.unit_output import UnitOutput
from wdsprep.run.writing.writer import Writer

ONLY_COPIED = Runtime(device="copy", precisions={}, forms={}, batch_size=0, threads=1)  # for a unit's receipt
_SIDE_BITS = 20
_LATENT_BYTES_AT_ONCE = 2**18  # as float64, they still fit the processor's cache


@dataclass(frozen=True, kw_only=True)
class CopiedBatch(Batch):
    packed: Packed
    sizes: np.ndarray  # [sample, side]: the width, height and frames of each one's bucket


@dataclass(frozen=True, kw_only=True)
class DroppedBatch(Batch):
    lines: bytes  # of the list of skipped samples


class _RemixedUnit(UnitOutput):
    def add(self, batch: Batch, arrays: Arrays) -> None:
        self.progress = batch.progress
        self.notes.update(batch.notes)
        if isinstance(batch, DroppedBatch):
            self._open(layout.skips_name(batch.unit)).file.write(batch.lines)
            self.skipped.update(json.loads(line)["reason"] for line in batch.lines.splitlines())
        elif isinstance(batch, CopiedBatch):
            self._write(batch.packed, batch.sizes)
            self._count_gaps(batch.packed)
            if self._latent:
                self._measure_latents(self._latent, batch.packed, batch.sizes)

    def _write(self, packed: Packed, sizes: np.ndarray) -> None:
        places = np.stack([packed.offsets, packed.sizes], -1).reshape(len(packed), -1)
        shard = self._shard_for(len(packed.data))
        shard.add_packed(packed.data, np.column_stack([sizes, places]))
        shard.flush()
        self.written += len(packed)

    def _count_gaps(self, packed: Packed) -> None:
        gaps, columns = {}, self._columns.values()
        captions = with_role(columns, Role.CAPTION)
        if captions:
            is_empty = packed.sizes[:, [packed.members.index(caption.member) for caption in captions]] == 0
            gaps["empty_captions"] = int(is_empty.all(1).sum())
        if len(captions) > 1:
            gaps |= {f"{x.member}_missing": count for x, count in zip(captions, is_empty.sum(0).tolist(), strict=True)}
        for text in with_role(columns, Role.GENERATED):
            gaps[f"{text.member}_missing"] = int((packed.sizes[:, packed.members.index(text.member)] == 0).sum())
        for label in with_role(columns, Role.LABEL):
            gaps["missing_labels"] = packed.column(label.member).count(b"-1")
        self.notes.update({name: count for name, count in gaps.items() if count})

    def _measure_latents(self, latent: Column, packed: Packed, sizes: np.ndarray) -> None:
        names = with_ranges([latent.name], self._columns)
        buckets = (sizes[:, 0].astype(np.int64) << _SIDE_BITS | sizes[:, 1]) << _SIDE_BITS | sizes[:, 2]
        lengths = packed.sizes[:, packed.members.index(latent.member)]  # 0 where the value is missing
        for bucket in np.unique(buckets[lengths > 0]):
            alike = np.flatnonzero((buckets == bucket) & (lengths > 0))
            step = max(1, _LATENT_BYTES_AT_ONCE // int(lengths[alike[0]]))
            for start in range(0, len(alike), step):
                members = {
                    name: packed.column(self._columns[name].member, alike[start : start + step]) for name in names
                }
                self._measure(decode_columns(members, self._columns)[latent.name])


class RemixWriter(Writer):
    output_type = _RemixedUnit
