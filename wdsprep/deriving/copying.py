"""The second pass: copies a parent's shard with the new columns joined in by KEY. The writer is that of `remix`."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from wdsprep.dataset import keys, layout
from wdsprep.dataset.columns import RECORD, Role, with_role
from wdsprep.dataset.past import NO_NAMES, Line
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.takedowns import IN_DROP_LIST
from wdsprep.dataset.view_sizes import sides_of
from wdsprep.deriving.new_columns import Members, NewColumns
from wdsprep.deriving.samples import open_parent
from wdsprep.deriving.whereabouts import Fate, Whereabouts
from wdsprep.errors import Blame, NotDamage, OutputError, SourceError, describe
from wdsprep.jobs.passes import UnitQueue
from wdsprep.jobs.ranks.messages import Message
from wdsprep.plan.plan import Plan
from wdsprep.records import Batch, Begin, End, Failure, Shape, Task, Unit, shape_in
from wdsprep.remixing.copy.packed import BATCH_BYTES, Packed, pack
from wdsprep.remixing.copy.writing import ONLY_COPIED, CopiedBatch, DroppedBatch, RemixWriter
from wdsprep.remixing.decide.facts import Facts
from wdsprep.run.coordination.posting import UnitPass
from wdsprep.run.site import Site
from wdsprep.sources.kinds import VOID
from wdsprep.storage import Folder

NO_ORIGINAL = "no_original"
SEARCHED_IN_VAIN = f"{layout.STATE}/searched-in-vain"  # marks a scratch dataset that lacks a picture


class CopyOrder(Message, frozen=True):
    """What rank 0 knows when the first pass is over."""

    plan: dict[str, Any]  # the new dataset's outline
    whereabouts: str


class _ShardCopy:
    """One unit."""

    def __init__(self, unit: Unit, parent: Reader, plan: Plan, new: NewColumns, whereabouts: Whereabouts) -> None:
        self._unit, self._plan, self._new, self._shard = unit, plan, new, parent.shard(unit.access.shard)
        self._fates = whereabouts.of_shard(unit, parent)
        self._telling = with_role(parent.columns.values(), Role.MEASURES, Role.RECORD)
        self._order = [column.member for column in plan.columns]
        self.places = [fate.place for fate in self._fates if fate.place]
        self.lacks_a_picture = not all(fate.place or fate.skip for fate in self._fates)

    def _facts(self, row: int) -> Facts:
        key, members = self._shard.read(row, [column.name for column in self._telling])
        return Facts(key, {column.member: data for column, data in zip(self._telling, members, strict=True)})

    def skips(self, accepts_missing: bool) -> list[Line]:
        skips = []
        for row, fate in enumerate(self._fates):
            if fate.place:
                continue
            facts = self._facts(row)
            record = facts.record
            if not (fate.skip or accepts_missing):
                raise NotDamage(
                    f"the picture {record['source_key']} of {record['source']} is gone, or has changed. Say where "
                    "it is with --source, or add --accept-damaged to leave out the samples without one"
                )
            reason, detail = NO_ORIGINAL, "its picture is gone, or has changed"
            if fate.skip:
                reason, detail = fate.skip["reason"], fate.skip["detail"]
            line = facts.line | (NO_NAMES if reason == IN_DROP_LIST else {})
            skips.append(line | {"reason": reason, "detail": detail, "source": record["source"]})
        return skips

    def _joined(self, key: str, kept: Members, fate: Fate, new: Members) -> tuple[bytes, Shape]:
        """The sample in tar form, and its bucket."""
        record = json.loads(new[RECORD.member])
        del record["finding"]
        if fate.new_key:
            keys.note_change(record, key)
        members = kept | new | {RECORD.member: json.dumps(record).encode()}
        return pack(fate.new_key or key, {name: members[name] for name in self._order}), sides_of(shape_in(record))

    def _samples(self) -> Iterator[tuple[bytes, Shape]]:
        kept = [column for column in self._plan.kept if column != RECORD]
        stored = zip(self._shard.scan([column.name for column in kept]), self._fates, strict=False)
        for start in range(0, len(self._fates), step := self._new.samples_at_once):
            computed = self._new.read([fate.place for fate in self._fates[start : start + step] if fate.place])
            for (key, members), fate in itertools.islice(stored, step):
                if fate.place:
                    by_member = {column.member: data for column, data in zip(kept, members, strict=True)}
                    yield self._joined(key, by_member, fate, computed[fate.place])

    def batches(self) -> Iterator[Batch]:
        """A shard ends between two batches, so they are small beside it."""
        most, count = min(BATCH_BYTES, self._plan.recipe.shard_bytes // 16), 0
        waiting, size = list[tuple[bytes, Shape]](), 0
        for sample in itertools.chain(self._samples(), [None]):
            if waiting and (sample is None or size + len(sample[0]) > most):
                pieces, buckets = zip(*waiting, strict=True)
                count += len(waiting)
                packed, progress = Packed(pieces, self._order), count / len(self._fates)
                yield CopiedBatch(self._unit.index, packed=packed, sizes=np.array(buckets), progress=progress)
                waiting, size = [], 0
            if sample:
                waiting.append(sample)
                size += len(sample[0])


class JoiningPass(UnitPass):
    orders = (CopyOrder,)

    def __init__(self, site: Site, scratch: Folder) -> None:
        super().__init__()
        self._site, self._scratch, self._runtime = site, scratch, ONLY_COPIED
        self._parent = functools.lru_cache(maxsize=1)(open_parent)

    def obey(self, order: Message, rank: int) -> None:
        assert isinstance(order, CopyOrder)
        self._plan, self._whereabouts_name = Plan.from_json(order.plan), order.whereabouts
        self._site.ledger.follow(self._plan.generation)

    @functools.cached_property
    def _new(self) -> NewColumns:
        return NewColumns(self._scratch)

    @functools.cached_property
    def _whereabouts(self) -> Whereabouts:
        return Whereabouts(self._scratch, self._whereabouts_name)

    def _copy(self, unit: Unit, writer: RemixWriter, must_stop: Callable[[], bool]) -> End | None:
        if unit.kind == VOID or not unit.estimate:
            return End(unit.index)
        copy = _ShardCopy(unit, self._parent(unit.access.parent), self._plan, self._new, self._whereabouts)
        accepts_missing = self._site.options.accept_damaged
        if copy.lacks_a_picture and not accepts_missing:
            self._scratch.write(SEARCHED_IN_VAIN, b"")
        skips = copy.skips(accepts_missing)
        self._new.keep_open(len({shard for shard, _ in copy.places}))
        if skips:
            writer.put(DroppedBatch(unit.index, lines="".join(json.dumps(skip) + "\n" for skip in skips).encode()))
        for notes in filter(None, map(self._new.notes, copy.places)):
            writer.put(Batch(unit.index, notes=notes))
        for batch in copy.batches():
            if must_stop():
                return None
            writer.put(batch)
        self._runtime = self._new.runtime(copy.places[0]) if copy.places else ONLY_COPIED
        return End(unit.index, read=len(copy.places) + len(skips))

    def work(self, units: UnitQueue[Unit]) -> None:
        tasks: dict[int, Task] = {}
        with RemixWriter(self._plan, self._site.ledger, tasks, self.tally, lambda: self._runtime) as writer:
            for unit in units:
                tasks[unit.index] = Task(unit)
                writer.put(Begin(unit.index))
                try:
                    end = self._copy(unit, writer, units.must_stop)
                except OutputError:
                    raise
                except (OSError, SourceError) as error:
                    end = End(unit.index, failure=Failure(Blame.CALL, describe(error)))
                if end:
                    writer.put(end)
