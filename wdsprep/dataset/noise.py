"""The noise with which a stored latent is drawn from the VAE's output."""

import zlib
from collections.abc import Sequence

import numpy as np

from wdsprep.records import MAIN


def latent_noise(seed: Sequence[int], view: str, is_mirrored: bool, shape: tuple[int, ...]) -> np.ndarray:
    """`seed` is the recipe's, and then the sample's."""
    stream = [int(is_mirrored)]
    if view != MAIN:  # two views of one sample must not share their noise
        stream.append(zlib.crc32(view.encode()))
    return np.random.default_rng([*seed, *stream]).standard_normal(shape, np.float32)
