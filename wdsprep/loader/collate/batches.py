"""Reads and collates one batch, with the random choices that training wants."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from wdsprep.dataset.codecs.padding import decode_padded
from wdsprep.dataset.columns import RECORD, Role, with_role
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.shard_reader import RawBatch
from wdsprep.errors import UsageError
from wdsprep.loader.collate.choices import Choices, Draws
from wdsprep.loader.collate.clips import add_timing, cut_in_time
from wdsprep.loader.collate.selection import MemberChoice
from wdsprep.loader.order.passes import Picks

BatchReader = Callable[[str, Picks, Sequence[tuple[str, ...]]], RawBatch]


def _mirror_record(record: dict[str, Any]) -> None:
    """The crop as it lies in the mirrored source, which is what SDXL's conditioning must be told."""
    left, top, right, bottom = record["crop"]
    record["crop"] = [record["width"] - right, top, record["width"] - left, bottom]
    record["crop_top_left"][1] = round(record["crop"][0] * record["size"][0] / max(1, right - left))


def _as_bfloat16(bits: np.ndarray | list[np.ndarray]) -> Any:
    if isinstance(bits, list):
        return list(map(_as_bfloat16, bits))
    return torch.from_numpy(bits).view(torch.bfloat16)


class Collator:
    """Makes the batches of one dataset.

    `names` leads from a column's name in the batch to its stored one, which it keeps until the batch is done.
    `widened` gives the dtype for each column that a mix stores in several.
    """

    def __init__(
        self, reader: Reader, names: Mapping[str, str], choices: Choices, widened: Mapping[str, np.dtype]
    ) -> None:
        self.reader, self._choices, self._widened = reader, choices, widened
        self._choice = MemberChoice(reader, list(names.values()), choices)
        self.stored_names = self._choice.all_names | ({RECORD.name} if choices.tells_timing else set())
        self._in_batch = {stored: name for name, stored in names.items()}
        # NumPy has no bfloat16, so such a column stays as its bits until torch takes it.
        self._as_bits = [x.name for x in self._choice.columns if x.dtype == "bfloat16" and x.name not in widened]
        self._decoded_as = reader.columns | {
            name: dataclasses.replace(reader.columns[name], dtype="uint16") for name in self._as_bits
        }

    def _draw_captions(self, read: BatchReader, bucket: str, picks: Picks, draws: Draws) -> np.ndarray:
        """A missing caption is stored as empty text, so the texts are read first."""
        if not self._choice.captions:
            return np.zeros(len(picks), np.int64)
        _, captions = read(bucket, picks, [self._choice.captions] * len(picks))
        return draws.captions(np.array([[text != b"" for text in texts] for texts in captions]).T)

    def _read(
        self, read: BatchReader, bucket: str, picks: Picks, draws: Draws, lengths: Sequence[int]
    ) -> dict[str, Any]:
        captions = self._draw_captions(read, bucket, picks, draws)
        keys, columns = read(bucket, picks, self._choice.stored_names(captions, draws))
        members = self._choice.as_columns(columns, draws)
        if lengths:
            members = {name: cut_in_time(self.reader.columns[name], own, lengths) for name, own in members.items()}
        batch = {"key": keys, **decode_padded(members, self._decoded_as, self._choices.pad)}
        if self._choices.caption_weights:
            batch["caption_index"] = captions
        if self._choices.tells_timing:
            _, (records,) = read(bucket, picks, [(RECORD.name,)] * len(picks))
            add_timing(batch, self.reader.manifest, list(records), lengths)
        return batch

    def _convert(self, batch: dict[str, Any]) -> None:
        for name, dtype in self._widened.items():
            if isinstance(batch.get(name), list):
                batch[name] = [row.astype(dtype, copy=False) for row in batch[name]]
            elif name in batch:
                batch[name] = batch[name].astype(dtype, copy=False)
        for name in self._as_bits:
            if name in batch:
                batch[name] = _as_bfloat16(batch[name])

    def _flip_the_rest(self, batch: dict[str, Any], flips: np.ndarray) -> None:
        """What has no stored mirror image."""
        for column in with_role(self._choice.columns, Role.IMAGE, Role.WEIGHTS):
            if column.name in batch:
                batch[column.name][flips] = batch[column.name][flips][..., ::-1]
        for column in with_role(self._choice.columns, Role.RECORD):
            for at in np.flatnonzero(flips):
                _mirror_record(batch[column.name][at])

    def _drop_labels(self, batch: dict[str, Any], drops: np.ndarray) -> None:
        no_class = self._choices.num_classes
        for column in with_role(self._choice.columns, Role.LABEL):
            labels = batch[column.name]
            if labels.max() >= no_class:
                raise UsageError(
                    f"{self.reader.url} has the label {labels.max()}, but label_dropout counts on labels below "
                    f"{no_class}; give the number of classes as num_classes"
                )
            labels[drops] = no_class

    def _draw_latents(self, batch: dict[str, Any], draws: Draws) -> None:
        """In the manifest's order, so that the noise does not depend on the order of `columns`."""
        for column in with_role(self.reader.columns.values(), Role.LATENT):
            if column.name in batch and column.settings["content"] == "moments":
                mean, std = np.split(batch[column.name].astype(np.float32), 2, 1 + column.axes.index("channel"))
                batch[column.name] = mean + std * draws.noise(column, mean.shape)

    def __call__(
        self, read: BatchReader, bucket: str, picks: Picks, seed: Sequence[int], lengths: Sequence[int]
    ) -> dict[str, Any]:
        """Each clip is cut to the longest of `lengths` that it has."""
        choices = self._choices
        draws = Draws(choices, len(picks), seed)
        batch = self._read(read, bucket, picks, draws, lengths)
        self._convert(batch)
        if choices.flip:
            batch["flipped"] = draws.flips
            self._flip_the_rest(batch, draws.flips)
        if choices.caption_dropout:
            batch["dropped"] = draws.caption_drops
        if choices.label_dropout:
            self._drop_labels(batch, draws.label_drops())
        if choices.draw:
            self._draw_latents(batch, draws)
        return {self._in_batch.get(name, name): value for name, value in batch.items()}
