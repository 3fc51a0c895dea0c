"""Finds a shard's new values in the first pass's scratch dataset, by KEY."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from wdsprep.changing.rewriting import NewValues, Values
from wdsprep.dataset.columns import CAPTION, RECORD, Column, Role, with_role
from wdsprep.dataset.corrections import CORRECTED, CORRECTS, corrected_by
from wdsprep.dataset.identity import VIEW_HASHES
from wdsprep.dataset.shard_reader import ShardReader
from wdsprep.deriving.new_columns import NewColumns
from wdsprep.deriving.whereabouts import Whereabouts
from wdsprep.records import Shape, shape_in


def _with_true_digests(new: bytes, old: bytes, stored_views: Collection[str | None]) -> bytes:
    """A view's file may have been edited since its stored columns were made, and an update must still see that."""
    record, before = json.loads(new), json.loads(old).get(VIEW_HASHES, {})
    if VIEW_HASHES not in record:
        return new
    of_new_views = {view: sha256 for view, sha256 in record[VIEW_HASHES].items() if view not in stored_views}
    record[VIEW_HASHES] = {view: sha256 for view, sha256 in before.items() if view in stored_views} | of_new_views
    return json.dumps({name: value for name, value in record.items() if value or name != VIEW_HASHES}).encode()


def _new_record(old: bytes, new: bytes) -> bytes | None:
    """None if it says the same. The digest of a new view's file is no reason to rewrite a shard.

    But a dropped view of that name may have left the digest of another file, by which an update would go.
    """
    before, after = json.loads(old), json.loads(new)
    del after["finding"]
    hashes = after.get(VIEW_HASHES, {})
    are_true = all(hashes.get(view, sha256) == sha256 for view, sha256 in before.get(VIEW_HASHES, {}).items())
    if are_true and before | {VIEW_HASHES: None} == after | {VIEW_HASHES: None}:
        return None
    return json.dumps(after).encode()


def _marked_as_corrected(new: bytes, old: bytes, captions: Sequence[bytes]) -> bytes:
    record = {name: value for name, value in json.loads(new).items() if name != CORRECTS}
    return json.dumps(record | {CORRECTS: corrected_by(json.loads(old), [x.decode() for x in captions])}).encode()


def _new_member(column: Column, old: Values, new: Values) -> bytes | None:
    """None if the stored one stays. A model's result stays unless its caption changes, since last digits may differ."""
    before, after = old[column.name], new[column.name]
    if column.role is Role.RECORD:
        return _new_record(before, after)
    if column.encoder and before:
        caption = None if column.caption is None else CAPTION.of_caption(column.caption).name
        return after if caption and old.get(caption, b"") != new.get(caption, b"") else None
    return None if before == after else after


class ShardValues(NewValues):
    """A sample that was not computed keeps what it has, and has no value in the new columns."""

    def __init__(
        self,
        shard: ShardReader,
        columns: Sequence[Column],
        replaceable: Collection[str],
        scratch: NewColumns,
        whereabouts: Whereabouts,
        corrected: Sequence[str],
    ) -> None:
        """`corrected` names the caption columns that a table corrects, less the variants of tags."""
        super().__init__(shard.record.samples)
        self._shard, self._scratch, self._corrected = shard, scratch, corrected
        self._added = [x for x in columns if x.name not in shard.columns]
        self._replaceable = [x for x in columns if x.name in shard.columns and x.name in replaceable]
        self._captions = [column.name for column in with_role(shard.columns.values(), Role.CAPTION)]
        self.fates = [whereabouts.of(key) for key in shard.keys]
        self._places = [fate.place for fate in self.fates]
        places = list(filter(None, self._places))
        scratch.keep_open(len({number for number, _ in places}))
        self.notes = sum(map(Counter, map(scratch.notes, places)), Counter[str]())
        for column in with_role(self._added, Role.GENERATED):  # an empty text is not counted as a missing value
            self.notes[f"{column.encoder}_unasked"] = len(self._places) - len(places)
        self.runtime = scratch.runtime(places[0]) if places else None
        for row, new in self._computed() if self._replaceable else ():
            self.replaced.update(replacements := self._replacements(row, new))
            if RECORD.name in replacements:
                before, after = shard.read(row, [RECORD.name])[1][0], replacements[RECORD.name]
                self.notes[CORRECTED] += (CORRECTS in json.loads(after)) - (CORRECTS in json.loads(before))

    def _computed(self) -> Iterator[tuple[int, Values]]:
        step, columns = self._scratch.samples_at_once, self._scratch.reader.columns.values()
        for start in range(0, len(self._places), step):
            places = self._places[start : start + step]
            found = self._scratch.read(list(filter(None, places)))
            for row, place in enumerate(places, start):
                yield row, {column.name: found[place][column.member] for column in columns} if place else {}

    def _replacements(self, row: int, new: Values) -> Values:
        if not (new and self._replaceable):
            return {}
        names = [column.name for column in self._replaceable]
        old = dict(zip(names, self._shard.read(row, names)[1], strict=True))
        old = {name: new[name] for name in self._captions if name in new} | old  # those that cannot be replaced
        if RECORD.name in old:
            stored_views = {column.view for column in self._shard.columns.values()}
            new = new | {RECORD.name: _with_true_digests(new[RECORD.name], old[RECORD.name], stored_views)}
        if any(old[name] != new[name] for name in self._corrected):
            captions = [old[name] for name in self._corrected]
            new = new | {RECORD.name: _marked_as_corrected(new[RECORD.name], old[RECORD.name], captions)}
        members = {column.name: _new_member(column, old, new) for column in self._replaceable}
        return {name: member for name, member in members.items() if member is not None}

    def __iter__(self) -> Iterator[tuple[Values, Shape | None]]:
        for row, new in self._computed():
            values = {column.name: new[column.name] for column in self._added if new}
            if self.replaced:
                values |= self._replacements(row, new)
            yield values, shape_in(json.loads(values[RECORD.name])) if RECORD.name in values else None
