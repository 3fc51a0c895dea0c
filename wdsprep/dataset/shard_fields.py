"""The fields of all of a shard's samples at once, from its indexes. `Fields` in fields.py has them for one sample."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsprep.dataset import arrow, fields
from wdsprep.dataset.columns import CAPTION, LABEL, MEASURES, RECORD, Role, with_role
from wdsprep.dataset.field_columns import KEY_LISTS, METADATA, OBJECT, as_array, as_values, inside
from wdsprep.dataset.fields import Known, when_known
from wdsprep.dataset.shard_reader import ShardReader
from wdsprep.media.images.likeness import MOTION


class Part(NamedTuple):
    """Some samples' values of a field. They have one type, and none is null."""

    rows: np.ndarray
    values: pa.Array

    def only(self, chosen: np.ndarray) -> "Part":
        return self if chosen.all() else Part(self.rows[chosen], self.values.filter(arrow.of_numbers(chosen)))

    def changed(self, change: Callable[[Any], Any]) -> "Part":
        """By a function of one value, which may give None."""
        values = as_array(list(map(change, as_values(self.values))))
        return Part(self.rows, values).only(arrow.is_there(values))

    def not_empty(self) -> "Part":
        return self.only(np.diff(arrow.bounds(self.values)) > 0) if self.values.type == arrow.TEXT else self


def _all_the_same(rows: np.ndarray, value: Any) -> Part:
    return Part(rows, pa.repeat(as_array([value])[0], len(rows)))


class ShardFields:
    """Each method gives parts. A sample that is in none of them has no such field."""

    def __init__(self, shard: ShardReader) -> None:
        self._shard, self._classes, self._rows = shard, dict(enumerate(shard.classes)), np.arange(shard.record.samples)
        self._homes = {column.member: tar for tar in shard.tars for column in tar.columns}
        self._read: dict[str, list[Part]] = {}
        columns = shard.columns.values()
        captions = enumerate(with_role(columns, Role.CAPTION))
        self._members = {name: column.member for name, column in fields.named_fields(columns).items()}
        self._members |= {CAPTION.of_caption(number).name: column.member for number, column in captions}

    def stored(self, name: str) -> list[Part]:
        """A column of an index, by its name there."""
        if name not in self._read:
            tar = self._homes.get(name.partition("/")[0].removesuffix(KEY_LISTS))
            values = tar.field(name) if tar else None
            self._read[name] = [] if values is None else [Part(self._rows, values).only(arrow.is_there(values))]
        return self._read[name]

    def _first_of(self, *candidates: Iterable[Part]) -> Iterator[Part]:
        """Each sample's value from the first that has one. A generator is not run once all samples have theirs."""
        is_open = np.ones(len(self._rows), bool)
        for candidate in candidates:
            for part in candidate if is_open.any() else ():
                yield (part := part.only(is_open[part.rows]))
                is_open[part.rows] = False

    def _sides(self, name: str) -> Iterator[Part]:
        for width, height in zip(*(self.stored(inside(RECORD.member, x)) for x in ("width", "height")), strict=True):
            short, long = np.sort([arrow.numbers(width.values), arrow.numbers(height.values)], 0)
            yield Part(width.rows, arrow.of_numbers(short if name == "min_side" else long / short))

    def _text_in(self, member: str, key: str) -> Iterator[Part]:
        """An empty one counts as none."""
        yield from (part.not_empty() for part in self.stored(inside(member, key)))

    def _of_clip(self, name: str) -> list[Part]:
        return self.stored(functools.reduce(inside, name.split("."), RECORD.member))

    def _labels(self) -> Iterator[Part]:
        return self._first_of(self.stored(LABEL.member), [_all_the_same(self._rows, -1)])

    def _own(self, name: str) -> Iterator[Part]:
        match name:
            case "key":
                yield Part(self._rows, arrow.of_bytes(self._shard.tars[0].index.keys.tolist(), kind=arrow.TEXT))
            case "source" | "source_key" | "width" | "height":
                yield from self.stored(inside(RECORD.member, name))
            case "url":
                yield from self._text_in(RECORD.member, name)
            case "sha256":
                yield from self._first_of(self._text_in(RECORD.member, name), self._text_in(MEASURES.member, name))
            case "min_side" | "aspect":
                yield from self._sides(name)
            case "cls":
                yield from self._labels()
            case "class":
                yield from (part.changed(self._classes.get) for part in self._labels())
            case fields.CLIP_MOTION:
                yield from self.stored(inside(MEASURES.member, MOTION))
            case fields.CLIP_FRAMES:
                yield from self._first_of(self._of_clip(name), [_all_the_same(self._rows, 1)])
            case _ if name in fields.CLIP_FIELDS:
                yield from self._of_clip(name)
            case CAPTION.name if name not in self._members:
                yield _all_the_same(self._rows, "")
            case _:
                measured = self.stored(inside(MEASURES.member, name)) if when_known(name) is Known.FROM_PIXELS else []
                yield from self._first_of(measured, self.stored(self._members.get(name, "")))

    def _of_path(self, name: str) -> Iterator[Part]:
        """`name` and `folder`, unless a column has that name."""
        if name not in ("name", "folder") or name in self._members:
            return
        for rows, paths in self.stored(inside(RECORD.member, "source_key")):
            pieces = pc.split_pattern(paths, "/", max_splits=1, reverse=True)
            counts = arrow.numbers(pc.list_value_length(pieces))
            last = counts.cumsum(dtype=np.int64) - 1
            if name == "name":
                yield Part(rows, pieces.flatten().take(arrow.of_numbers(last)))
            else:
                yield Part(rows[counts == 2], pieces.flatten().take(arrow.of_numbers(last[counts == 2] - 1)))
                yield _all_the_same(rows[counts == 1], "")

    def _in_objects(self, column: str, objects: Part, name: str, is_cell: bool) -> Iterator[Part]:
        """Samples with the same keys take the same step, so only the lists of keys are looked at one by one."""
        (key_lists,) = self.stored(column + KEY_LISTS)
        numbers_by_step: dict[fields.Step, list[int]] = {}
        for number, text in enumerate(key_lists.values.to_pylist()):
            keys = dict.fromkeys(json.loads(text))
            if step := fields.first_step(keys, fields.spelled_as_in(keys, name) if is_cell else name):
                numbers_by_step.setdefault(step, []).append(number)
        for (key, rest), numbers in numbers_by_step.items():
            is_chosen = np.zeros(len(self._rows), bool)
            is_chosen[objects.rows] = np.isin(arrow.numbers(objects.values), numbers)
            for part in self.stored(inside(column, key)):
                part = part.only(is_chosen[part.rows])
                if rest is None:
                    yield part
                elif part.values.type == OBJECT:
                    yield from self._in_objects(inside(column, key), part, rest, is_cell=False)
                else:
                    yield part.changed(functools.partial(fields.value_inside, path=rest))

    def _of_metadata(self, name: str) -> Iterator[Part]:
        for part in self.stored(METADATA):
            if part.values.type == OBJECT:
                yield from self._in_objects(METADATA, part, name, is_cell=True)
            else:
                yield part.changed(functools.partial(fields.cell, name=name))

    def values(self, name: str) -> list[Part]:
        """What `Fields.value` gives for each sample. For an object, they only tell that it is one: see OBJECT."""
        candidates = [self._own(name)]
        if name.startswith(fields.JOINED):
            candidates = []
        elif when_known(name) is Known.FROM_ROW:
            metadata = list(map(self._of_metadata, fields.names_in_metadata(name)))
            candidates = [*metadata, *candidates] if name == "source" else [*candidates, *metadata, self._of_path(name)]
        return [part for part in self._first_of(*candidates) if len(part.rows)]
