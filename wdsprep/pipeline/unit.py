"""One unit through the stages, and the account of how that went."""

import contextlib
import dataclasses
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import webdataset

from wdsprep.errors import (
    Blame,
    Corrupt,
    NotDamage,
    ReadAgain,
    SourceError,
    Unreachable,
    UsageError,
    blame_for,
    describe,
)
from wdsprep.pipeline.stages.ask import ask
from wdsprep.pipeline.stages.decode import decode
from wdsprep.pipeline.stages.group import group
from wdsprep.pipeline.stages.items import Quota
from wdsprep.pipeline.stages.prepare import prepare
from wdsprep.pipeline.stages.read import read
from wdsprep.pipeline.stages.reuse import reuse
from wdsprep.pipeline.stages.select import reading_context, select
from wdsprep.pipeline.work import Work
from wdsprep.records import Begin, End, Event, Failure, Sightings, Task, Unit
from wdsprep.sources import check_unchanged, read_unit
from wdsprep.sources.base import Context, source_of
from wdsprep.sources.content import ContentMeter

T = TypeVar("T")


@dataclass
class _Account:
    """Counts what a source gave, and ends the unit early at damage that the user has accepted."""

    context: Context
    read: int = 0
    damage: str = ""

    def follow(self, items: Iterable[T]) -> Iterator[T]:
        try:
            for item in items:
                self.read += 1
                yield item
        except (SourceError, OSError) as error:
            if isinstance(error, Corrupt) or not self.context.accepts(error):
                raise
            self.damage = describe(error)


def _one_reading(task: Task, work: Work, seen: Sightings, again: bool) -> Generator[Event, None, End]:
    unit, source = task.unit, source_of(task.unit.kind)
    quota, account, meter = Quota(task.cap), _Account(work.context), ContentMeter()
    making_batches = [
        partial(group, batch_size=work.batch_size_for, quota=quota),
        partial(reuse, unit=unit, work=work),
        partial(decode, work=work, quota=quota),
        partial(prepare, task=task, work=work),
    ]
    yield Begin(unit.index)
    with contextlib.closing(read_unit(unit, reading_context(work, unit), again)) as samples:
        yield from webdataset.DataPipeline(
            partial(read, meter.watch(samples), source, quota, seen, task.thorough, work),
            partial(select, task=task, work=work, quota=quota),
            account.follow,
            *([partial(ask, task=task, work=work, quota=quota)] if work.asked else making_batches),
        )
    return End(unit.index, account.read, quota.is_filled_by(0), account.damage, content=meter.result())


def _whole_reading(task: Task, work: Work, seen: Sightings) -> Generator[Event, None, End]:
    try:
        try:
            return (yield from _one_reading(task, work, seen, again=False))
        except ReadAgain:
            return (yield from _one_reading(task, work, seen, again=True))
    except Corrupt as error:
        if not work.context.accepts(error):
            raise
        yield Begin(task.unit.index)  # none of its samples can be trusted
        return End(task.unit.index, damage=describe(error))


def _failure(unit: Unit, error: Exception) -> Failure:
    """A source that is rewritten while it is read only looks damaged."""
    if blame_for(error) is Blame.SOURCE and not isinstance(error, Unreachable):
        try:
            check_unchanged(unit)
        except NotDamage as change:
            error = change
        except OSError:
            pass
    return Failure(blame_for(error), describe(error))


def run_unit(task: Task, work: Work) -> Generator[Event, None, None]:
    """Begin, batches, End. A second Begin voids what came before it. No fault of the unit's escapes."""
    unit, seen = task.unit, Sightings()
    work = dataclasses.replace(work, context=work.context.for_task(task))
    try:
        end = yield from _whole_reading(task, work, seen)
        check_unchanged(unit)  # last of all, so that all that was read is of the planned version
    except Exception as error:
        end = End(unit.index, failure=_failure(unit, error), ends_job=isinstance(error, UsageError))
    yield dataclasses.replace(end, seen=seen)
