"""Every kind of input, as units of samples.

A kind is a module with two functions:

    add_units(file, context, listing)   once per job: cut a file or folder into units
    read(unit, context)                 in a worker: yield a Sample or a Skip for all that the unit holds
"""

import importlib
from collections.abc import Generator, Sequence
from types import ModuleType

from wdsprep.errors import SourceError, UsageError
from wdsprep.records import Sample, Skip, Unit
from wdsprep.sources.spec import Context, Listing

VOID = "void"  # the kind of a planned slice that its source lost before it was encoded
_KINDS = {
    "tar": "tars",
}


def _module(kind: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_KINDS[kind]}")


def list_units(sources: Sequence[str], context: Context, listing: Listing) -> None:
    from wdsprep.sources.locate import locate

    files = locate(sources, context, listing.warn)
    listing.files = len(files)
    for kind, file in files:
        _module(kind).add_units(file, context, listing)
    if not listing.units:
        raise UsageError(f"{', '.join(file.name for _, file in files[:3])} holds no samples")


def read_unit(unit: Unit, context: Context) -> Generator[Sample | Skip, None, None]:
    if unit.kind == VOID:
        return
    if unit.access is None:
        raise SourceError("it is in the plan, but not among this call's sources")
    yield from _module(unit.kind).read(unit, context)
