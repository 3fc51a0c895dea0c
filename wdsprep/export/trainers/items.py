"""A sample as a trainer's items. An item has one size and one caption, so a sample may give several."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsprep.dataset.codecs.members import decode_sample, with_ranges
from wdsprep.dataset.columns import RECORD, REPEATS, Column, Role, numbered, with_role
from wdsprep.dataset.keys import seed_of
from wdsprep.dataset.noise import latent_noise
from wdsprep.errors import UsageError
from wdsprep.export.feed import Feed
from wdsprep.export.trainers.demands import Chosen, Demands
from wdsprep.records import Size, frames_in, shape_in

Values = Mapping[str, Any]  # a sample's, by column


@dataclass(frozen=True)
class Item:
    stem: str  # of its files' names
    view: str
    size: Size
    frames: int
    original_size: Size
    repeats: int
    caption: str
    text: Mapping[str, np.ndarray]  # by the name of the first caption's column
    latent: np.ndarray  # float32 [C, h, w] or [C, T, h, w], like the next three
    mirrored: np.ndarray | None  # for a trainer that flips by itself
    controls: list[np.ndarray]
    first_latent: np.ndarray | None  # for image-to-video, like the next
    first_hidden: np.ndarray | None
    weights: np.ndarray | None  # [1, h, w]


class Items:
    """Every sample gives equally many, however many captions it has, so that all are trained on equally."""

    def __init__(self, feed: Feed, chosen: Chosen, demands: Demands) -> None:
        self._feed, self._chosen, self._demands = feed, chosen, demands
        columns = feed.reader.columns
        self._twins = {column.mirrors: column.name for column in columns.values() if column.mirrors}
        self._captions = [column.name for column in with_role(columns.values(), Role.CAPTION)]
        self._numbers = range(max(1, len(self._captions)))

        others = *chosen.controls, chosen.weights, chosen.first_latent, chosen.first_hidden
        pictures = [x.name for x in (chosen.sizes[0], *others) if x]
        text = [numbered(column.name, number) for column in chosen.text for number in self._numbers]
        self._needed = [name for name in self._with_twins([*pictures, *text]) if not columns[name].optional]
        wanted = self._with_twins([*pictures, *text, *(column.name for column in chosen.sizes)])
        self._names = with_ranges([*wanted, *self._captions, RECORD.name], columns)
        self.left_out = 0

    def _with_twins(self, names: list[str]) -> list[str]:
        return [*names, *(self._twins[name] for name in names if name in self._twins)]

    def _flips(self, latent: Column) -> list[bool]:
        """Which items it gives."""
        return [False, True] if latent.name in self._twins and not self._demands.flips_itself else [False]

    @property
    def for_each_sample(self) -> int:
        return len(self._numbers) * sum(len(self._flips(latent)) for latent in self._chosen.sizes)

    def _stored(self, values: Values, name: str, flip: bool) -> np.ndarray:
        return values[self._twins.get(name, name) if flip else name]

    def _latent(self, values: Values, key: str, column: Column, flip: bool) -> np.ndarray:
        latent, settings = self._stored(values, column.name, flip).astype(np.float32), column.settings
        if settings["content"] == "moments":
            latent, deviation = np.split(latent, 2)
            if self._demands.content == "sample":
                seed = self._feed.manifest.recipe["seed"], *seed_of(values[RECORD.name].get("first_key", key))
                is_mirrored = flip and column.name in self._twins
                latent = latent + deviation * latent_noise(seed, str(column.view), is_mirrored, latent.shape)
        if self._demands.is_raw:
            shift, scale = (np.array(settings["normalization"][x], np.float32) for x in ("shift", "scale"))
            latent = (latent.T / scale + shift).T  # with the channels last
        return latent

    def _caption_for_each_place(self, values: Values) -> Iterator[tuple[int, str]]:
        """The captions that a sample has take the places of those that it lacks."""
        present = [(number, values[name]) for number, name in enumerate(self._captions) if values[name]]
        return itertools.islice(itertools.cycle(present or [(0, "")]), len(self._numbers))

    def _of_picture(self, key: str, values: Values, column: Column, flip: bool) -> Iterator[Item]:
        chosen, record = self._chosen, values[RECORD.name]
        latent, stride = self._latent(values, key, column, flip), column.settings["stride"]
        has_mirrored = self._demands.flips_itself and column.name in self._twins
        mirrored = self._latent(values, key, column, flip=True) if has_mirrored else None
        controls = [self._latent(values, key, control, flip) for control in chosen.controls if control.name in values]
        first_latent = self._latent(values, key, chosen.first_latent, flip) if chosen.first_latent else None
        first_hidden = self._stored(values, chosen.first_hidden.name, flip) if chosen.first_hidden else None
        for place, (number, caption) in enumerate(self._caption_for_each_place(values)):
            yield Item(
                stem=key + (f"-{place}" if place else "") + ("-flip" if flip else ""),
                view=str(column.view),
                size=(latent.shape[-1] * stride, latent.shape[-2] * stride),
                frames=frames_in(shape_in(record)),
                original_size=(int(record["width"]), int(record["height"])),
                repeats=int(record.get(REPEATS, 1)),
                caption=caption,
                text={x.name: self._stored(values, numbered(x.name, number), flip) for x in chosen.text},
                latent=latent,
                mirrored=mirrored,
                controls=controls,
                first_latent=first_latent,
                first_hidden=first_hidden,
                weights=values[chosen.weights.name] if chosen.weights else None,
            )

    def _of_sample(self, key: str, members: Mapping[str, bytes]) -> list[Item]:
        if not re.fullmatch(r"\w+", key):
            raise UsageError(f"{self._feed.reader.url} has the KEY {key!r}, which cannot name a file")
        present = {name: member for name, member in members.items() if member or name in self._captions}
        values = decode_sample(present, self._feed.reader.columns)
        pictures = [(column, flip) for column in self._chosen.sizes for flip in self._flips(column)]
        return [
            x for column, flip in pictures if column.name in values for x in self._of_picture(key, values, column, flip)
        ]

    def by_sample(self) -> Iterator[list[Item]]:
        """A sample that has no value in a column that the trainer needs is left out, and counted."""
        for key, stored in self._feed.reader.scan(self._names):
            members = dict(zip(self._names, stored, strict=True))
            if all(members[name] for name in self._needed):
                yield self._of_sample(key, members)
            else:
                self.left_out += 1
            self._feed.advance(1)
