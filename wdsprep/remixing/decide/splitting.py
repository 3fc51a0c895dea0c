"""`--split`: a sample's side follows from its lot: a number that a picture's identity or a field's value gives."""

from collections.abc import Mapping

import numpy as np

from wdsprep.dataset.identity import FileViews
from wdsprep.dataset.layout import TRAIN
from wdsprep.errors import UsageError
from wdsprep.remixing.decide.selection import places_among
from wdsprep.remixing.request import MAIN_FILE, Request, is_share

_LOT_OF_TRAIN = np.iinfo(np.uint64).max
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # taking the lowest lot of a group would favour the sides that are held out


def _shared(lots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lots that occur several times, sorted, and the order in which they have a say."""
    in_order = np.sort(lots[lots != 0])
    shared, counts = np.unique(in_order[1:][in_order[1:] == in_order[:-1]], return_counts=True)
    return shared, np.lexsort((shared * _SCRAMBLE, -counts, ~np.isin(shared, lots[:, 0])))


def _lowest_linked(links: np.ndarray, count: int) -> np.ndarray:
    """Each row links some of the numbers below `count`. Gives the lowest that any chain of rows leads it to."""
    lowest = np.arange(count)
    while (links != links[:, :1]).any():
        np.minimum.at(lowest, links, links.min(axis=1, keepdims=True))
        while (lowest != (further := lowest[lowest])).any():
            lowest = further
        links = lowest[links]
    return links[:, 0]


def common_lots(lots: np.ndarray) -> np.ndarray:
    """One lot for each sample, from a row of them in which 0 stands for none.

    A sample that shares none has its first. Samples that share any, also by way of others, all get the one that most of
    them share, so that they seldom change sides when the set grows. More than half of the set can only go to train.
    """
    common = lots[:, 0]
    if lots.shape[1] == 1:
        return common
    shared, order = _shared(lots)
    rank = np.append(np.argsort(order), len(shared))  # the last is for a lot that is not shared
    links = rank[places_among(shared, lots)]
    first = links.min(axis=1, keepdims=True)
    is_linked = first[:, 0] < len(shared)
    groups = _lowest_linked(np.where(links < len(shared), links, first)[is_linked], len(shared))
    common = common.copy()
    common[is_linked] = np.where(np.bincount(groups)[groups] > len(lots) / 2, _LOT_OF_TRAIN, shared[order][groups])
    return common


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


def check_sides(sides: np.ndarray, lots: np.ndarray, request: Request, views: FileViews) -> None:
    """Raises UsageError if one is empty."""
    for side in (side for number, side in enumerate([TRAIN, *request.split]) if number not in sides):
        fix, largest = "make the others smaller", np.unique(lots, return_counts=True)[1].max()
        if side in request.split:
            fix = "give a larger share, or a count" if is_share(request.split[side]) else "give a larger count"
        if largest > 1:
            shared = " or ".join(filter(None, ["a picture", request.split_by]))
            fix += f". Samples that share {shared} stay together, and the largest such group has {largest:,}"
        if largest > len(lots) / 2 and len(views.pictures) > 1 and not request.split_by:
            fix += f". If they share only a fixed reference, add --split-by {MAIN_FILE} to go by the main pictures"
        raise UsageError(f"--split: none of the {len(lots):,} samples would go to {side}; {fix}")
