"""Reads and collates one batch, with the random choices that training wants."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from wdsprep.errors import UsageError
from wdsprep.format.columns import Role, with_role
from wdsprep.reader.choices import Choices, Draws
from wdsprep.reader.members import decode_columns
from wdsprep.reader.order import Pick
from wdsprep.reader.padding import restore_padding
from wdsprep.reader.selection import Selection
from wdsprep.reader.store import RawSample, Store

BatchReader = Callable[[str, Sequence[Pick], Sequence[Sequence[str]]], list[RawSample]]


def _mirror_record(record: dict[str, Any]) -> None:
    """The crop as it lies in the mirrored source, which is what SDXL's conditioning must be told."""
    left, top, right, bottom = record["crop"]
    record["crop"] = [record["width"] - right, top, record["width"] - left, bottom]
    record["crop_top_left"][1] = round(record["crop"][0] * record["size"][0] / max(1, right - left))


class Collator:
    """Makes the batches of one dataset. `widened` gives the dtype for each column that a mix stores in several."""

    def __init__(self, store: Store, names: list[str], choices: Choices, widened: Mapping[str, np.dtype]) -> None:
        self.store, self._choices, self._widened = store, choices, widened
        self._selection = Selection(store, names, choices)

    def _read(self, read: BatchReader, bucket: str, picks: Sequence[Pick], draws: Draws) -> dict[str, Any]:
        samples = read(bucket, picks, self._selection.stored_names(draws))
        members = self._selection.as_columns([members for _, members in samples], draws)
        return {"key": [key for key, _ in samples], **decode_columns(members, self.store.columns)}

    def _widen(self, batch: dict[str, Any]) -> None:
        for name, dtype in self._widened.items():
            if isinstance(batch.get(name), list):
                batch[name] = [row.astype(dtype, copy=False) for row in batch[name]]
            elif name in batch:
                batch[name] = batch[name].astype(dtype, copy=False)

    def _flip_the_rest(self, batch: dict[str, Any], flips: np.ndarray) -> None:
        """What has no stored mirror image."""
        for column in with_role(self._selection.columns, Role.IMAGE):
            batch[column.name][flips] = batch[column.name][flips][..., ::-1]
        for column in with_role(self._selection.columns, Role.RECORD):
            for at in np.flatnonzero(flips):
                _mirror_record(batch[column.name][at])

    def _drop_labels(self, batch: dict[str, Any], drops: np.ndarray) -> None:
        no_class = self._choices.num_classes
        for column in with_role(self._selection.columns, Role.LABEL):
            labels = batch[column.name]
            if labels.max() >= no_class:
                raise UsageError(
                    f"{self.store.files.url} has the label {labels.max()}, but label_dropout counts on labels below "
                    f"{no_class}; give the number of classes as num_classes"
                )
            labels[drops] = no_class

    def _draw_latents(self, batch: dict[str, Any], draws: Draws) -> None:
        """In the manifest's order, so that the noise does not depend on the order of `columns`."""
        for column in with_role(self.store.columns.values(), Role.LATENT):
            if column.name in batch:
                mean, std = np.split(batch[column.name].astype(np.float32), 2, 1 + column.axes.index("channel"))
                batch[column.name] = mean + std * draws.noise(mean.shape)

    def __call__(self, read: BatchReader, bucket: str, picks: Sequence[Pick], seed: Sequence[int]) -> dict[str, Any]:
        choices = self._choices
        draws = Draws(choices, len(picks), seed)
        batch = self._read(read, bucket, picks, draws)
        self._widen(batch)
        restore_padding(batch, self._selection.columns, choices.pad)
        if choices.flip:
            batch["flipped"] = draws.flips
            self._flip_the_rest(batch, draws.flips)
        if choices.caption_dropout:
            batch["dropped"] = draws.caption_drops
        if choices.label_dropout:
            self._drop_labels(batch, draws.label_drops())
        if choices.draw:
            self._draw_latents(batch, draws)
        return batch
