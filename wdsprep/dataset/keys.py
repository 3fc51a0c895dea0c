"""A sample's KEY, and the random numbers that follow from it.

A KEY is made from what the sample is, and not from where it is stored. So it never names another sample, and it
survives every change to the dataset.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

from wdsprep.dataset.migrations import places
from wdsprep.records import Clip, Sample, Skip
from wdsprep.storage.addresses import fingerprint
from wdsprep.text import storable

Number = Any  # an int, or a NumPy array of them
_DIGITS = 24  # among ten billion samples, two share a KEY by chance less than once in a billion datasets


def _hashed(*parts: str | int) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:_DIGITS]


def base_name(source: str) -> str:
    """What stays of a source's name when it is moved to another folder or server."""
    return source.rstrip("/").rpartition("/")[2]


def name_of_url(url: str) -> str:
    """A row's name stays when others come and go. It begins with the file's name, so that a person can find it."""
    stem = re.split("[?#]", url)[0].rpartition("/")[2].partition(".")[0]
    return f"{re.sub('[^A-Za-z0-9_-]', '_', stem[:40])}-{fingerprint(url)}".lstrip("-")


def of_sample(source: str, namesake: int, name: str, repeat: int, sha256: str) -> str:
    """The KEY of the sample `name`, whose main file has this digest.

    `namesake` counts the dataset's earlier sources of the same base name, and `repeat` this source's earlier samples
    of the same name.
    """
    key = _hashed(base_name(source), name, repeat, sha256)
    return _hashed(key, "source", namesake) if namesake else key


def of_clip(row_key: str, clip: Clip, repeat: int) -> str:
    """`row_key` is what `of_sample` gives for its video. `repeat` counts that row's earlier clips that are equal."""
    return _hashed(row_key, round(clip.start * 1e6), clip.frames, round(clip.fps * 1e6), repeat)


def with_repeats(rows: Iterable[Sample | Skip]) -> Iterator[tuple[Sample | Skip, int]]:
    """All that a unit gives, each with the `repeat` that `of_sample` takes."""
    named = Counter[str]()
    for row in rows:
        name = storable(row.key)
        yield row, named[name] + (row.occurrences if isinstance(row, Sample) else 0)
        named[name] += 1


def distinct(key: str, number: int) -> str:
    """For a further sample that a merge meets with this KEY. Each such sample has a `number` of its own."""
    return _hashed(key, "merged", number)


def first_number(record: bytes) -> int:
    """The number to try first for a sample with this record. A count would give two merges' samples the same KEY."""
    return 1 + xxhash.xxh32_intdigest(record) // 2


def next_number(tried: Number, first: Number) -> Number:
    """The number to try next, for one sample or for arrays of them. `tried` is 0 while it still has its own KEY."""
    return (tried == 0) * first + (tried != 0) * (tried + 1)


def note_change(record: dict[str, Any], old_key: str) -> None:
    """For a sample that a merge gives another KEY. Its crop and its noise go on following from its first."""
    record.setdefault("first_key", old_key)


def seed_of(key: str) -> tuple[int, int]:
    """With the recipe's seed, it decides a sample's random crop and its noise."""
    half = _DIGITS // 2
    return places.place_of(key) or (int(key[:half], 16), int(key[half:], 16))


def seed_of_file(sha256: str) -> tuple[int, int]:
    """The same for the random crop that all clips of a video share."""
    return seed_of(sha256[:_DIGITS])
