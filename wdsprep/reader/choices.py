"""What the user asks of each batch, and the random draws that decide it for each sample."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wdsprep.errors import UsageError

_LABEL_STREAM = 1


@dataclass(frozen=True)
class Choices:
    draw: bool
    flip: bool
    caption_dropout: float
    label_dropout: float
    num_classes: int  # also the label of a sample whose own is dropped; 0 if it is not known
    pad: str

    def __post_init__(self) -> None:
        if not 0 <= self.caption_dropout <= 1 or self.pad not in ("max_length", "longest"):
            raise UsageError('caption_dropout must lie between 0 and 1, and pad be "max_length" or "longest"')
        if not 0 <= self.label_dropout <= 1:
            raise UsageError(f"label_dropout must lie between 0 and 1, and is {self.label_dropout}")


class Draws:
    """Every random choice for the samples of one batch. They depend only on the batch's seed.

    Flips, caption drops and noise come from one stream, in that order, and saved states rely on it. Any other draw
    takes a stream of its own, with a number above 0, so that asking for it changes nothing else in the batch.
    """

    def __init__(self, choices: Choices, count: int, seed: Sequence[int]) -> None:
        self._choices, self._count, self._seed = choices, count, seed
        self._main = np.random.default_rng(seed)
        chances = [[0.5 * choices.flip], [choices.caption_dropout]]
        self.flips, self.caption_drops = self._main.random((2, count)) < chances

    def _uniform(self, stream: int) -> np.ndarray:
        """A number from 0 to 1 for each sample."""
        return np.random.default_rng([*self._seed, stream]).random(self._count)

    def label_drops(self) -> np.ndarray:
        return self._uniform(_LABEL_STREAM) < self._choices.label_dropout

    def noise(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._main.standard_normal(shape, np.float32)
