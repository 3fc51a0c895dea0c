"""What the indexes tell of a dataset's samples: how each number is spread, and how much room each column takes."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsprep.audit.numbers import as_floats, is_a_quantity
from wdsprep.dataset import arrow
from wdsprep.dataset.columns import REPEATS
from wdsprep.dataset.field_columns import as_values
from wdsprep.dataset.fields import CLIP_FPS, CLIP_FRAMES, generated_fields
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.sampling import some_shards
from wdsprep.dataset.shard_reader import ShardReader
from wdsprep.dataset.table import BUCKET, META, SCALE, Table, caption_names, metadata_of, table_of
from wdsprep.deriving.kept import has_a_fixed_crop
from wdsprep.recipe.token_counts import TokenCounter
from wdsprep.storage.tar import BLOCK
from wdsprep.text import counted, first_few

PERCENTILES = 0, 1, 5, 10, 25, 50, 75, 90, 99, 100
_MOST_SAMPLES, _MOST_CAPTIONS = 20_000, 2_000
_MOST_LINES, _LONGEST_NAME = 40, 32
_ENLARGED = 1.001  # a crop's edges are rounded
_NOT_QUANTITIES = ("cls", REPEATS, *BUCKET)


@dataclass(frozen=True)
class Spread:
    samples: int  # that were looked at
    percentiles: dict[str, list[float]]  # by field, at each of PERCENTILES

    @classmethod
    def of(cls, samples: int, columns: Mapping[str, Sequence[Any]]) -> "Spread":
        numbers = {name: as_floats(values) for name, values in columns.items() if all(map(is_a_quantity, values))}
        known = {name: own for name, values in numbers.items() if len(own := values[np.isfinite(values)])}
        return cls(
            samples, {name: np.percentile(x, PERCENTILES, method="nearest").tolist() for name, x in known.items()}
        )

    def as_json(self) -> dict[str, object]:
        return {"samples": self.samples, "percentiles": list(PERCENTILES), "fields": self.percentiles}

    def lines(self, title: str) -> list[str]:
        names = list(self.percentiles)
        width = min(_LONGEST_NAME, max(map(len, names), default=0))
        heads = "".join(f"{f'{percentile}%':>9}" for percentile in PERCENTILES)
        lines = [f"{title} over {counted(self.samples, 'sample')}, by the share that lies below each value:"]
        lines.append(f"  {'':<{width}}{heads}")
        lines += [
            f"  {x:<{width}}" + "".join(f" {value:>8.5g}" for value in self.percentiles[x]) for x in names[:_MOST_LINES]
        ]
        if len(names) > _MOST_LINES:
            lines.append(f"  --json also has {first_few(names[_MOST_LINES:])}.")
        return lines


def _bytes_in_tars(shard: ShardReader, name: str) -> int:
    """With each member's header and padding."""
    sizes = shard.member_sizes(name)
    return int((BLOCK + sizes + -sizes % BLOCK).sum())


class Survey:
    """Goes through some shards, or all of a small dataset. Its counts are scaled to the whole."""

    def __init__(self, reader: Reader) -> None:
        shards, self._is_cut = some_shards(reader), has_a_fixed_crop(reader.manifest)
        seen = sum(reader.shards[number].samples for number in shards)
        self.is_exact, self._weight = len(shards) == len(reader.shards), reader.manifest.samples / max(seen, 1)
        self._share, self._draws, self._drawn = min(1, _MOST_SAMPLES / max(seen, 1)), random.Random(0), 0
        self._bytes, self._empty, self._enlarged = Counter[str](), Counter[str](), 0
        self._values, self._captions = defaultdict[str, list[Any]](list), defaultdict[int, list[str]](list)
        self._seconds = 0.0
        for shard in map(reader.shard, shards):
            table = table_of(shard, self._is_cut, bool(reader.manifest.video))
            self._count(shard, table)
            self._draw_from(shard, table | metadata_of(shard))

    def _count(self, shard: ShardReader, table: Table) -> None:
        self._bytes.update({name: _bytes_in_tars(shard, name) for name in shard.columns})
        for name, column in generated_fields(shard.columns.values()).items():
            self._empty[name] += int((shard.member_sizes(column.name) == 0).sum())
        if CLIP_FRAMES in table:
            clips = zip(as_values(table[CLIP_FRAMES]), as_values(table[CLIP_FPS]), strict=True)
            self._seconds += sum(frames / fps for frames, fps in clips if fps)
        scales = table.get(SCALE + "_" * (SCALE in shard.columns))
        if scales is not None:
            self._enlarged += sum(scale > _ENLARGED for scale in as_values(scales) if scale)

    def _draw_from(self, shard: ShardReader, table: Table) -> None:
        count = shard.record.samples
        rows = arrow.of_numbers(np.array(self._draws.sample(range(count), math.ceil(count * self._share)), np.int64))
        self._drawn += len(rows)
        for name, values in table.items():
            may_be_numbers = name.startswith(META) or values.type not in (arrow.TEXT, arrow.TEXTS)
            if may_be_numbers and name not in _NOT_QUANTITIES:
                self._values[name] += as_values(values.take(rows))
        for number, name in enumerate(caption_names(shard)):
            self._captions[number] += as_values(table[name].take(rows))

    @property
    def column_bytes(self) -> dict[str, int]:
        return {name: round(count * self._weight) for name, count in self._bytes.items()}

    @property
    def empty_answers(self) -> dict[str, int]:
        """By captioner."""
        return {name: round(count * self._weight) for name, count in self._empty.items() if count}

    @property
    def clip_seconds(self) -> float:
        """Of all clips together."""
        return self._seconds * self._weight

    @property
    def enlarged(self) -> int | None:
        """None if the dataset stores nothing of a crop."""
        return round(self._enlarged * self._weight) if self._is_cut else None

    def spread(self) -> Spread | None:
        spread = Spread.of(self._drawn, self._values)
        return spread if spread.percentiles else None

    def token_lengths(self, counter: TokenCounter) -> Spread | None:
        chosen = random.Random(0).sample(range(self._drawn), min(self._drawn, _MOST_CAPTIONS))
        columns: dict[str, Sequence[Any]] = {}
        for number, captions in self._captions.items():
            columns |= counter.columns([captions[at] for at in chosen], number)
        return Spread.of(len(chosen), columns) if columns else None
