"""The noise with which a stored latent is drawn from the VAE's output."""

import zlib
from collections.abc import Sequence

import numpy as np

from wdsprep.records import MAIN


def latent_noise(seed: Sequence[int], view: str, is_mirrored: bool, shape: tuple[int, ...]) -> np.ndarray:
    """`seed` is the recipe's, and then the sample's. `shape` is [C, h, w] or [C, T, h, w].

    A clip's is drawn frame by frame, so that it begins with a shorter clip's, and with a still's.
    """
    stream = [int(is_mirrored)]
    if view != MAIN:  # two views of one sample must not share their noise
        stream.append(zlib.crc32(view.encode()))
    generator = np.random.default_rng([*seed, *stream])
    if len(shape) == 3:
        return generator.standard_normal(shape, np.float32)
    channels, frames, *grid = shape
    return np.ascontiguousarray(generator.standard_normal((frames, channels, *grid), np.float32).swapaxes(0, 1))
