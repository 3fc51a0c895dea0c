"""`--split`: a sample's side follows from its lot: a number that the picture's identity gives."""

from collections.abc import Mapping

import numpy as np

from wdsprep.remixing.request import is_share


def _lowest(lots: np.ndarray, count: int) -> np.ndarray:
    """The lowest lots that have `count` samples together. A picture with too many to fit is passed over."""
    values, sizes = np.unique(lots, return_counts=True)
    whole = int(np.searchsorted(np.cumsum(sizes), count, side="right"))
    is_chosen, room = np.arange(len(values)) < whole, count - int(sizes[:whole].sum())
    while room:
        fitting = np.flatnonzero(~is_chosen & (sizes <= room))
        if not len(fitting):
            break
        is_chosen[fitting[0]] = True
        room -= int(sizes[fitting[0]])
    return values[is_chosen]


def choose_sides(lots: np.ndarray, split: Mapping[str, float]) -> np.ndarray:
    """Each sample's side: 0 for train, and from 1 on those of `split`.

    A share is a fixed band of the lots, so no other sample has a say. Counts are taken from what is left.
    """
    sides, shares = np.zeros(len(lots), np.int16), 0.0
    for side, size in enumerate(split.values(), 1):
        if is_share(size):
            shares += size
            sides[(sides == 0) & (lots < np.uint64(int(shares * 2**64)))] = side
    for side, size in enumerate(split.values(), 1):
        if not is_share(size):
            sides[np.isin(lots, _lowest(lots[sides == 0], int(size)))] = side
    return sides
