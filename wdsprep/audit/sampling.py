"""Which shards stand for a large dataset, and the numbers in their columns."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from wdsprep.dataset.conditions import number_in
from wdsprep.dataset.reader import Reader
from wdsprep.text import GAPS

_ENOUGH_SAMPLES = 300_000
_MOST_SHARDS, _MOST_REMOTE_SHARDS = 200, 16
_MOST_WITHOUT_AN_INDEX = 4  # each is read whole


def some_shards(reader: Reader, seed: int = 0, most: int = _MOST_SHARDS) -> list[int]:
    """All of them, unless the dataset is large."""
    most = min(most, _MOST_REMOTE_SHARDS if reader.files.is_remote else most, len(reader.shards))
    chosen, samples, without_an_index = [], 0, 0
    for number in random.Random(seed).sample(range(len(reader.shards)), most):
        chosen.append(number)
        samples += reader.shards[number].samples
        without_an_index += not reader.shards[number].index_digest
        if samples >= _ENOUGH_SAMPLES or without_an_index >= _MOST_WITHOUT_AN_INDEX:
            break
    return sorted(chosen)


def as_floats(values: Iterable[Any]) -> np.ndarray:
    """As a condition reads them, with NaN for each that is no number."""
    numbers = (number if number is not None and abs(number) < 1e300 else np.nan for number in map(number_in, values))
    return np.fromiter(numbers, float)


def is_a_quantity(value: Any) -> bool:
    """Or a gap among such. A flag is none, and nor is a name such as 000123."""
    if isinstance(value, str):
        is_padded = value.startswith("0") and value[1:2].isdigit()
        return value.strip().lower() in GAPS or (number_in(value) is not None and not is_padded)
    return value is None or type(value) in (int, float)
