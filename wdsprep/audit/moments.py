"""Which of a clip's frames a preview shows: a few side by side, or one for each step of an animation."""

import math
from dataclasses import dataclass

import numpy as np

from wdsprep.dataset.manifest import Manifest
from wdsprep.records import Clip

IN_A_STRIP = 5
_MOST_STEPS_IN_A_SECOND = 16


def spread_over(clip: Clip) -> list[int]:
    """The first frame, the last, and others at even steps between."""
    return sorted(set(np.linspace(0, clip.frames - 1, IN_A_STRIP).round().astype(int).tolist()))


@dataclass(frozen=True)
class Moments:
    step: float | None = None  # of an animation, in seconds

    @classmethod
    def animating(cls, manifest: Manifest) -> "Moments":
        """A step is a whole number of frames where all clips have one rate, so that motion stays even."""
        rate = (manifest.video or {}).get("fps")
        rate = _MOST_STEPS_IN_A_SECOND if rate in (None, "native") else rate
        return cls(math.ceil(rate / _MOST_STEPS_IN_A_SECOND) / rate)

    def of(self, clip: Clip) -> list[int]:
        if not self.step:
            return spread_over(clip)
        return np.arange(0, clip.frames - 0.5, self.step * clip.fps).round().astype(int).tolist()
