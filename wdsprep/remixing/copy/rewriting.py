"""The few changes that a copied sample can undergo: fewer members, another label, record or KEY."""

import json
from collections.abc import Callable, Sequence

import numpy as np

from wdsprep.dataset import keys
from wdsprep.dataset.columns import CAPTION, LABEL, MEASURES, RECORD, Column
from wdsprep.errors import UsageError
from wdsprep.remixing.copy.anonymity import anonymous_measures, anonymous_record
from wdsprep.remixing.copy.packed import Packed, pack
from wdsprep.remixing.inputs import Input, InputShard
from wdsprep.storage.addresses import without_credentials

_OLD_CAPTIONS = "source_captions", "replaced_caption"  # the fields of a record that hold captions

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


def _has_credentials(records: Sequence[bytes]) -> bool:
    """Records that were stored with a signed URL must not pass it on."""
    text = b"\n".join(records).decode()
    return without_credentials(text) != text


class Rewriter:
    def __init__(
        self, shards: Sequence[InputShard], columns: Sequence[Column], classes: list[str], anonymous: bool
    ) -> None:
        self._members, self._anonymous = [column.member for column in columns], anonymous
        self._datasets = list({shard.dataset.number: shard.dataset for shard in shards}.values())
        self._dataset_of_shard = np.array([shard.dataset.number for shard in shards])
        self._relabellings = {
            dataset.number: _relabelling(dataset, classes)
            for dataset in self._datasets
            if dataset.manifest.classes != classes and LABEL.member in self._members
        }
        self._secret = "".join(shard.entry.sha256 for shard in shards[:1]).encode()  # the result does not tell it

    def _changes_every_sample(self, dataset: Input) -> bool:
        return self._anonymous or dataset.number in self._relabellings or dataset.members != self._members

    def _record(self, members: dict[str, bytes], first_key: str | None) -> bytes:
        stored = without_credentials(members[RECORD.member].decode()).encode()
        loses_captions = CAPTION.member not in self._members and any(f'"{x}"'.encode() in stored for x in _OLD_CAPTIONS)
        if not (self._anonymous or first_key or loses_captions):
            return stored
        record = json.loads(stored)
        if first_key:
            keys.note_change(record, first_key)
        if loses_captions:
            record = {name: value for name, value in record.items() if name not in _OLD_CAPTIONS}
        if self._anonymous:
            record = anonymous_record(record, json.loads(members.get(MEASURES.member) or b"{}"), self._secret)
        return json.dumps(record).encode()

    def _changed(self, sample: bytes, members: dict[str, bytes], dataset: Input, number: int, new_key: str) -> bytes:
        key = sample[: sample.index(b".")].decode()
        members[RECORD.member] = self._record(members, key if number else None)
        if self._anonymous and MEASURES.member in self._members and members[MEASURES.member]:
            members[MEASURES.member] = json.dumps(anonymous_measures(json.loads(members[MEASURES.member]))).encode()
        if dataset.number in self._relabellings:
            members[LABEL.member] = self._relabellings[dataset.number](members[LABEL.member])
        if number:
            key = keys.distinct(key, number)
        return pack(new_key or key, {name: members[name] for name in self._members})

    def _rewrite(self, samples: list[bytes], rows: np.ndarray, new_keys: Sequence[str], every_one: bool) -> Packed:
        datasets, numbers = self._dataset_of_shard[rows["shard"]], rows["key_number"]
        for dataset in self._datasets:
            is_changed = datasets == dataset.number
            if not (every_one or self._changes_every_sample(dataset)):
                is_changed &= numbers > 0
            if not is_changed.any():
                continue
            places = np.flatnonzero(is_changed).tolist()
            old = Packed([samples[at] for at in places], dataset.members)
            for at, *data in zip(places, *map(old.column, old.members), strict=True):
                members, new_key = dict(zip(old.members, data, strict=True)), new_keys[at] if new_keys else ""
                samples[at] = self._changed(samples[at], members, dataset, int(numbers[at]), new_key)
        return Packed(samples, self._members)

    def rewrite(self, samples: Sequence[bytes], rows: np.ndarray, new_keys: Sequence[str] = ()) -> Packed:
        """The samples as the result stores them. `new_keys` is empty, or has a KEY for each."""
        packed = self._rewrite(list(samples), rows, new_keys, every_one=bool(new_keys))
        if _has_credentials(packed.column(RECORD.member)):
            return self._rewrite(list(samples), rows, new_keys, every_one=True)
        return packed
