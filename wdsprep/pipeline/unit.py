"""One unit through the stages, and the account of how that went."""

import contextlib
import dataclasses
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import webdataset

from wdsprep.errors import Corrupt, ReadAgain, SourceError, describe
from wdsprep.pipeline.stages.decode import decode
from wdsprep.pipeline.stages.group import group
from wdsprep.pipeline.stages.items import Quota
from wdsprep.pipeline.stages.prepare import prepare
from wdsprep.pipeline.stages.read import Sightings, read
from wdsprep.pipeline.stages.select import reading_context, select
from wdsprep.pipeline.work import Work
from wdsprep.plugins import PluginError
from wdsprep.records import Begin, End, Event, Task
from wdsprep.sources import read_unit
from wdsprep.sources.base import Context, Damage
from wdsprep.sources.kinds import source_of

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


def _one_reading(task: Task, work: Work, seen: Sightings, thorough: bool, again: bool) -> Iterator[Event]:
    unit, source = task.unit, source_of(task.unit.kind)
    quota, account = Quota(task.cap), _Account(work.context)
    has_joined_captions = bool(work.join and work.join.spec.caption)
    yield Begin(unit.index)
    with contextlib.closing(read_unit(unit, reading_context(work), again)) as samples:
        yield from webdataset.DataPipeline(
            partial(read, samples, source, quota, seen, thorough, has_joined_captions),
            partial(select, unit=unit, work=work),
            account.follow,
            partial(group, batch_size=work.batch_size, quota=quota, keep_order=source.keeps_order),
            partial(decode, work=work, quota=quota),
            partial(prepare, unit=unit, work=work),
        )
    yield End(unit.index, account.read, quota.is_filled_by(0), account.damage)


def run_unit(
    task: Task, work: Work, seen: Sightings | None = None, thorough: bool = True
) -> Generator[Event, None, None]:
    """Begin, batches, End. A second Begin voids what came before it. No fault of the unit's escapes."""
    index, seen = task.unit.index, seen or Sightings()
    if task.failed_before and work.context.damage is Damage.ACCEPTED_IF_LASTING:
        work = dataclasses.replace(work, context=dataclasses.replace(work.context, damage=Damage.ACCEPTED))
    try:
        try:
            yield from _one_reading(task, work, seen, thorough, again=False)
        except ReadAgain:
            yield from _one_reading(task, work, seen, thorough, again=True)
    except Exception as error:
        if isinstance(error, Corrupt) and work.context.accepts(error):  # none of its samples can be trusted
            yield from (Begin(index), End(index, damage=describe(error)))
        else:
            yield End(index, error=describe(error), ends_job=isinstance(error, PluginError))
