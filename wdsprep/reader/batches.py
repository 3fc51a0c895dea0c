"""Reads and collates one batch, with the random choices that training wants."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsprep.errors import UsageError
from wdsprep.format.arrays import to_npy
from wdsprep.format.columns import Role, main_latent, with_role
from wdsprep.reader.files import MAX_OPEN
from wdsprep.reader.members import decode_columns, with_ranges
from wdsprep.reader.order import Pick
from wdsprep.reader.padding import restore_padding, with_masks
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
        self.store, self.choices = store, choices
        self._columns = [store.columns[name] for name in with_masks(names, store.columns)]
        self._check()
        if choices.flip:  # each is then drawn in place of the column that it mirrors
            self._columns = [column for column in self._columns if not column.mirrors]
        self._names = with_ranges([column.name for column in self._columns], store.columns)
        mirror_of = {column.mirrors: name for name, column in store.columns.items()}
        self._mirrored = [mirror_of.get(name, name) for name in self._names]
        self._empty: dict[str, bytes] = {}  # the members of a sample whose caption is dropped
        if choices.caption_dropout:
            self._empty = {column.name: b"" for column in with_role(self._columns, Role.CAPTION)}
            self._empty |= {name: to_npy(array) for name, array in store.empty_caption().items()}

    def _check(self) -> None:
        choices, url, latent = self.choices, self.store.files.url, main_latent(self._columns)
        if choices.draw and not (latent and latent.settings["content"] == "moments"):
            raise UsageError(f"draw=True needs the column latent, encoded with vae.latent=moments; {url} was not")
        if choices.flip and not self.store.manifest.recipe["image"]["flip"]:
            raise UsageError(f"flip=True needs a dataset that was encoded with image.flip=true; {url} was not")
        if choices.caption_dropout and all(column.caption is None for column in self._columns):
            raise UsageError("caption_dropout needs a caption or a text encoding among the columns")
        if not 0 <= choices.caption_dropout <= 1 or choices.pad not in ("max_length", "longest"):
            raise UsageError('caption_dropout must lie between 0 and 1, and pad be "max_length" or "longest"')

    @functools.cached_property
    def _rows(self) -> Any:
        @functools.lru_cache(MAX_OPEN)
        def by_bucket(shard: int) -> dict[str, np.ndarray]:
            sizes = self.store.table(shard)[:, :2]
            names = self.store.shards[shard].buckets
            return {name: np.flatnonzero((sizes == [int(x) for x in name.split("x")]).all(1)) for name in names}

        return by_bucket

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_rows"}

    def _read(self, bucket: str, picks: Sequence[Pick], flips: np.ndarray, drops: np.ndarray) -> dict[str, Any]:
        store, samples = self.store, []
        for (shard, row, stray), flip in zip(picks, flips.tolist(), strict=True):
            if len(store.shards[shard].buckets) > 1:
                row = self._rows(shard)[bucket][row]
            samples.append(store.read(shard, row, self._mirrored if flip else self._names, stray))
        members = {name: [sample[at] for _, sample in samples] for at, name in enumerate(self._names)}
        for name in self._empty.keys() & members.keys():
            for at in np.flatnonzero(drops):
                members[name][at] = self._empty[name]
        return {"key": [key for key, _ in samples], **decode_columns(members, store.columns)}

    def _flip_the_rest(self, batch: dict[str, Any], flips: np.ndarray) -> None:
        """What has no stored mirror image."""
        for column in with_role(self._columns, Role.IMAGE):
            batch[column.name][flips] = batch[column.name][flips][..., ::-1]
        for column in with_role(self._columns, Role.RECORD):
            for at in np.flatnonzero(flips):
                _mirror_record(batch[column.name][at])

    def __call__(self, bucket: str, picks: Sequence[Pick], seed: Sequence[int]) -> dict[str, Any]:
        choices, random = self.choices, np.random.default_rng(seed)
        flips, drops = random.random((2, len(picks))) < [[0.5 * choices.flip], [choices.caption_dropout]]
        batch = self._read(bucket, picks, flips, drops)
        restore_padding(batch, self._columns, choices.pad)
        if choices.flip:
            batch["flipped"] = flips
            self._flip_the_rest(batch, flips)
        if choices.caption_dropout:
            batch["dropped"] = drops
        if choices.draw:  # in the manifest's order, so that the draws do not depend on the order of `columns`
            for column in with_role(self.store.columns.values(), Role.LATENT):
                if column.name in batch:
                    mean, std = np.split(batch[column.name].astype(np.float32), 2, 1 + column.axes.index("channel"))
                    batch[column.name] = mean + std * random.standard_normal(mean.shape, np.float32)
        return batch
