"""`--update --dry-run`: which samples would be added, changed and removed. The workers read them, and no model runs."""

import contextlib
import dataclasses
import json
from collections import Counter
from collections.abc import Iterator, Sequence

from wdsprep.captioning.stored import with_stored_answers
from wdsprep.dataset.columns import RECORD, Column, Role, with_role
from wdsprep.dataset.files import DamagedFile
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.opening import open_uncached
from wdsprep.dataset.reader import Reader
from wdsprep.errors import SourceError, UsageError
from wdsprep.jobs.receipts import Receipt
from wdsprep.pipeline.probe import events_of
from wdsprep.pipeline.stages.generated import TO_COME
from wdsprep.plan.difference import Difference, Entry, describe_changes
from wdsprep.plan.plan import Plan
from wdsprep.records import CLIP, Batch, Begin, End, Task, Unit
from wdsprep.run.drafting import Draft
from wdsprep.run.startup import Setup
from wdsprep.sources import is_downloaded
from wdsprep.sources.kinds import VOID
from wdsprep.text import counted

_MOST_SAMPLES = 100_000  # one process reads them


def _telling(columns: Sequence[Column]) -> list[Column]:
    """A sample is the same if these are. Its record has the digests of its files."""
    return with_role(columns, Role.CAPTION, Role.LABEL, Role.RECORD)


def _entry(key: str, columns: Sequence[Column], members: Sequence[bytes]) -> Entry:
    by_name = {column.name: data for column, data in zip(columns, members, strict=True)}
    record = json.loads(by_name[RECORD.name])
    moment = f" from {record[CLIP]['start']:.2f} s" if CLIP in record else ""
    return Entry(key, hash(frozenset(by_name.items())), f"{record['source_key']}{moment} in {record['source']}")


class Foresight:
    def __init__(self, setup: Setup, plan: Plan, old: Reader) -> None:
        self._setup, self._work, self._old = setup, dataclasses.replace(setup.work_for(plan), is_a_look=True), old
        self._difference, self._encoded = Difference(), Counter[str]()

    def _stored(self, unit: Unit) -> Iterator[Entry]:
        columns = _telling(list(self._old.columns.values()))
        for number in (number for number, shard in enumerate(self._old.shards) if shard.unit == unit.index):
            with contextlib.suppress(DamagedFile):
                for key, members in self._old.shard(number).scan([column.name for column in columns]):
                    yield _entry(key, columns, members)

    def look_at(self, unit: Unit, cap: int | None) -> int:
        """Returns how many samples it would have, which is at most `cap`."""
        columns, entries, encoded = _telling(self._work.columns), list[Entry](), Counter[str]()
        work = with_stored_answers(self._work, self._old, [unit.index])
        for event in events_of(Task(unit, cap), work) if unit.kind != VOID and cap != 0 else ():
            if isinstance(event, Begin):
                entries, encoded = [], Counter()
            elif isinstance(event, Batch) and event.keys:
                samples = zip(event.keys, *(event.members[column.member] for column in columns), strict=True)
                entries += [_entry(key, columns, members) for key, *members in samples]
                encoded.update(dict.fromkeys(self._setup.models.needed_by(event), len(event.keys)))
                for name in work.captioners:
                    encoded[name] += event.members[Column.generated(name).member].count(TO_COME.encode())
            elif isinstance(event, End) and event.failure:
                raise (UsageError if event.ends_job else SourceError)(f"{unit.label}: {event.failure.error}")
        self._difference.compare(self._stored(unit), entries)
        self._encoded += encoded
        return len(entries)

    def lines(self) -> list[str]:
        names = self._difference.names
        lines = [f"  {kind}: {name}" for kind, own in names.items() for name in sorted(own)]
        lines.append(describe_changes({kind: len(own) for kind, own in names.items()}))
        runs = [f"{encoder} on {counted(count, 'sample')}" for encoder, count in sorted(self._encoded.items())]
        return [*lines, f"Models that would run: {', '.join(runs) or 'none'}."]


def _fits(receipt: Receipt, cap: int | None) -> bool:
    """Whether a limit leaves the unit as it is."""
    return cap is None or receipt.written == cap or (receipt.written < cap and not receipt.partial)


def list_changes(setup: Setup, draft: Draft, old: Manifest, location: str, share: Sequence[Unit]) -> list[Unit]:
    """Prints them. Returns the units that were not looked at, since they would have to be downloaded or are too many.

    A unit that a killed update has finished is not the old version's, and is looked at like a pending one.
    """
    foresight = Foresight(setup, draft.plan, Reader(open_uncached(location, 1), old, is_finished=False))
    known, limit = {shard.sha256 for shard in old.shards}, draft.plan.recipe.limit
    stored_units, kept, looked_at, left = {shard.unit for shard in old.shards}, 0, 0, []
    for unit in share:
        receipt, cap = draft.receipts.get(unit.index), limit and max(0, limit - kept)
        if receipt and known.issuperset(shard.sha256 for shard in receipt.shards) and _fits(receipt, cap):
            kept += receipt.written
        elif cap == 0 and unit.index not in stored_units:
            continue
        elif unit.access is None and unit.kind != VOID:
            kept += receipt.written if receipt else 0
        elif is_downloaded(unit) or looked_at >= _MOST_SAMPLES:
            left.append(unit)
            kept += unit.estimate
        else:
            count = foresight.look_at(unit, cap)
            kept, looked_at = kept + count, looked_at + count
    setup.site.console.say("\n".join(foresight.lines()))
    if left:
        setup.site.console.say(f"That leaves out {counted(len(left), 'unit')}, which a dry run does not read whole.")
    return draft.pending(left)
