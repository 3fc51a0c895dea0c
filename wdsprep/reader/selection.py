"""Which stored member fills which column of a batch, sample by sample."""

from collections.abc import Sequence

import numpy as np

from wdsprep.errors import UsageError
from wdsprep.format.arrays import to_npy
from wdsprep.format.columns import Column, Role, main_latent, with_role
from wdsprep.reader.choices import Choices, Draws
from wdsprep.reader.members import with_ranges
from wdsprep.reader.padding import with_masks
from wdsprep.reader.store import Store


def _check(store: Store, columns: Sequence[Column], choices: Choices) -> None:
    url, latent = store.files.url, main_latent(columns)
    if choices.draw and not (latent and latent.settings["content"] == "moments"):
        raise UsageError(f"draw=True needs the column latent, encoded with vae.latent=moments; {url} was not")
    if choices.flip and not store.manifest.recipe["image"]["flip"]:
        raise UsageError(f"flip=True needs a dataset that was encoded with image.flip=true; {url} was not")
    if choices.caption_dropout and all(column.caption is None for column in columns):
        raise UsageError("caption_dropout needs a caption or a text encoding among the columns")
    if choices.label_dropout and not with_role(columns, Role.LABEL):
        raise UsageError("label_dropout needs the labels, cls, among the columns")
    if choices.label_dropout and not choices.num_classes:
        raise UsageError(f"{url} has labels but no class names, so label_dropout needs their number; give num_classes")


class Selection:
    """The only place where a batch's columns are chosen, swapped for others and named.

    `columns` are the batch's. For each sample, `stored_names` says which member to read in each one's place, and
    `as_columns` files what was read under the batch's names.
    """

    def __init__(self, store: Store, names: list[str], choices: Choices) -> None:
        self.columns = [store.columns[name] for name in with_masks(names, store.columns)]
        _check(store, self.columns, choices)
        if choices.flip:  # each is then drawn in place of the column that it mirrors
            self.columns = [column for column in self.columns if not column.mirrors]
        self._names = with_ranges([column.name for column in self.columns], store.columns)
        mirror_of = {column.mirrors: name for name, column in store.columns.items()}
        self._mirrored = [mirror_of.get(name, name) for name in self._names]
        self._empty: dict[str, bytes] = {}  # the members of a sample whose caption is dropped
        if choices.caption_dropout:
            self._empty = {column.name: b"" for column in with_role(self.columns, Role.CAPTION)}
            self._empty |= {name: to_npy(array) for name, array in store.empty_caption().items()}

    def stored_names(self, draws: Draws) -> list[list[str]]:
        return [self._mirrored if flip else self._names for flip in draws.flips.tolist()]

    def as_columns(self, samples: Sequence[Sequence[bytes]], draws: Draws) -> dict[str, list[bytes]]:
        members = {name: [sample[at] for sample in samples] for at, name in enumerate(self._names)}
        for name in self._empty.keys() & members.keys():
            for at in np.flatnonzero(draws.caption_drops):
                members[name][at] = self._empty[name]
        return members
