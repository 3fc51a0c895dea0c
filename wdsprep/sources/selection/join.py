"""An exact join against a table of any size and order. `join_index.py` builds what it looks the rows up in."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, field_serializer, model_validator

from wdsprep.dataset.fields import cell, field_in, has_cell
from wdsprep.errors import Rejected, UsageError
from wdsprep.limits import Limits
from wdsprep.media.video.spec import VideoSpec
from wdsprep.records import Sample, SampleFile, Spec
from wdsprep.sources import references
from wdsprep.sources.base import Tree
from wdsprep.sources.choosing import Scope
from wdsprep.sources.finding.expand import Expander
from wdsprep.sources.kinds import without_archive_suffix
from wdsprep.sources.names import spelling, without_image_suffix
from wdsprep.sources.spec import Names, SourceSpec
from wdsprep.storage.addresses import fingerprint, is_url, public_name, without_credentials
from wdsprep.storage.files import File
from wdsprep.storage.output.database import query
from wdsprep.text import storable

_TABLE_SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl")


def _absolute(table: str) -> str:
    if is_url(table):
        return table
    return os.path.abspath(os.path.expanduser(table))


class JoinSpec(Spec):
    table: Annotated[str, AfterValidator(_absolute)]
    on: str = "url"
    column: str | None = None
    caption: Names = ()

    @model_validator(mode="before")
    @classmethod
    def _yaml_on(cls, data: Any) -> Any:
        """YAML reads a bare `on` as true."""
        if isinstance(data, dict):
            return {"on" if key is True else key: value for key, value in data.items()}
        return data

    @field_serializer("table")
    def _without_credentials(self, table: str) -> str:
        return public_name(table)


def _tables_in(tree: Tree) -> list[File]:
    """All of the first format that the folder has."""
    for suffix in _TABLE_SUFFIXES:
        names = sorted(name for name in tree.files if name.lower().removesuffix(".gz").endswith(suffix))
        if names:
            return list(map(tree.file, names))
    raise UsageError(f"{tree.name} holds no table to join: no {', '.join(_TABLE_SUFFIXES)}")


def find_tables(spec: JoinSpec, limits: Limits) -> list[File]:
    files = []
    for place in Expander(limits).expand([spec.table]):
        if isinstance(place, Tree):
            files += _tables_in(place)
        else:
            files.append(place)
    return files


def identify(files: Sequence[File]) -> str:
    """Text that changes when any of the tables does."""
    if len(files) == 1:
        return files[0].version.text
    return f"{len(files)} files, digest {fingerprint(str([file.version.text for file in files]))}"


def as_key(value: Any) -> str | None:
    """A key as text, the same however a URL is signed. pandas turns a column of ids into floats once one is missing."""
    if value is None or value != value:
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return without_credentials(storable(str(value)))


class _Row(NamedTuple):
    key: str
    caption: str | None
    cells: str | None
    path: str | None


_SELECT = "SELECT key, caption, cells, path FROM rows"


def _is_the_same_file(path: str, row: _Row, source: str) -> bool:
    """One side may leave out folders. Those that only the table names must be the source's own last ones."""
    listed = row.path or ""
    return f"/{path}".endswith(f"/{listed}") or f"/{without_archive_suffix(source)}/{path}".endswith(
        f"/{listed.lstrip('/')}"
    )


@dataclasses.dataclass(frozen=True)
class Join:
    spec: JoinSpec
    source: SourceSpec
    index: Path
    video: VideoSpec | None = None

    @functools.cached_property
    def _span_fields(self) -> list[str]:
        return references.fields_in(self.video.span_references.values()) if self.video else []

    def _values(self, sample: Sample) -> list[str]:
        """What the sample may be called in the table."""
        own = None
        if self.spec.on == "url":
            own = sample.url
        elif self.spec.on == "key" and not sample.numbered:
            own = sample.key
        elif references.is_a_field(self.spec.on):
            own = cell(sample.fields, field_in(self.spec.on))
        value = as_key(
            own if own is not None and own != "" else references.filled(self.spec.on, Scope(sample, self.source).text)
        )
        if not value:
            names = list(sample.fields)
            if not sample.numbered:
                names.insert(0, "key")
            raise Rejected("not_in_join", f"it has no {self.spec.on}, only {', '.join(names[:20])}")
        if self.spec.on == "key":
            return [*sample.earlier_keys, value]
        return [value]

    def _select(self, column: str, value: str, most: int = -1) -> list[_Row]:
        found = query(self.index, f"{_SELECT} WHERE {column} = ? ORDER BY rowid LIMIT ?", value, most)
        return [_Row(*row) for row in found]

    def _by_file_name(self, value: str, sample: Sample, source: str) -> list[_Row]:
        """The rows that name the sample's file with a suffix, or with more or fewer of its folders."""
        path = without_image_suffix(spelling(value), self.video is not None)
        rows = [row for row in self._select("name", path.rpartition("/")[2]) if _is_the_same_file(path, row, source)]
        longest = max((len(row.path or "") for row in rows), default=0)
        rows = [row for row in rows if len(row.path or "") == longest]
        if rows and sample.has_namesake and longest < len(path):
            raise Rejected("ambiguous_join", f"images in several folders could be the table's {rows[0].key}")
        if len(keys := {spelling(row.key) for row in rows}) > 1:
            raise Rejected("ambiguous_join", f"it could be the table's {' or '.join(sorted(keys)[:2])}")
        return rows

    def _rows(self, sample: Sample, source: str) -> list[_Row]:
        values = self._values(sample)
        for value in values:
            if rows := self._select("key", value.strip(), -1 if self._span_fields else self.source.own_caption_count):
                return rows
        for value in values if self.spec.on == "key" else ():
            if rows := self._by_file_name(value, sample, source):
                return rows
        first = query(self.index, "SELECT key FROM rows LIMIT 1")
        raise Rejected(
            "not_in_join", f"{values[0]}, where the table has keys such as {first[0][0] if first else 'none'}"
        )

    def _find(self, find: Callable[[str], SampleFile | None], path: str) -> SampleFile | None:
        """A path is relative to the table if such a file is there, and else to the source."""
        table = self.spec.table
        beside = os.path.join(table if os.path.isdir(table) else os.path.dirname(table), path)
        return find(beside if not is_url(table) and os.path.isfile(beside) else path)

    def apply(self, sample: Sample, source: str) -> Sample:
        """The sample with the table's captions. Raises Rejected if the table has no row for it.

        Of rows with the same key the first counts, unless a number of captions is wanted or they give spans.
        """
        rows = self._rows(sample, source)
        if not any(has_cell(json.loads(rows[0].cells or "{}"), name) for name in self._span_fields):
            return self._with_rows(sample, rows)
        by_span: dict[str, list[_Row]] = {}
        for number, row in enumerate(rows):
            times = [cell(json.loads(row.cells or "{}"), name) for name in self._span_fields]
            by_span.setdefault(repr(times if isinstance(self.source.captions, int) else number), []).append(row)
        first, *further = (self._as_span(sample, own) for own in by_span.values())
        return first.replace(further_rows=further)

    def _as_span(self, sample: Sample, rows: Sequence[_Row]) -> Sample:
        try:
            return self._with_rows(sample, rows)
        except Rejected as rejected:
            return sample.replace(joined=json.loads(rows[0].cells or "{}")).refused(rejected)

    def _with_rows(self, sample: Sample, rows: Sequence[_Row]) -> Sample:
        if rows[0].cells:
            find = sample.find and functools.partial(self._find, sample.find)
            sample = sample.replace(joined=json.loads(rows[0].cells), find=find)
        if not self.spec.caption:
            return sample
        captions = [row.caption for row in rows[:1] if row.caption is not None]
        if isinstance(self.source.captions, int):
            captions = [text for row in rows for text in json.loads(row.caption or "[]")]
        if not captions:
            raise Rejected("no_caption", f"its row has nothing in {', '.join(self.spec.caption)}")
        return sample.replace(captions=captions)
