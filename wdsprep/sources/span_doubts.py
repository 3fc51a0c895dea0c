"""Stops at rows that describe spans of videos which the recipe does not name. Their captions would get other frames."""

import functools
import re
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import Any

from wdsprep.dataset.fields import has_cell
from wdsprep.errors import UsageError
from wdsprep.records import MAIN, Sample, Skip
from wdsprep.sources.base import Context
from wdsprep.sources.conventions import words_in
from wdsprep.sources.references import fields_in
from wdsprep.sources.roles import as_flags
from wdsprep.sources.spans import as_list, seconds_in
from wdsprep.text import first_few

_START, _END = {"start", "begin", "from", "starts"}, {"end", "stop", "to", "finish", "ends"}
_OF_TIME = re.compile(r"time|span|clip|segment|interval|range|scene|period|second|start")
_OTHER_UNITS = {"frame", "frames", "idx", "index", "ms", "msec", "millis", "milliseconds"}
_RUN_TOGETHER = re.compile(r"^(start|begin|end|stop)(?=time|sec|frame)")
_MOST_VIDEOS = 100_000
_WITHOUT = "To take whole videos, add --set video.start=0"

Fields = tuple[str, ...]  # one that holds both times, or a start's and an end's


@functools.lru_cache(64)
def time_fields(names: tuple[str, ...]) -> list[Fields]:
    """Those whose names may be of spans."""
    words = {name: words_in(_RUN_TOGETHER.sub(r"\1 ", str(name))) for name in names}
    starts = {tuple(x for x in own if x not in _START): name for name, own in words.items() if _START & set(own)}
    ends = {tuple(x for x in own if x not in _END): name for name, own in words.items() if _END & set(own)}
    pairs: list[Fields] = [(starts[rest], ends[rest]) for rest in starts if rest in ends and starts[rest] != ends[rest]]
    pairs.sort(key=lambda pair: not _OTHER_UNITS.isdisjoint(words[pair[0]]))
    return pairs + [(name,) for name in names if _OF_TIME.search(str(name).lower())]


def _as_span(times: Sequence[Any] | None) -> tuple[float, float] | None:
    start, end = map(seconds_in, times) if times and len(times) == 2 else (None, None)
    return (start, end) if start is not None and end is not None and start < end else None


def _spans(row: Mapping[str, Any], names: Fields) -> list[tuple[float, float]]:
    """Empty unless these fields hold nothing else."""
    cells = [row.get(name) for name in names]
    lists = list(map(as_list, cells))
    entries: list[Any]
    if len(names) == 2:
        entries = list(zip(lists[0], lists[1], strict=False)) if lists[0] and lists[1] else [cells]
    else:
        entries = list(map(as_list, lists[0])) if lists[0] and as_list(lists[0][0]) else lists
    spans = list(filter(None, map(_as_span, entries)))
    return spans if len(spans) == len(entries) else []


def _has_captions_for(row: Mapping[str, Any], count: int) -> bool:
    lists = (entries for entries in map(as_list, row.values()) if entries and len(entries) == count)
    return any(all(isinstance(x, str) and seconds_in(x) is None for x in entries) for entries in lists)


def _doubt(finding: str, names: Fields) -> UsageError:
    flags = as_flags(zip(("video.start", "video.end"), names, strict=False))
    if _OTHER_UNITS.isdisjoint(words_in(names[0])):
        return UsageError(f"{finding} in {' and '.join(names)}. To cut the clips there, add {flags}. {_WITHOUT}")
    return UsageError(
        f"{finding} in {' and '.join(names)}. To cut the clips there, give the table fields with those times in "
        f"seconds, and name them with --set video.start=FIELD --set video.end=FIELD. {_WITHOUT}"
    )


class SpanWatch:
    """Sees the rows of one table. A single span for a file says nothing, since the file may have been cut to it."""

    def __init__(self, table: str, context: Context) -> None:
        self._table, self._first = table, dict[tuple[str, Fields], tuple[float, float]]()
        self.is_on = bool(context.video and context.asks and not (context.video.start or context.video.end))

    def doubt_at(self, video: str, row: Mapping[str, Any]) -> UsageError | None:
        for names in time_fields(tuple(row)) if self.is_on else ():
            spans = _spans(row, names)
            if len(spans) > 1 and _has_captions_for(row, len(spans)):
                return _doubt(f"in {self._table}, {video} has a list of captions, and a list of spans", names)
            if len(self._first) > _MOST_VIDEOS:
                self._first.clear()
            if spans and self._first.setdefault((video, names), spans[0]) != spans[0]:
                return _doubt(f"in {self._table}, several rows name {video}, with different times", names)
        return None

    def see(self, video: str, row: Mapping[str, Any]) -> None:
        if doubt := self.doubt_at(video, row):
            raise doubt


def watching_spans(items: Iterator[Sample | Skip], source: str, context: Context) -> Iterator[Sample | Skip]:
    """For the rows that only a worker sees: those of parquet files, and the JSON files beside videos."""
    watch = SpanWatch(source, context)
    try:
        for item in items:
            if isinstance(item, Sample) and not item.earlier and (file := item.images.get(MAIN)) and file.is_streamed:
                watch.see(file.name, item.fields)
            yield item
    finally:
        if isinstance(items, Generator):
            items.close()


def refuse_unknown_fields(table: str, columns: Collection[str], context: Context) -> None:
    """For a table that is the only place where they could be."""
    for path, reference in context.video.span_references.items() if context.video and context.asks else ():
        for name in fields_in([reference]):
            if not any(has_cell(dict.fromkeys(columns), x) for x in (name, name.partition(".")[0])):
                raise UsageError(f"{path} names {name}, and {table} has only {first_few(list(columns), 20)}")
