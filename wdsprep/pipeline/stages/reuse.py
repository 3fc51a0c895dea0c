"""Gives each sample those of its stored members whose input has not changed, so that they are not computed again.

The samples of a group that need the same work go on together, as a part of it. The writer puts the parts back into
their order, so a shard's samples lie as they would if nothing had been reused.
"""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from wdsprep.dataset.columns import CAPTION, MEASURES, RECORD, Column, Role, with_role
from wdsprep.dataset.corrections import CORRECTED, CORRECTS, still_stands
from wdsprep.dataset.identity import VIEW_HASHES
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.meaning import is_same, model_meaning
from wdsprep.errors import Rejected
from wdsprep.pipeline.stages.conditions import check_measures
from wdsprep.pipeline.stages.generated import REPLACED
from wdsprep.pipeline.stages.items import Group, Selected, StandIn
from wdsprep.pipeline.stages.prepare import record_of
from wdsprep.pipeline.stock import Lookup, Stock
from wdsprep.pipeline.work import Work
from wdsprep.records import CLIP, MAIN, Skip, Unit

_ALWAYS_NEW = (Role.CAPTION, Role.LABEL, Role.RECORD)
_OF_THE_PICTURE = ("sha256", "width", "height", "crop", "crop_top_left", "size", CLIP)  # the fields of a record


class _Input(NamedTuple):
    """What a column is made from, or what of that is the same in a sample as in the stored one."""

    views: Collection[str]
    captions: Collection[int]

    def covers(self, other: "_Input") -> bool:
        return all(view in self.views for view in other.views) and all(n in self.captions for n in other.captions)


def _input_of(column: Column, work: Work) -> _Input:
    if column.role is Role.MEASURES:
        return _Input(work.measured_views, ())
    encoder = next((encoder for encoder in work.encoders if encoder.name == column.encoder), None)
    views = [view.name for view in encoder.views] if encoder else [column.view or MAIN]
    return _Input(views, () if column.caption is None else [column.caption])


def _means_the_same(column: Column, stock: Stock, manifest: Manifest, work: Work) -> bool:
    stored = manifest.columns.get(column.name)
    if not (stored and is_same(stored.as_json(), column.as_json())):
        return False
    if stock.encoders is not None and column.encoder not in stock.encoders:
        return False
    own = [encoder for encoder in work.encoders if encoder.name == column.encoder]
    return all(is_same(model_meaning(x.model), model_meaning(manifest.models.get(x.name, {}))) for x in own)


def _same_views(record: Mapping[str, Any], stored: Mapping[str, Any], work: Work) -> list[str]:
    """A sample with no digest has none."""
    if not record.get("sha256") or any(record.get(name) != stored.get(name) for name in _OF_THE_PICTURE):
        return []
    hashes, stored_hashes = record.get(VIEW_HASHES, {}), stored.get(VIEW_HASHES, {})
    return [view for view in (MAIN, *work.recipe.views) if hashes.get(view) == stored_hashes.get(view)]


class _Supply:
    """What one stock has for one unit."""

    def __init__(self, stock: Stock, unit: Unit, work: Work) -> None:
        self._lookup, self._work = Lookup(stock, unit), work
        manifest = self._lookup.manifest
        costly = [x for x in work.columns if x.role not in _ALWAYS_NEW and x.encoder not in work.captioners]
        self._inputs = [(x, _input_of(x, work)) for x in costly if _means_the_same(x, stock, manifest, work)]
        self._telling = [x.name for x in with_role(manifest.columns.values(), Role.CAPTION, Role.RECORD)]

    def _unchanged(self, item: Selected, record: bytes, stored: Mapping[str, bytes]) -> _Input:
        numbers = range(self._work.recipe.source.caption_count)
        captions = [n for n in numbers if stored.get(CAPTION.of_caption(n).name) == item.sample.caption(n).encode()]
        return _Input(_same_views(json.loads(record), json.loads(stored[RECORD.name]), self._work), captions)

    def with_its_correction(self, item: Selected) -> Selected:
        lookup, sample = self._lookup, item.sample
        place = lookup.find(item.naming.key) if CORRECTED in lookup.manifest.notes and not sample.earlier else None
        stored = place and lookup.read(place, self._telling)
        record = json.loads(stored[RECORD.name]) if stored else {}
        if not (stored and still_stands(record, item.source_captions or sample.captions)):
            return item
        captions = [member.decode() for name, member in stored.items() if name != RECORD.name]
        return dataclasses.replace(
            item,
            sample=sample.replace(captions=[*captions, *sample.captions[len(captions) :]]),
            source_captions=record.get("source_captions"),
            stand_in=StandIn(replaced=record.get(REPLACED, "")),
            corrects=record[CORRECTS],
        )

    def members_for(self, item: Selected, record: bytes) -> dict[str, bytes]:
        """They include the new `record` if the picture is the stored one, which need not be proved sound again."""
        earlier, lookup = item.sample.earlier, self._lookup
        place = lookup.find(earlier.fields["key"], earlier.home) if earlier else lookup.find(item.naming.key)
        if not (place and (telling := lookup.read(place, self._telling))):
            return {}
        unchanged = self._unchanged(item, record, telling)
        columns = [column for column, made_from in self._inputs if unchanged.covers(made_from)]
        stored = lookup.read(place, [column.name for column in columns]) if columns else {}
        if stored is None:
            return {}
        lacking = {x.encoder for x in columns if x.needs_a_value and not stored[x.name]}
        members = {x.member: stored[x.name] for x in columns if x.encoder not in lacking}
        return members | ({RECORD.member: record} if MAIN in unchanged.views else {})


def _supplied(item: Selected, supplies: Sequence[_Supply], unit: Unit, work: Work) -> Selected | Skip:
    for supply in supplies:
        item = supply.with_its_correction(item)
    record, members = record_of(item, unit, work), dict[str, bytes]()
    for supply in reversed(supplies):
        members |= supply.members_for(item, record)
    try:
        if MEASURES.member in members:
            check_measures(json.loads(members[MEASURES.member]), work)
    except Rejected as rejected:
        return Skip.of(item.sample, rejected)
    return dataclasses.replace(item, reused=members)


def _parts(group: Group, supplies: Sequence[_Supply], unit: Unit, work: Work) -> Iterator[Group]:
    parts, skips = defaultdict[frozenset[str], list[Selected]](list), list(group.skips)
    for item in group.samples:
        if isinstance(supplied := _supplied(item, supplies, unit, work), Skip):
            skips.append(supplied)
        else:
            parts[frozenset(supplied.reused)].append(supplied)
    *others, last = list(parts.values()) or [[]]
    for samples in others:
        yield Group(samples, [], group.progress, is_continued=True)
    yield Group(last, skips, group.progress)


def reuse(groups: Iterable[Group], unit: Unit, work: Work) -> Iterator[Group]:
    """Where several stocks have a member, the first one's counts."""
    supplies = [_Supply(stock, unit, work) for stock in work.stocks]
    for group in groups:
        yield from _parts(group, supplies, unit, work) if supplies else [group]
