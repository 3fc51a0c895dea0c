"""What the user asks of each batch, and the random draws that decide it for each sample."""

import math
import numbers
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from wdsprep.dataset.columns import Column
from wdsprep.errors import UsageError
from wdsprep.loader.arguments import check_chance
from wdsprep.records import MAIN

_LABEL_STREAM, _CAPTION_STREAM, _VIEW_STREAM = 1, 2, 3


def parse_caption_weights(given: Iterable[float] | None) -> tuple[float, ...]:
    """Empty if no caption is to be drawn."""
    if given is None:
        return ()
    weights = []
    if isinstance(given, Iterable) and not isinstance(given, Mapping):
        weights = list(given)
    are_numbers = all(isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf for weight in weights)
    if not (are_numbers and any(weights)):
        raise UsageError(
            f"caption_weights is a list with a number for each caption, such as [0.3, 0.7]; none may be negative, "
            f"and one must be above 0. It is {given!r}"
        )
    return tuple(float(weight) / float(max(weights)) for weight in weights)


@dataclass(frozen=True)
class Choices:
    draw: bool
    flip: bool
    caption_dropout: float
    label_dropout: float
    num_classes: int  # also the label of a sample whose own is dropped; 0 if it is not known
    pad: str
    view: str | None  # whose latents come as `latent`
    caption_weights: tuple[float, ...]
    tells_timing: bool = False  # a batch has each sample's `frames` and `fps`

    def __post_init__(self) -> None:
        check_chance("caption_dropout", self.caption_dropout)
        check_chance("label_dropout", self.label_dropout)
        if self.pad not in ("max_length", "longest"):
            raise UsageError(f'pad must be "max_length" or "longest", and is {self.pad!r}')


class Draws:
    """Every random choice for the samples of one batch. They depend only on the batch's seed.

    Flips, caption drops and the main view's noise come from one stream, in that order, and saved states rely on it.
    Any other draw takes a stream of its own, with a number above 0, so that asking for it changes nothing else.
    """

    def __init__(self, choices: Choices, count: int, seed: Sequence[int]) -> None:
        self._choices, self._count, self._seed = choices, count, seed
        self.flips = self.caption_drops = np.zeros(count, bool)
        if choices.flip or choices.caption_dropout or choices.draw:  # a generator costs as much as ten samples
            self._main = np.random.default_rng(seed)
            chances = [[0.5 * choices.flip], [choices.caption_dropout]]
            self.flips, self.caption_drops = self._main.random((2, count)) < chances

    def _uniform(self, stream: int) -> np.ndarray:
        """A number from 0 to 1 for each sample."""
        return np.random.default_rng([*self._seed, stream]).random(self._count)

    def label_drops(self) -> np.ndarray:
        return self._uniform(_LABEL_STREAM) < self._choices.label_dropout

    def captions(self, is_present: np.ndarray) -> np.ndarray:
        """Each sample's caption, among those that it has. `is_present` is `[sample, caption]`.

        If all that it has have the weight 0, they are equally likely. With none, it gets the first, which is empty.
        """
        weights = is_present * np.array(self._choices.caption_weights[: is_present.shape[1]])
        has_no_weight = ~weights.any(1)
        weights[has_no_weight] = is_present[has_no_weight]
        bounds = weights.cumsum(1)
        points = self._uniform(_CAPTION_STREAM) * bounds[:, -1]
        return (points[:, None] < bounds).argmax(1)

    def noise(self, latent: Column, shape: tuple[int, ...]) -> np.ndarray:
        """Each view has its own, whichever others are read."""
        if latent.view == MAIN:
            return self._main.standard_normal(shape, np.float32)
        own = np.random.default_rng([*self._seed, _VIEW_STREAM, zlib.crc32(latent.name.encode())])
        return own.standard_normal(shape, np.float32)
