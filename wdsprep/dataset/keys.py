"""A sample's KEY, and the random numbers that follow from it.

A KEY is made from what the sample is, and not from where it is stored. So it never names another sample, and it
survives every change to the dataset.
"""

import hashlib
import itertools
import json
from collections.abc import Callable

from wdsprep.dataset.migrations import places

_DIGITS = 24  # among ten billion samples, two share a KEY by chance less than once in a billion datasets


def _hashed(*parts: str | int) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:_DIGITS]


def base_name(source: str) -> str:
    """What stays of a source's name when it is moved to another folder or server."""
    return source.rstrip("/").rpartition("/")[2]


def of_sample(source: str, namesake: int, name: str, repeat: int, sha256: str) -> str:
    """The KEY of the sample `name`, whose main file has this digest.

    `namesake` counts the dataset's earlier sources of the same base name, and `repeat` this source's earlier samples
    of the same name.
    """
    key = _hashed(base_name(source), name, repeat, sha256)
    return _hashed(key, "source", namesake) if namesake else key


def distinct(key: str, number: int) -> str:
    """For a further sample that a merge meets with this KEY. Each such sample has a `number` of its own."""
    return _hashed(key, "merged", number)


def unused(key: str, shard_digest: str, is_taken: Callable[[str], bool]) -> str:
    """A `distinct` KEY that is free. Two pictures may share a place, so there the sample's shard tells them apart."""
    numbers = itertools.count(int(shard_digest[:12], 16) if places.place_of(key) else 1)
    return next(new for new in (distinct(key, number) for number in numbers) if not is_taken(new))


def seed_of(key: str) -> tuple[int, int]:
    """With the recipe's seed, it decides a sample's random crop and its noise."""
    half = _DIGITS // 2
    return places.place_of(key) or (int(key[:half], 16), int(key[half:], 16))
