"""The stretches of a video that a row names. Each becomes a sample, with a caption of its own."""

import ast
import contextlib
import datetime
import json
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from wdsprep.dataset.fields import field_in
from wdsprep.errors import Rejected
from wdsprep.media.video.spec import VideoSpec
from wdsprep.records import MAIN, Sample
from wdsprep.sources import references
from wdsprep.sources.base import Context
from wdsprep.sources.choosing import IN_A_COLUMN, Scope, captions_in, choose_from_joined
from wdsprep.sources.conventions import LIST_OF_TAGS
from wdsprep.sources.unread_videos import moves
from wdsprep.text import first_few, plain_digits

Stretch = tuple[float, float | None]

BAD_SPAN = "bad_span"
_LONGEST_LIST = 1_000_000  # characters
_CLOCK = re.compile(r"(?:([0-9]{1,4}):)?([0-9]{1,4}):([0-5]?[0-9](?:[.,][0-9]+)?)")
_START_OF_TEXTS = re.compile(r"""\s*\[\s*['"]""")
_NUMBER = re.compile(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")


def as_list(value: Any) -> list[Any] | None:
    """A cell holds a list as it is, as JSON, or as Python prints it. None if it holds none."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "(")) and len(value) < _LONGEST_LIST:
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                value = parse(value.strip())
                break
    return list(value) if isinstance(value, list | tuple) else None


def seconds_in(value: Any) -> float | None:
    """Of a number, or of H:MM:SS.fff with or without its hours. None if it is no time."""
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal | datetime.time):
        return None
    text = plain_digits(str(value)).strip()
    if clock := _CLOCK.fullmatch(text):
        if clock[1] and int(clock[2]) > 59:
            return None
        return float(3600 * int(clock[1] or 0) + 60 * int(clock[2]) + Decimal(clock[3].replace(",", ".")))
    return float(text) if _NUMBER.fullmatch(text) and math.isfinite(float(text)) else None


def _shown(value: Any) -> str:
    return repr(str(value)[:60])


def _time(value: Any, name: str) -> float:
    if (seconds := seconds_in(value)) is None:
        raise Rejected(BAD_SPAN, f"its {name} has {_shown(value)}, which is neither seconds nor H:MM:SS.fff")
    return seconds


def _stretch(start: Any, end: Any, names: tuple[str, str]) -> Stretch:
    first, last = _time(start, names[0]), _time(end, names[1])
    if last <= first:
        raise Rejected(BAD_SPAN, f"it ends at {last:g} s, which is not after its start at {first:g} s")
    return first, last


def _from_a_pair(pair: Any, name: str) -> Stretch:
    if (times := as_list(pair)) is None or len(times) != 2:
        raise Rejected(BAD_SPAN, f"its {name} has {_shown(pair)}, which is not a start and an end")
    return _stretch(times[0], times[1], (name, name))


def _is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip()) or as_list(value) == []


def _cell(scope: Scope, reference: str) -> Any:
    """A time may stand in a field's place."""
    if seconds_in(reference) is not None:
        return reference
    if _is_blank(value := scope.raw(reference)):
        names = [*scope.sample.joined, *scope.sample.fields]
        known = f"its fields are {first_few(names, 20)}" if names else "no table or JSON file gives it any field"
        raise Rejected(BAD_SPAN, f"it has nothing in {reference}; {known}")
    return value


def _stretches(scope: Scope, start: str | None, end: str | None) -> tuple[list[Stretch], bool]:
    """Also whether the row holds a list of them, even of one."""
    if start and end:
        starts, ends = _cell(scope, start), _cell(scope, end)
        firsts, lasts = as_list(starts), as_list(ends)
        if firsts is None or lasts is None:
            return [_stretch(starts, ends, (start, end))], False
        if len(firsts) != len(lasts):
            raise Rejected(BAD_SPAN, f"it has {len(firsts)} times in {start} and {len(lasts)} in {end}")
        return [_stretch(first, last, (start, end)) for first, last in zip(firsts, lasts, strict=True)], True
    name = start or end or ""
    value = _cell(scope, name)
    if (entries := as_list(value)) is None:
        return [(_time(value, name), None) if start else _stretch(0, value, (name, name))], False
    if as_list(entries[0]) is None:
        return [_from_a_pair(entries, name)], False
    return [_from_a_pair(pair, name) for pair in entries], True


def _lists_of_captions(scope: Scope, count: int, context: Context) -> dict[str, list[Any]]:
    """By the names of their fields. Tags are of the whole video, however many there are."""
    spec, lists = scope.spec, {}
    names = references.fields_in([*context.joined_captions, spec.caption, *spec.caption_names, spec.caption_template])
    if not (context.joined_captions or spec.caption or spec.caption_names) and (usual := scope.usual_caption()):
        names.append(usual.name)
    for name in map(field_in, names):
        if LIST_OF_TAGS.search(name):
            continue
        if (entries := as_list(value := scope.raw(name))) is None:
            if isinstance(value, str) and _START_OF_TEXTS.match(value):
                raise Rejected(BAD_SPAN, f"its {name} has {_shown(value)}, which is a broken list")
            continue
        if len(entries) != count:
            raise Rejected(BAD_SPAN, f"it has {count} spans, and {len(entries)} entries in {name}")
        lists[name] = entries
    return lists


def _scope(sample: Sample, context: Context) -> Scope:
    """A table's caption stands before a caption file's, as it did when the row was read."""
    is_from_a_table = sample.origins.get("captions", "").startswith(IN_A_COLUMN)
    return Scope(sample, context.spec, sample.fields if is_from_a_table else {})


def _with_own_cells(sample: Sample, cells: Mapping[str, Any], context: Context) -> Sample:
    """They go where a name is looked up first."""
    sample = sample.replace(joined={**sample.joined, **cells}, fields={**sample.fields, **cells})
    scope = _scope(sample, context)
    if not context.joined_captions:
        return sample.replace(captions=captions_in(scope)[0])
    for value in filter(None, map(scope.value, context.joined_captions)):
        if (text := value.text()) and text.strip():
            return sample.replace(captions=(value.entries() if isinstance(context.spec.captions, int) else [text]))
    return sample.replace(captions=[])


def _is_a_still_without_times(scope: Scope, video: VideoSpec) -> bool:
    """A table may list pictures among its videos."""
    file = scope.sample.images.get(MAIN)
    if not file or file.is_streamed or not all(_is_blank(scope.raw(x)) for x in video.span_references.values()):
        return False
    return not moves(file.read())


def _spans_of(row: Sample, video: VideoSpec, context: Context) -> list[Sample]:
    scope = _scope(row, context)
    if _is_a_still_without_times(scope, video):
        return [row]
    stretches, is_a_list = _stretches(scope, video.start, video.end)
    lists = _lists_of_captions(scope, len(stretches), context) if is_a_list else {}
    spans = [row.replace(stretch=stretch) for stretch in stretches]
    if not lists:
        return spans
    return [
        _with_own_cells(span, {name: entries[number] for name, entries in lists.items()}, context)
        for number, span in enumerate(spans)
    ]


def with_spans(sample: Sample, video: VideoSpec, context: Context) -> list[Sample]:
    """One sample for each span of the row, in its order. They share the row's key and files. Raises Rejected."""
    if sample.earlier or not (video.start or video.end):
        return [sample]
    if not sample.further_rows:
        return _spans_of(sample, video, context)
    spans = []
    for row in (sample.replace(further_rows=()), *sample.further_rows):
        try:
            spans += _spans_of(choose_from_joined(row, context), video, context)
        except Rejected as rejected:
            spans.append(row.refused(rejected))
    return spans
