"""Which samples a preview shows: any, those that the user names, or some from low to high along a number."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsprep.audit.numbers import as_floats, is_a_quantity
from wdsprep.dataset.field_columns import as_values
from wdsprep.dataset.fields import field_in
from wdsprep.dataset.reader import Place, Reader
from wdsprep.dataset.sampling import some_shards
from wdsprep.dataset.shard_fields import ShardFields
from wdsprep.dataset.shard_reader import ShardReader
from wdsprep.dataset.table import SCALE, as_column, metadata_of, table_of
from wdsprep.errors import UsageError
from wdsprep.sources.names import spelling, without_image_suffix
from wdsprep.text import first_few

_SHARDS_TO_RANK = 16  # each may bring a source to look through


class Ranked(NamedTuple):
    place: Place
    value: float
    share_below: float


def any_places(reader: Reader, count: int, seed: int) -> list[Place]:
    """The shard and row of the first samples of a few shards, taking turns."""
    shards = random.Random(seed).sample(range(len(reader.shards)), min(count, len(reader.shards)))
    places = [(shard, row) for shard in shards for row in range(min(count, reader.shards[shard].samples))]
    return sorted(sorted(places, key=lambda place: place[::-1])[:count])


def _values(shard: ShardReader, name: str) -> list[Any]:
    parts = ShardFields(shard).values(name)
    if not parts and name == SCALE and SCALE in (table := table_of(shard, is_cut=True)):
        return as_values(table[SCALE])
    return as_values(as_column(parts, shard.record.samples))


def places_named(reader: Reader, names: Sequence[str]) -> dict[str, list[Place]]:
    """By each name that is a sample's KEY, or its name in its source, with or without the picture's suffix."""
    meant = {own: name for name in names for own in (without_image_suffix(spelling(name), videos=True), spelling(name))}
    found, lacking_keys = dict[str, list[Place]](), set(names)
    for number, shard in enumerate(reader.each_shard()):
        for row, (key, source_key) in enumerate(zip(shard.keys, _values(shard, "source_key"), strict=True)):
            if name := meant.get(key) or meant.get(spelling(source_key or "")):
                found.setdefault(name, []).append((number, row))
                lacking_keys.discard(key)
        if not lacking_keys:  # a name may come again, but a KEY does not
            break
    return found


def _numeric_fields(shard: ShardReader, is_video: bool) -> list[str]:
    table = table_of(shard, is_cut=False, is_video=is_video) | metadata_of(shard)
    columns = {name: as_values(values[:100]) for name, values in table.items()}
    return [name for name, own in columns.items() if all(map(is_a_quantity, own)) and np.isfinite(as_floats(own)).any()]


def ranked_places(reader: Reader, field: str, count: int, seed: int) -> list[Ranked]:
    """The lowest, the highest, and others at even steps between. Of a large dataset, those of some shards."""
    shards = some_shards(reader, seed, _SHARDS_TO_RANK)
    places = [(number, row) for number in shards for row in range(reader.shards[number].samples)]
    values = as_floats(value for number in shards for value in _values(reader.shard(number), field_in(field)))
    known = np.flatnonzero(np.isfinite(values))
    if not len(known):
        choices = first_few(_numeric_fields(reader.shard(shards[0]), bool(reader.manifest.video)), 30)
        raise UsageError(f"--by {field}: no sample of {reader.url} has such a number; choose one of {choices}")
    order = known[np.argsort(values[known], kind="stable")]
    chosen = order[np.linspace(0, len(order) - 1, min(count, len(order))).round().astype(int)]
    shares = np.searchsorted(values[order], values[chosen]) / len(order)
    return [Ranked(places[at], float(values[at]), float(share)) for at, share in zip(chosen, shares, strict=True)]
