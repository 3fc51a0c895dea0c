"""Reads and collates one batch, with the random choices that training wants."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsprep.errors import UsageError
from wdsprep.format.arrays import to_npy
from wdsprep.reader.files import MAX_OPEN
from wdsprep.reader.members import decode_columns, with_ranges
from wdsprep.reader.order import Pick
from wdsprep.reader.store import Store


@dataclasses.dataclass(frozen=True)
class Choices:
    draw: bool
    flip: bool
    caption_dropout: float
    pad: str


def _mirror_record(record: dict[str, Any]) -> None:
    """The crop as it lies in the mirrored source, which is what SDXL's conditioning must be told."""
    left, top, right, bottom = record["crop"]
    record["crop"] = [record["width"] - right, top, record["width"] - left, bottom]
    record["crop_top_left"][1] = round(record["crop"][0] * record["size"][0] / max(1, right - left))


class Collator:
    def __init__(self, store: Store, names: list[str], choices: Choices) -> None:
        self.store, self.choices, columns = store, choices, store.columns
        self._check(names)
        names = [name for name in names if not (choices.flip and name.endswith("_flip"))]
        self._names = with_ranges(names, columns)
        flipped = {
            name: name.replace("latent", "latent_flip", 1) if name.startswith("latent") else "" for name in self._names
        }
        self._mirrored = [next((x for x in (f"{n}_flip", flipped[n]) if x in columns), n) for n in self._names]
        self._empty = {"txt": b""} if choices.caption_dropout else {}
        if choices.caption_dropout:
            self._empty |= {name: to_npy(array) for name, array in store.empty_caption().items()}

    def _check(self, names: list[str]) -> None:
        columns, choices, url = self.store.columns, self.choices, self.store.files.url
        if choices.draw and not ("latent" in names and columns["latent"]["content"] == "moments"):
            raise UsageError(f"draw=True needs the column latent, encoded with vae.latent=moments; {url} was not")
        if choices.flip and not self.store.manifest["recipe"]["image"]["flip"]:
            raise UsageError(f"flip=True needs a dataset that was encoded with image.flip=true; {url} was not")
        if choices.caption_dropout and not any(name == "txt" or "text" in columns[name] for name in names):
            raise UsageError("caption_dropout needs a caption or a text encoding among the columns")
        if not 0 <= choices.caption_dropout <= 1 or choices.pad not in ("max_length", "longest"):
            raise UsageError('caption_dropout must lie between 0 and 1, and pad be "max_length" or "longest"')

    @functools.cached_property
    def _rows(self) -> Any:
        @functools.lru_cache(MAX_OPEN)
        def by_bucket(shard: int) -> dict[str, np.ndarray]:
            sizes = self.store.table(shard)[:, :2]
            names = self.store.shards[shard]["buckets"]
            return {name: np.flatnonzero((sizes == [int(x) for x in name.split("x")]).all(1)) for name in names}

        return by_bucket

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_rows"}

    def _pad(self, batch: dict[str, Any]) -> None:
        for name in [name for name in batch if self.store.columns.get(name, {}).get("padding") == "trim"]:
            column, rows = self.store.columns[name], batch[name]
            if column["shape"][0] is None:
                lengths = np.array([len(row) for row in rows])
                length = column["max_length"] if self.choices.pad == "max_length" else lengths.max()
                mask = np.arange(length) < lengths[:, None]
                filler = column["pad_id"] if name.endswith("_tokens") else 0
                batch[name] = np.full((*mask.shape, *column["shape"][1:]), filler, column["dtype"])
                batch[name][mask] = np.concatenate(list(rows))
                batch.setdefault(f"{column['text']}_mask", mask.astype(np.uint8))

    def __call__(self, bucket: str, picks: Sequence[Pick], seed: Sequence[int]) -> dict[str, Any]:
        store, choices, random = self.store, self.choices, np.random.default_rng(seed)
        flips, drops = random.random((2, len(picks))) < [[0.5 * choices.flip], [choices.caption_dropout]]
        samples = []
        for (shard, nth, stray), flip in zip(picks, flips.tolist(), strict=True):
            row = self._rows(shard)[bucket][nth] if len(store.shards[shard]["buckets"]) > 1 else nth
            samples.append(store.read(shard, row, self._mirrored if flip else self._names, stray))
        members = {name: [sample[at] for _, sample in samples] for at, name in enumerate(self._names)}
        for name in self._empty.keys() & members.keys():
            members[name] = [self._empty[name] if drop else x for x, drop in zip(members[name], drops, strict=True)]
        batch = {"key": [key for key, _ in samples], **decode_columns(members, store.columns)}
        self._pad(batch)
        if choices.flip:
            batch["flipped"] = flips
            for name in batch.keys() & {"png", "jpg"}:
                batch[name][flips] = batch[name][flips][..., ::-1]
            for at in np.flatnonzero(flips) if "json" in batch else ():
                _mirror_record(batch["json"][at])
        if choices.caption_dropout:
            batch["dropped"] = drops
        for name in [name for name in ("latent", "latent_flip") if choices.draw and name in batch]:
            mean, std = np.split(batch[name].astype(np.float32), 2, 1)
            batch[name] = mean + std * random.standard_normal(mean.shape, np.float32)
        return batch
