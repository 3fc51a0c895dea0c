"""Which shards stand for a large dataset."""

import random

from wdsprep.dataset.reader import Reader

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
