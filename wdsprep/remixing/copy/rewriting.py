"""The few changes that a copied sample can undergo: fewer members, another label, and an anonymous record."""

from collections.abc import Callable, Sequence

import numpy as np

from wdsprep.dataset.columns import Column, Role, with_role
from wdsprep.errors import UsageError
from wdsprep.remixing.copy.anonymity import anonymous_record
from wdsprep.remixing.copy.packed import Packed, pack
from wdsprep.remixing.inputs import Input, InputShard

Change = Callable[[bytes], bytes]


def _relabelling(dataset: Input, classes: Sequence[str]) -> Change:
    numbers = {name: number for number, name in enumerate(classes)}
    own = dataset.manifest.classes

    def relabel(member: bytes) -> bytes:
        label = int(member)
        if label >= len(own):
            raise UsageError(
                f"{dataset.name} has the label {label} but only {len(own)} classes, so it cannot be matched with "
                "the other datasets' classes. Leave cls out with --columns"
            )
        if label < 0 or classes[label] == own[label]:
            return member
        return b"%d" % numbers[own[label]]

    return relabel


def _packed(samples: Sequence[bytes], members: Sequence[str]) -> Packed:
    return Packed(bytearray().join(samples), np.array(list(map(len, samples))), members)


class Rewriter:
    def __init__(
        self, shards: Sequence[InputShard], columns: Sequence[Column], classes: list[str], anonymous: bool
    ) -> None:
        self._members = [column.member for column in columns]
        self._dataset_of_shard = np.array([shard.dataset.number for shard in shards])
        self._changes: list[tuple[Input, dict[str, Change]]] = []  # of the datasets whose samples need any
        for dataset in {shard.dataset.number: shard.dataset for shard in shards}.values():
            changes: dict[str, Change] = {}
            if anonymous:
                changes |= {column.member: anonymous_record for column in with_role(columns, Role.RECORD)}
            if dataset.manifest.classes != classes:
                changes |= {column.member: _relabelling(dataset, classes) for column in with_role(columns, Role.LABEL)}
            if changes or dataset.members != self._members:
                self._changes.append((dataset, changes))

    def _changed(self, samples: Sequence[bytes], dataset: Input, changes: dict[str, Change]) -> list[bytes]:
        old = _packed(samples, dataset.members)
        columns = {member: old.column(member) for member in self._members}
        for member, change in changes.items():
            columns[member] = list(map(change, columns[member]))
        return [pack(members) for members in zip(*columns.values(), strict=True)]

    def rewrite(self, samples: list[bytes], rows: np.ndarray) -> Packed:
        """The samples as the result stores them, but for their KEYs."""
        datasets = self._dataset_of_shard[rows["shard"]]
        for dataset, changes in self._changes:
            places = np.flatnonzero(datasets == dataset.number).tolist()
            if places:
                changed = self._changed([samples[at] for at in places], dataset, changes)
                for at, sample in zip(places, changed, strict=True):
                    samples[at] = sample
        return _packed(samples, self._members)
