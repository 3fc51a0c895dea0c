"""Reads sources outside of a run, to tell what they hold now. Nothing is decoded."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from wdsprep.errors import ReadAgain, Rejected, SourceError, Unreachable
from wdsprep.records import MAIN, Content, Sample, Sightings, Skip, Unit
from wdsprep.sources import read_unit
from wdsprep.sources.base import Context, source_of
from wdsprep.sources.content import has_content, picture_digest

T = TypeVar("T")

THREADS = 8  # for the units that are looked at together
_SAMPLES_TO_SIGHT = 32


def can_be_read_again(unit: Unit) -> bool:
    """Whether that is possible in this call, and fetches no picture from a URL of its own."""
    return unit.access is not None and source_of(unit.kind).holds_its_pictures(unit.access)


def may_change_unseen(unit: Unit) -> bool:
    """Whether it has local files. Their sizes and times prove nothing, and a table's version does not cover them."""
    return can_be_read_again(unit) and source_of(unit.kind).is_local(unit.access)


def look(unit: Unit, context: Context, at: Callable[[Iterator[Sample | Skip]], T]) -> T:
    try:
        with contextlib.closing(read_unit(unit, context)) as items:
            return at(items)
    except ReadAgain:
        if context.wants_only_the_start:
            return look(unit, dataclasses.replace(context, wants_only_the_start=False), at)
    with contextlib.closing(read_unit(unit, context, again=True)) as items:
        return at(items)


@contextlib.contextmanager
def _unless_damaged() -> Iterator[None]:
    """Damage is for the run to report. A source that is out of reach must not pass for another one."""
    try:
        yield
    except SourceError as error:
        if isinstance(error, Unreachable):
            raise


def gives(unit: Unit, content: Content, is_cut_short: bool, context: Context) -> bool:
    """Whether the unit's source still gives what it gave when the unit was encoded."""
    with _unless_damaged():
        return look(unit, context, lambda items: has_content(items, content, is_cut_short))
    return False


def first_pictures(units: Sequence[Unit], context: Context, count: int) -> set[str]:
    """The digests of the pictures among a source's first `count` samples."""
    pictures, context = set[str](), dataclasses.replace(context, wants_only_the_start=True)

    def note(items: Iterator[Sample | Skip]) -> int:
        read = 0
        for item in itertools.islice(items, count):
            read += 1
            if isinstance(item, Sample) and MAIN in item.images:
                with contextlib.suppress(Rejected):
                    pictures.add(picture_digest(item.key, item.images[MAIN].xxh3()))
        return read

    with _unless_damaged():
        for unit in filter(can_be_read_again, units):
            if (count := count - look(unit, context, note)) <= 0:
                break
    return pictures


def sight(units: Sequence[Unit], context: Context) -> Sightings:
    """What the first samples of these units have."""
    seen = Sightings()

    def note(items: Iterator[Sample | Skip]) -> None:
        for item in itertools.islice(items, _SAMPLES_TO_SIGHT):
            if isinstance(item, Sample):
                seen.note(item)

    for unit in filter(can_be_read_again, units):
        with _unless_damaged():
            look(unit, context, note)
    return seen
