"""Every kind of input, as units of samples.

A kind is a module with two functions:

    add_units(found, context, listing)  once per job: cut a File, or a folder's Tree, into units
    read(unit, context)                 in a worker: yield a Sample or a Skip for all that the unit holds

It may have a third, `fetch(unit, context)`, which a worker calls in the background for its next unit.
"""

import dataclasses
import importlib
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

from wdsprep.errors import SourceError, UsageError
from wdsprep.records import Sample, Skip, Unit
from wdsprep.sources.spec import Context, Listing, Tree
from wdsprep.storage.files import File

VOID = "void"  # the kind of a planned slice that its source lost before it was encoded
_KINDS = {
    "tar": "tars",
    "folder": "folders",
    "zip": "zips",
    "parquet": "parquet",
    "urls": "urls",
    "coco": "coco",
    "prepared": "prepared",
}


def _module(kind: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_KINDS[kind]}")


def list_units(sources: Sequence[str], context: Context, listing: Listing) -> None:
    from wdsprep.sources.locate import locate

    def list_one(item: tuple[str, File | Tree]) -> Listing:
        kind, found = item
        own = dataclasses.replace(listing, units=[], classes=[], numbered=False)
        try:
            _module(kind).add_units(found, context, own)
        except SourceError as error:  # its units cannot be numbered, so the job cannot start
            raise SourceError(f"{(found.root if isinstance(found, Tree) else found).name}: {error}") from None
        return own

    items = locate(sources, context, listing.warn)
    listing.files, listing.rows = len(items), context.spec.rows
    slow = not listing.rows and any(kind != "tar" for kind, _ in items[1:])
    with ThreadPoolExecutor(8) as pool:
        for own in pool.map(list_one, items) if slow else map(list_one, items):
            listing.units += own.units
            listing.classes += own.classes if own.numbered else sorted(own.classes)
            listing.numbered |= own.numbered
            listing.captions, listing.labels = listing.captions or own.captions, listing.labels or own.labels
            if (rows := own.rows) is not None:
                listing.rows = rows
    listing.classes = list(dict.fromkeys(listing.classes)) if listing.numbered else sorted(set(listing.classes))
    if not listing.units:
        raise UsageError("the sources hold no samples")
    if context.spec.rows and not any(unit.kind == "urls" for unit in listing.units):
        raise UsageError("--rows is for URL lists; for other sources use --limit")


def fetcher(unit: Unit) -> Callable[[Unit, Context], object] | None:
    return getattr(_module(unit.kind), "fetch", None) if unit.access is not None else None


def read_unit(unit: Unit, context: Context) -> Generator[Sample | Skip, None, None]:
    if unit.kind == VOID:
        return
    if unit.access is None:
        raise SourceError("it is in the plan, but not among this call's sources")
    yield from _module(unit.kind).read(unit, context)
