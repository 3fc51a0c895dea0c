"""Every kind of input, as units of samples.

names --finding.expand--> files --finding.detect--> kinds --Source.list_units--> units --Source.read--> samples

A source gives rows of fields and files, which `arranging` makes of loose files, and `choosing.py` resolves the
recipe's references in each row.
"""

import dataclasses
import functools
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic import TypeAdapter

from wdsprep.errors import NotDamage, SourceError, UsageError
from wdsprep.records import Account, Sample, Skip, Unit
from wdsprep.sources.base import Context, Listing, source_of
from wdsprep.sources.finding.locate import Found, locate
from wdsprep.sources.finding.own_shards import refuse_own_shards
from wdsprep.sources.kinds import VOID
from wdsprep.sources.span_doubts import watching_spans
from wdsprep.storage.files import File

NOT_NAMED = "it is in the plan, but not among this call's sources"


def _list_one(found: Found, context: Context, whole: Listing) -> Listing:
    own = dataclasses.replace(whole, units=[], classes=[], numbered=False, origins={}, beside=found.beside)
    own.account = Account()
    kind: str | None = found.kind
    try:
        while kind:
            kind = source_of(kind).list_units(found.place, context, own)
    except SourceError as error:  # its units cannot be numbered, so the job cannot start
        raise SourceError(f"{found.place.name}: {error}") from None
    return own


def _add(own: Listing, whole: Listing) -> None:
    whole.units += own.units
    if own.numbered:
        whole.classes += own.classes
    else:
        whole.classes += sorted(own.classes)
    whole.numbered |= own.numbered
    whole.captions |= own.captions
    whole.labels |= own.labels
    whole.origins = own.origins | whole.origins
    whole.account.add(own.account)
    whole.rows = own.rows


def list_units(names: Sequence[str], context: Context, listing: Listing) -> None:
    """Fills `listing` with the units of all that `names` stand for."""
    found = locate(names, context, listing.warn)
    if not context.spec.kind:
        refuse_own_shards(x.place for x in found if isinstance(x.place, File) and x.place.name not in listing.planned)
    listing.named, listing.rows = {item.place.name for item in found}, context.spec.rows
    list_one = functools.partial(_list_one, context=context, whole=listing)
    in_turn = context.spec.rows or not any(source_of(item.kind).is_opened_to_list for item in found[1:])
    with ThreadPoolExecutor(8) as pool:
        for own in map(list_one, found) if in_turn else pool.map(list_one, found):
            _add(own, listing)
    listing.classes = list(dict.fromkeys(listing.classes))
    if not listing.numbered:
        listing.classes.sort()
    if not listing.units:
        raise UsageError("the sources hold no samples")
    if context.spec.rows and not any(source_of(unit.kind).takes_rows for unit in listing.units):
        raise UsageError("--rows is for URL lists; for other sources use --limit")


def read_unit(unit: Unit, context: Context, again: bool = False) -> Generator[Sample | Skip, None, None]:
    """`again` says that the first reading raised ReadAgain."""
    if unit.access is None and unit.kind != VOID:
        raise NotDamage(NOT_NAMED)
    source = source_of(unit.kind)
    items = (source.read_again if again else source.read)(unit, unit.access, context)
    yield from watching_spans(items, unit.source, context) if context.video else items


def check_unchanged(unit: Unit) -> None:
    """Raises NotDamage if the unit's file is no longer what was planned."""
    if unit.access is not None and (file := source_of(unit.kind).file_of(unit.access)):
        file.check_unchanged()


def is_downloaded(unit: Unit) -> bool:
    return unit.access is not None and source_of(unit.kind).is_downloaded


def fetch_unit(unit: Unit, context: Context) -> Any:
    return source_of(unit.kind).fetch(unit, unit.access, context)


@functools.cache
def _adapter(kind: str) -> TypeAdapter[Any]:
    access_type: Any = source_of(kind).access_type
    return TypeAdapter(access_type | None)


def access_as_json(unit: Unit) -> Any:
    """For the message that hands a unit to another rank."""
    return _adapter(unit.kind).dump_python(unit.access)


def with_access(unit: Unit, access: Any) -> Unit:
    return dataclasses.replace(unit, access=_adapter(unit.kind).validate_python(access))
