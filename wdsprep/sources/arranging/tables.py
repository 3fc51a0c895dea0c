"""Reads one table that may name a source's pictures, and tells which of its columns do."""

import functools
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from wdsprep.dataset.fields import cell, has_cell
from wdsprep.errors import UsageError
from wdsprep.sources import fields, references
from wdsprep.sources.base import Context
from wdsprep.sources.conventions import (
    CAPTION_NAMES,
    FILE_NAMES,
    INSTRUCTION_NAMES,
    NO_CAPTION,
    STEM_NAMES,
    VIDEO_NAMES,
    VIDEO_STEM_NAMES,
    file_names,
)
from wdsprep.sources.names import is_media
from wdsprep.sources.roles import main_column
from wdsprep.sources.tables import coco_format
from wdsprep.sources.tables.table import Row, Table, read_table
from wdsprep.storage.addresses import is_url
from wdsprep.storage.streams.compression import read_whole
from wdsprep.text import Decoder, glimpse

_ROWS_TO_LOOK_AT = 1000
_TABLE = re.compile(r".*\.((csv|tsv|jsonl|json)(\.gz|\.zst)?|parquet|xlsx)|(captions|metadata)\.txt")
# Of the `datasets` library, of img2dataset, and COCO's annotations that have no captions.
_BOOKKEEPING = re.compile(
    r"(dataset_infos?|state|\d+_stats|(instances|person_keypoints|panoptic)_\w+)\.json|\d{5,}\.\w+"
)


class Misfit(UsageError):
    """A table names pictures, but not so that they can be found."""


def base_name(path: str) -> str:
    return path.rpartition("/")[2].lower()


def may_be_a_table(path: str) -> bool:
    name = base_name(path)
    return bool(_TABLE.fullmatch(name)) and not (_BOOKKEEPING.fullmatch(name) or NO_CAPTION.search(name))


def text_in(row: Row) -> Callable[[str], str | None]:
    return lambda name: fields.first_text(cell(row, name))


@dataclass
class PictureTable:
    name: str
    columns: list[str]
    first: list[Row]
    rest: Iterator[Row]
    takes_videos: bool

    @classmethod
    def of(cls, rows: list[Row], name: str, context: Context) -> "PictureTable":
        first, rest = rows[:_ROWS_TO_LOOK_AT], iter(rows[_ROWS_TO_LOOK_AT:])
        return cls(name, list(rows[0]) if rows else [], first, rest, context.takes_videos)

    @classmethod
    def read(cls, handle: BinaryIO, name: str, context: Context) -> "PictureTable":
        is_coco = False
        if name.lower().endswith(".json") and coco_format.is_coco(handle.peek(2**14)):  # type: ignore[attr-defined]
            data = read_whole(handle, name, context.limits)
            is_coco, handle = '"image_id"' in glimpse(data), io.BufferedReader(io.BytesIO(data))
        if is_coco:
            table = Table(name, ["file_name", "captions"], coco_format.rows(handle, name, context))
        else:
            named = references.fields_in([context.spec.image, *context.view_files, context.spec.caption])
            videos = VIDEO_NAMES if context.video or context.expects_no_videos else ()
            keys = [*FILE_NAMES, *videos, *named, *CAPTION_NAMES, *INSTRUCTION_NAMES]
            table = read_table(handle, name, keys, context.limits, Decoder(context.spec.encoding))
        rows = table.rows()
        return cls(name, table.columns, list(itertools.islice(rows, _ROWS_TO_LOOK_AT)), rows, context.takes_videos)

    def rows(self) -> Iterator[Row]:
        return itertools.chain(self.first, self.rest)

    def first_texts(self) -> Iterator[str]:
        """The cells of its first rows that may be paths."""
        texts = (value.strip() for row in self.first for value in row.values() if isinstance(value, str))
        return (text for text in texts if not is_url(text))

    def _is_a_path(self, value: Any) -> bool:
        return isinstance(value, str) and is_media(value.strip(), self.takes_videos) and not is_url(value.strip())

    def _usual(self, columns: Sequence[str]) -> str | None:
        """OpenVid calls its files `video`, and other sets a title or a URL."""
        usual = fields.among(dict.fromkeys(columns), file_names(self.takes_videos))
        with_paths = (x for x in usual if any(self._is_a_path(row.get(x)) for row in self.first))
        return (next(with_paths, None) if self.takes_videos else None) or next(iter(usual), None)

    def has(self, reference: str | None) -> bool:
        """Whether its rows can fill the reference in."""
        names = references.fields_in([reference])
        return bool(names) and all(
            any(has_cell(row, x) or has_cell(row, f"{x}_file_name") for row in self.first) for x in names
        )

    @functools.cached_property
    def picture_columns(self) -> list[str]:
        """As references. A column of lists has one for each place."""
        found: dict[str, None] = {}
        for row in self.first:
            for column, value in row.items():
                if isinstance(value := fields.parsed(value), list):
                    found |= {f"{column}.{at}": None for at, entry in enumerate(value) if self._is_a_path(entry)}
                elif self._is_a_path(value):
                    found[column] = None
        usual = self._usual(self.columns)  # its paths may lack their suffixes
        stems = fields.among(dict.fromkeys(self.columns), (*(VIDEO_STEM_NAMES * self.takes_videos), *STEM_NAMES))
        columns = list(dict.fromkeys(filter(None, [usual, *found]))) or stems[:1]
        return _without_twins(list(columns), self.first)

    def names_files(self, context: Context) -> bool:
        """And not URLs."""
        named = [context.spec.image] if context.spec.image else self.picture_columns
        return any(self._is_a_path(references.path_of(x, text_in(row))) for x in named for row in self.first)

    def main(self, context: Context) -> str | None:
        """The reference that gives each row's picture."""
        if any(map(self._is_a_path, self.columns)):
            raise Misfit(f"{self.name} has no header; add a first line such as file_name,text")
        columns, chosen = self.picture_columns, context.spec.image
        if chosen and not self.has(chosen):
            pattern = context.pattern(chosen)
            fitting = [x for x in columns if pattern and any(pattern.stem(text_in(y)(x) or "") for y in self.first)]
            columns, context = fitting or columns, context.with_spec(image=None)
        return main_column(self.name, columns, self._usual(columns), context)

    def has_captions(self, context: Context) -> bool:
        """Or the label that the recipe names, or sentences under another name, which the user is then asked about."""
        spec = context.spec
        if any(map(self.has, (spec.caption, *spec.caption_names, spec.caption_template, spec.label))):
            return True
        has_usual = fields.among(dict.fromkeys(self.columns), (*CAPTION_NAMES, *INSTRUCTION_NAMES))
        return bool(has_usual) or any(map(fields.like_captions, self.first[:20]))


def _without_twins(columns: list[str], rows: list[Row]) -> list[str]:
    """`file_name` and `path` often name the same file, with more or fewer of its folders."""

    def are_twins(one: str, other: str) -> bool:
        pairs = (sorted((f"/{text_in(row)(one)}", f"/{text_in(row)(other)}"), key=len) for row in rows)
        return all(longer.endswith(shorter) for shorter, longer in pairs)

    return [x for number, x in enumerate(columns) if not any(are_twins(x, other) for other in columns[:number])]
