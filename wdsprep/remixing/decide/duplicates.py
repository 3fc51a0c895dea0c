"""Finds duplicates with faiss.

Samples are taken from the largest picture down. One is dropped only if it is close to a sample that has stayed, and
the index holds only those. So a chain of small steps never joins different pictures, and a million copies of one
picture cost no more than a million different ones.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from wdsprep.media.images.likeness import HASH_SIDE

NONE = -1  # in place of a twin: the sample stays
Advance = Callable[[int], None]
AreAlike = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from the numbers of some pairs to a mask

_BATCH = 512
_PAIRS_AT_ONCE = 8192

_HASH_BITS = HASH_SIDE**2
_MOST_DIFFERENT_BITS = 20  # copies differ in a few, and different photos in about half
_TABLES, _TABLE_BITS = 3, 32
# A picture with less than this is nearly blank, or a plain ramp. Its hash says too little to tell it from another.
_LEAST_SET_BITS = 104
_LEAST_CONTRAST = 5
_MOST_COLOR_DIFFERENCE = 12  # of 255, in any channel of any cell. Compression moves a cell's mean by a few.
_MOST_VARIANTS = 1000  # of one group are compared with all the rest, which bounds the time

_CELLS_TO_SEARCH = 16
_POINTS_PER_CELL = 40  # to train the index on
_ROUNDING = 1e-6  # so that a cosine of 1 finds equal vectors


class _Search(Protocol):
    def add(self, points: np.ndarray) -> None: ...

    def nearest(self, points: np.ndarray) -> np.ndarray:
        """For each point, the number of the closest one that was added, if it is close enough. Otherwise NONE."""

    def close_pairs(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of one batch: point N is close to `others[limits[N] : limits[N + 1]]`."""


class _Hashes:
    """Multi-index hashing. Each table looks up 32 of the bits, and every way to flip one of them."""

    def __init__(self, faiss: Any) -> None:
        self._faiss = faiss
        self._index = faiss.IndexBinaryMultiHash(_HASH_BITS, _TABLES, _TABLE_BITS)
        self._index.nflip = 1

    def add(self, points: np.ndarray) -> None:
        self._index.add(points)

    def nearest(self, points: np.ndarray) -> np.ndarray:
        distances, numbers = self._index.search(points, 1)
        return np.where(distances[:, 0] <= _MOST_DIFFERENT_BITS, numbers[:, 0], NONE)

    def close_pairs(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        batch = self._faiss.IndexBinaryFlat(_HASH_BITS)
        batch.add(points)
        limits, _, others = batch.range_search(points, _MOST_DIFFERENT_BITS + 1)
        return limits, others


class _Embeddings:
    """An inverted file: k-means cuts the space into cells, and a search looks only into the nearest few."""

    def __init__(self, faiss: Any, vectors: np.ndarray, cosine: float) -> None:
        self._faiss, self._least = faiss, cosine - _ROUNDING
        count, width = vectors.shape
        cells = max(1, min(4 * math.isqrt(count), count // _POINTS_PER_CELL))
        self._index = faiss.index_factory(width, f"IVF{cells},Flat", faiss.METRIC_INNER_PRODUCT)
        self._index.nprobe, self._index.cp.min_points_per_centroid = _CELLS_TO_SEARCH, 1
        examples = np.random.default_rng(0).permutation(count)[: cells * _POINTS_PER_CELL]
        self._index.train(_normalized(vectors[examples]))

    def add(self, points: np.ndarray) -> None:
        self._index.add(points)

    def nearest(self, points: np.ndarray) -> np.ndarray:
        cosines, numbers = self._index.search(points, 1)
        return np.where(cosines[:, 0] > self._least, numbers[:, 0], NONE)

    def close_pairs(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        batch = self._faiss.IndexFlatIP(points.shape[1])
        batch.add(points)
        limits, _, others = batch.range_search(points, self._least)
        return limits, others


def _normalized(vectors: np.ndarray) -> np.ndarray:
    """A vector of zeros stays one, and so is close to nothing."""
    vectors = vectors.astype(np.float32)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


def _bit_order() -> np.ndarray:
    """The slowest waves change least in a copy. They are dealt out to the tables, which take a code's first bits."""
    down, across = np.divmod(np.arange(_HASH_BITS), HASH_SIDE)
    slowest_first = np.roll(np.argsort(down**2 + across**2, kind="stable"), -1)  # the very first is always set
    in_tables = _TABLES * _TABLE_BITS
    return np.concatenate([slowest_first[:in_tables].reshape(-1, _TABLES).T.ravel(), slowest_first[in_tables:]])


def _twins_in_batch(search: _Search, points: np.ndarray) -> np.ndarray:
    limits, others = search.close_pairs(points)
    twins = np.full(len(points), NONE)
    for number in np.flatnonzero(np.diff(limits) > 1).tolist():  # each point is close to itself
        close = others[limits[number] : limits[number + 1]]
        earlier = close[close < number]
        staying = earlier[twins[earlier] == NONE]
        if len(staying):
            twins[number] = staying.min()
    return twins


def _find_twins(
    search: _Search, points_of: Callable[[np.ndarray], np.ndarray], queue: np.ndarray, count: int, advance: Advance
) -> np.ndarray:
    """`queue` holds the numbers of the samples that take part, the most deserving first."""
    twins, stayed, indexed = np.full(count, NONE), np.empty(len(queue), np.int64), 0
    for start in range(0, len(queue), _BATCH):
        samples = queue[start : start + _BATCH]
        advance(len(samples))
        points = points_of(samples)
        nearest = search.nearest(points)
        is_new = nearest == NONE
        twins[samples[~is_new]] = stayed[nearest[~is_new]]
        if not is_new.any():
            continue
        samples, points = samples[is_new], points[is_new]
        nearest = _twins_in_batch(search, points)
        is_new = nearest == NONE
        twins[samples[~is_new]] = samples[nearest[~is_new]]
        search.add(points[is_new])
        stayed[indexed : indexed + is_new.sum()] = samples[is_new]
        indexed += is_new.sum()
    return twins


def _largest_first(samples: np.ndarray, areas: np.ndarray) -> np.ndarray:
    return samples[np.argsort(-areas[samples], kind="stable")]


def equal_files(file_hashes: np.ndarray) -> np.ndarray:
    """For each sample, the number of the first with the same file. NONE for that first one."""
    _, first, groups = np.unique(file_hashes, return_index=True, return_inverse=True)
    twins = first[groups]
    twins[first] = NONE
    return twins


def equal_rows(*arrays: np.ndarray) -> np.ndarray:
    """The same for samples that are equal in all these arrays. Each has a row for each sample."""
    parts = [np.ascontiguousarray(values).view(np.uint8) for values in arrays if values.size]
    rows = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
    return equal_files(rows.view(f"S{rows.shape[1]}")[:, 0])


def or_own(twins: np.ndarray) -> np.ndarray:
    """Each sample's twin, or else its own number."""
    return np.where(twins == NONE, np.arange(len(twins)), twins)


def similar_pictures(
    file_hashes: np.ndarray, phashes: np.ndarray, contrasts: np.ndarray, areas: np.ndarray, advance: Advance
) -> np.ndarray:
    """For each picture, the number of a larger one that looks like it in grey and has no such twin itself, or NONE."""
    import faiss

    order, originals = _bit_order(), equal_files(file_hashes)
    has_detail = (np.bitwise_count(phashes).sum(1, np.int16) >= _LEAST_SET_BITS) & (contrasts >= _LEAST_CONTRAST)
    queue = _largest_first(np.flatnonzero(has_detail & (originals == NONE)), areas)
    advance(len(areas) - len(queue))

    def codes(samples: np.ndarray) -> np.ndarray:
        return np.packbits(np.unpackbits(phashes[samples], axis=1).take(order, axis=1), axis=1)

    twins = _find_twins(_Hashes(faiss), codes, queue, len(areas), advance)
    repeats = np.flatnonzero(originals != NONE)
    their_twins = twins[originals[repeats]]  # a file's first sample may itself have given way to a larger picture
    twins[repeats] = np.where(their_twins == NONE, originals[repeats], their_twins)
    return twins


def similar_embeddings(vectors: np.ndarray, cosine: float, areas: np.ndarray, advance: Advance) -> np.ndarray:
    """For each sample, the number of the one that stays in its place, or NONE."""
    import faiss

    queue = _largest_first(np.arange(len(areas)), areas)
    search = _Embeddings(faiss, vectors, cosine)
    return _find_twins(search, lambda samples: _normalized(vectors[samples]), queue, len(areas), advance)


def by_looks(files: np.ndarray, phashes: np.ndarray, colors: np.ndarray, has_colors: np.ndarray) -> AreAlike:
    """The arrays may have an axis for a sample's pictures, which must then all be alike.

    Each picture has two grids of colours, of which one must agree.
    """

    def are_alike(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
        bits = np.bitwise_count(phashes[ones] ^ phashes[others]).sum(-1)
        levels = np.abs(colors[ones].astype(np.int16) - colors[others]).max(-1).min(-1)
        levels *= has_colors[ones] & has_colors[others]
        is_close = (bits <= _MOST_DIFFERENT_BITS) & (levels <= _MOST_COLOR_DIFFERENCE)
        return (is_close | (files[ones] == files[others])).reshape(len(ones), -1).all(axis=1)

    return are_alike


def by_cosine(vectors: np.ndarray, cosine: float) -> AreAlike:
    def are_alike(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
        return np.vecdot(_normalized(vectors[ones]), _normalized(vectors[others])) > cosine - _ROUNDING

    return are_alike


def as_clips(are_alike: AreAlike, files: np.ndarray, shown: np.ndarray, ends: np.ndarray | None) -> AreAlike:
    """For samples of a video dataset, of which `are_alike` has seen only one frame.

    Two stretches of one file are never duplicates. With `ends`, their first and last frames must look alike too.
    """

    def are_one_clip(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
        may_be = (files[ones] != files[others]) | (shown[ones] == shown[others])
        if ends is not None:
            may_be &= np.bitwise_count(ends[ones] ^ ends[others]).sum(-1).max(-1) <= _MOST_DIFFERENT_BITS
        return may_be & are_alike(ones, others)

    return are_one_clip


def within_groups(groups: np.ndarray, areas: np.ndarray, are_alike: AreAlike) -> np.ndarray:
    """For each sample, the number of the one of its group that stays in its place, or NONE.

    In each round, the largest that is left of each group stays, and those that are like it go.
    """
    twins, waiting = np.full(len(groups), NONE), np.lexsort((-areas, groups))
    for _ in range(_MOST_VARIANTS):
        stays = np.diff(groups[waiting], prepend=-1) != 0
        largest, waiting = waiting[stays][np.cumsum(stays) - 1][~stays], waiting[~stays]
        if not len(waiting):
            break
        runs = (slice(start, start + _PAIRS_AT_ONCE) for start in range(0, len(waiting), _PAIRS_AT_ONCE))
        goes = np.concatenate([are_alike(waiting[run], largest[run]) for run in runs])
        twins[waiting[goes]], waiting = largest[goes], waiting[~goes]
    return twins
