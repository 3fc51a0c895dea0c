"""Finds the image files that a few stored samples were made from. It downloads nothing."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wdsprep import sources
from wdsprep.audit.state import State
from wdsprep.dataset.columns import MEASURES, RECORD
from wdsprep.errors import ReadAgain, Rejected, UsageError
from wdsprep.media.images.decode import Decoded, decode_whole, pillow_settings, read_header
from wdsprep.plan.revisiting import Parent, listed_again
from wdsprep.recipe import Recipe
from wdsprep.records import MAIN, Sample, Unit
from wdsprep.run.options import Options
from wdsprep.run.site import Site
from wdsprep.sources.base import Context
from wdsprep.text import storable

Place = tuple[int, int]  # a sample's shard and row


@dataclass(frozen=True)
class _Wanted:
    key: str
    record: Mapping[str, Any]
    sha256: str | None

    def is_from(self, sample: Sample, data: bytes, context: Context) -> bool:
        """Names may repeat, so the hash decides, or else the size."""
        if self.sha256:
            return hashlib.sha256(data).hexdigest() == self.sha256
        size = sample.original_size or read_header(data, context.limits).size
        return size == (self.record["width"], self.record["height"])


def _wanted(state: State, place: Place) -> _Wanted:
    names = [column.name for column in (RECORD, MEASURES) if column.name in state.store.columns]
    key, stored = state.store.sample(*place, names)
    return _Wanted(
        key, stored[RECORD.name], stored[RECORD.name].get("sha256") or stored.get(MEASURES.name, {}).get("sha256")
    )


def _samples_of(unit: Unit, context: Context) -> Iterator[object]:
    try:
        yield from sources.read_unit(unit, context)
    except ReadAgain:
        yield from sources.read_unit(unit, context, again=True)


def _search(unit: Unit, wanted: Sequence[_Wanted], context: Context, recipe: Recipe) -> dict[str, Decoded]:
    """Reads the unit only as far as the last of them."""
    names, found = {one.record["source_key"] for one in wanted}, dict[str, Decoded]()
    context = dataclasses.replace(context, is_wanted=lambda sample: storable(sample.key) in names, may_download=False)
    for sample in _samples_of(unit, context):
        if not isinstance(sample, Sample) or not context.is_wanted(sample):
            continue
        with contextlib.suppress(Rejected), pillow_settings():
            data = sample.images[MAIN]()
            for one in wanted:
                if one.record["source_key"] == storable(sample.key) and one.is_from(sample, data, context):
                    found[one.key] = decode_whole(data, read_header(data, context.limits), recipe.image)
        if len(found) == len(wanted):
            break
    return found


def find_originals(state: State, places: Sequence[Place], options: Options) -> Iterator[tuple[str, Decoded]]:
    """Each sample's key and whole image. `options.source` and `options.raw` say where the sources are now."""
    parent = Parent.at(state.ledger.folder.location(""))
    if not (state.plan and parent.origins):
        raise UsageError(f"{parent.name} does not say where its images are")
    context = Site.at(state.ledger.folder, state.plan.recipe, options).context
    lacking = [_wanted(state, place) for place in places]
    for origin in parent.origins:
        for unit in listed_again(origin, parent, context):
            wanted = [one for one in lacking if one.record["source"] == unit.source]
            if wanted and unit.access is not None:
                found = _search(unit, wanted, origin.reading.context(context), state.plan.recipe)
                lacking = [one for one in lacking if one.key not in found]
                yield from found.items()
