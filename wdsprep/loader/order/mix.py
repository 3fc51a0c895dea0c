"""Which dataset gives which batch of an epoch. A single dataset is a mix of one.

Each dataset has a quota of batches. They are spread evenly over the epoch, so that every rank's run of batches has
the right shares, and then shuffled within short blocks, so that the ranks do not all read one dataset at one step.
"""

import functools
import math
import numbers
import os
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from wdsprep.errors import UsageError
from wdsprep.loader.order.passes import permutation

Location = str | os.PathLike[str]
Locations = Location | Sequence[Location] | Mapping[Any, float]

_BLOCK = 64


def is_mix(path: Locations) -> bool:
    return not isinstance(path, str | os.PathLike)


def parse_mix(path: Locations) -> tuple[list[Location], list[Fraction] | None]:
    """The datasets and, if they have weights, each one's share."""
    if isinstance(path, str | os.PathLike):
        return [path], None
    if not isinstance(path, Sequence | Mapping) or not all(isinstance(each, str | os.PathLike) for each in path):
        raise UsageError("the Loader takes a path, a list of paths, or a dict from paths to weights")
    if not path:
        raise UsageError("the mix is empty; name at least one dataset")
    if not isinstance(path, Mapping):
        return list(path), None
    return list(path), as_shares(path.values(), "dataset")


def as_shares(weights: Collection[Any], what: str) -> list[Fraction]:
    for weight in weights:
        if not isinstance(weight, numbers.Real) or not 0 < float(weight) < math.inf:
            raise UsageError(f"a weight must be a number above 0, not {weight!r}; to leave a {what} out, remove it")
    exact = [Fraction(str(float(weight))) for weight in weights]  # as written, so 0.3 is three times 0.1
    return [weight / sum(exact) for weight in exact]


def epoch_length(passes: Sequence[int | Fraction], shares: Sequence[Fraction]) -> Fraction:
    """The fewest batches that have those shares and hold a pass over each dataset."""
    total = max(batches / share for batches, share in zip(passes, shares, strict=True))
    if total > 2**62:
        raise UsageError("a weight is so small that the epoch would never end; raise it, or remove that dataset")
    return total


def quotas(passes: Sequence[int], shares: Sequence[Fraction] | None) -> list[int]:
    """How many batches each dataset gives in an epoch."""
    if shares is None:
        return list(passes)
    total = epoch_length(passes, shares)
    return [round(total * share) for share in shares]


def _even_counts(quotas: Sequence[int], number: int) -> list[int]:
    """Splits the first `number` batches among the datasets. From one number to the next, one count grows by 1."""
    counts, total = [], sum(quotas)
    for quota in quotas:
        count = number * quota // max(total, 1)
        counts.append(count)
        number, total = number - count, total - quota
    return counts


@functools.lru_cache(16)
def _datasets_in(block: int, quotas: tuple[int, ...], seed: tuple[int, ...] | None) -> list[int]:
    bounds = range(block * _BLOCK, min((block + 1) * _BLOCK, sum(quotas)) + 1)
    datasets = np.diff([_even_counts(quotas, number) for number in bounds], axis=0).argmax(1)
    if seed is not None:
        datasets = datasets[permutation(len(datasets), [*seed, block])]
    return datasets.tolist()


class Mix:
    """One epoch's sequence of datasets. Only a seed shuffles."""

    def __init__(self, quotas: Sequence[int], seed: tuple[int, ...] | None) -> None:
        self._quotas, self._seed = tuple(quotas), seed

    def dataset_of(self, number: int) -> int:
        if len(self._quotas) == 1:
            return 0
        block, within = divmod(number, _BLOCK)
        return _datasets_in(block, self._quotas, self._seed)[within]

    def given_before(self, number: int, dataset: int) -> int:
        """How many of the epoch's first `number` batches come from that dataset."""
        if len(self._quotas) == 1:
            return number
        block, within = divmod(number, _BLOCK)
        given = _even_counts(self._quotas, block * _BLOCK)[dataset]
        if within:
            given += _datasets_in(block, self._quotas, self._seed)[:within].count(dataset)
        return given
