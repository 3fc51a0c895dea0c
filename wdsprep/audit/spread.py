"""How each number that `remix --where` can test is spread over a dataset."""

import math
import random
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from wdsprep.dataset.codecs.members import decode_column
from wdsprep.dataset.columns import MEASURES, RECORD
from wdsprep.dataset.fields import as_numbers, one_number_columns
from wdsprep.dataset.reader import Reader
from wdsprep.storage.addresses import is_url

PERCENTILES = 0, 1, 5, 10, 25, 50, 75, 90, 99, 100
_MOST_SAMPLES = 20_000
_MOST_SHARDS = 200
_MOST_REMOTE_SHARDS = 4  # each is downloaded whole


@dataclass(frozen=True)
class Spread:
    samples: int  # that were looked at
    percentiles: dict[str, list[float]]  # by field, at each of PERCENTILES

    def as_json(self) -> dict[str, object]:
        return {"samples": self.samples, "percentiles": list(PERCENTILES), "fields": self.percentiles}

    def lines(self) -> list[str]:
        width = max(map(len, self.percentiles))
        heads = "".join(f"{f'{percentile}%':>9}" for percentile in PERCENTILES)
        lines = [f"Spread over {self.samples:,} samples, by the share that lies below each value:"]
        lines.append(f"  {'':<{width}}{heads}")
        for name, values in self.percentiles.items():
            lines.append(f"  {name:<{width}}" + "".join(f" {value:>8.5g}" for value in values))
        return lines


def _numbers(reader: Reader, members: dict[str, bytes]) -> dict[str, float]:
    (record,) = decode_column(RECORD.dtype, [members[RECORD.name]])
    sides = record["width"], record["height"]
    numbers = {"min_side": min(sides), "aspect": max(sides) / min(sides)}
    if MEASURES.name in members:
        (measures,) = decode_column(MEASURES.dtype, [members[MEASURES.name]])
        numbers |= {name: measures[name] for name in ("sharpness", "contrast")}
    return numbers | {
        x.name: as_numbers([members[x.name]])[0] or 0 for x in one_number_columns(reader.columns.values())
    }


def spread_of(reader: Reader) -> Spread | None:
    """None if the dataset has neither measures nor a column of one number. A large one is sampled."""
    names = [column.name for column in one_number_columns(reader.columns.values())]
    if MEASURES.name in reader.columns:
        names.append(MEASURES.name)
    if not names or not reader.shards:
        return None
    names.append(RECORD.name)

    draws = random.Random(0)
    most_shards = _MOST_REMOTE_SHARDS if is_url(reader.url) else _MOST_SHARDS
    shards = sorted(draws.sample(range(len(reader.shards)), min(most_shards, len(reader.shards))))
    share = min(1, _MOST_SAMPLES / sum(reader.shards[shard].samples for shard in shards))
    values = defaultdict[str, list[float]](list)
    for shard in shards:
        count = reader.shards[shard].samples
        for row in sorted(draws.sample(range(count), math.ceil(count * share))):
            _, members = reader.read(shard, row, names)
            for name, number in _numbers(reader, dict(zip(names, members, strict=True))).items():
                values[name].append(float(number))
    percentiles = {name: np.percentile(x, PERCENTILES, method="nearest").tolist() for name, x in values.items()}
    return Spread(len(values["min_side"]), percentiles)
