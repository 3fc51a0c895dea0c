"""In format 1, every picture was one sample, all splits were read, and no folder's name meant more than a class."""

from collections.abc import Iterator, Mapping
from typing import Any

Json = Mapping[str, Any]

_AS_THEN = {"samples": "pictures", "splits": ("all",), "repeats": False}


def source_as_today(source: Json) -> dict[str, Any]:
    return {**_AS_THEN, "splits": ["all"], **source}


def reading_to_keep(stored: Json, given: Json) -> Iterator[tuple[str, Any]]:
    """Paths and values with which the call that began such a dataset reads its sources as it did then."""
    if _AS_THEN.items() <= {name: stored["source"][name] for name in _AS_THEN}.items():
        yield from ((f"source.{x}", value) for x, value in _AS_THEN.items() if x not in given.get("source", {}))
