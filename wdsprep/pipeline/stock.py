"""Stored datasets whose members spare a job its work, and how a worker finds a sample in them."""

import contextlib
import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel, field_serializer

from wdsprep.dataset.files import DamagedFile
from wdsprep.dataset.manifest import Manifest, Runtime
from wdsprep.dataset.opening import open_uncached, read_manifest
from wdsprep.dataset.reader import Place, Reader
from wdsprep.errors import NotDamage
from wdsprep.records import Unit
from wdsprep.storage.liveness import beat

_SHARDS_AT_ONCE = 4
_HOMES_AT_ONCE = 16
_NEIGHBOURS = 200_000  # so many samples of other units are searched for one that has left its own


class Stock(BaseModel, frozen=True):
    """One version of a dataset. Whoever names it vouches that its views and its seed are the job's."""

    location: str  # it may hold credentials
    digest: str  # of its manifest
    runtime: Runtime | None
    encoders: frozenset[str] | None = None  # only their columns may be reused; with None, all may
    units: frozenset[int] | None = None  # only their shards
    parent: str = ""  # its name, if the job's samples come from its shards. Otherwise the two have the same sources.

    @field_serializer("encoders", "units")
    def _as_list(self, names: frozenset[Any] | None) -> list[Any] | None:
        """It travels to the other ranks as JSON."""
        return None if names is None else sorted(names)

    def __hash__(self) -> int:
        return hash((self.location, self.digest))

    @classmethod
    def of(cls, location: str, manifest: Manifest, **limits: object) -> "Stock":
        fields = {"location": location, "digest": manifest.digest, "runtime": next(iter(manifest.runtimes), None)}
        return cls.model_validate(fields | limits)


class _Opened(NamedTuple):
    reader: Reader
    shards: dict[str, list[int]]  # by home, which is the source of the units that their samples come in


@functools.lru_cache(maxsize=8)
def _opened_by(process: int, stock: Stock) -> _Opened:
    """A worker reads a manifest once. If another job has replaced it since, nothing is reused."""
    files = open_uncached(stock.location, _SHARDS_AT_ONCE)
    manifest, shards = read_manifest(files, even_if_changing=True), defaultdict(list)
    for number, shard in enumerate(manifest.shards if manifest.digest == stock.digest else ()):
        if stock.units is None or shard.unit in stock.units:
            shards[f"{stock.parent}/{shard.name}" if stock.parent else shard.source].append(number)
    return _Opened(Reader(files, manifest, is_finished=False, shards_at_once=_SHARDS_AT_ONCE), dict(shards))


@contextlib.contextmanager
def _unless_damaged() -> Iterator[None]:
    """What is damaged is computed again. A store that is out of reach is no fault of the unit's source."""
    try:
        yield
    except DamagedFile:
        pass
    except OSError as error:
        raise NotDamage(str(error)) from None


class _Places:
    """The KEYs of some shards. No shard's index is read until a KEY is in none of those before it."""

    def __init__(self, reader: Reader, shards: Sequence[int]) -> None:
        self._reader, self._unread, self._places = reader, iter(shards), dict[str, Place]()

    def of(self, key: str) -> Place | None:
        while key not in self._places and (number := next(self._unread, None)) is not None:
            beat()
            with _unless_damaged():
                self._places |= {own: (number, row) for row, own in enumerate(self._reader.shard(number).keys)}
        return self._places.get(key)


class Lookup:
    """Finds one unit's samples in a stock. Every byte that it gives has been checked."""

    def __init__(self, stock: Stock, unit: Unit) -> None:
        try:
            self._reader, self._shards = _opened_by(os.getpid(), stock)
        except OSError as error:
            raise NotDamage(str(error)) from None
        self.manifest, self._unit = self._reader.manifest, unit
        self._places = functools.lru_cache(_HOMES_AT_ONCE)(self._places_in)
        self._lost: set[int] = set()  # remote shards that did not arrive whole, and are not fetched for each sample

    def _places_in(self, home: str) -> _Places:
        """The unit's own shards come first, and then the nearest."""
        shards, own = self.manifest.shards, self._unit.index
        nearest = sorted(self._shards.get(home, ()), key=lambda number: abs(shards[number].unit - own))
        before = itertools.accumulate((shards[x].samples * (shards[x].unit != own) for x in nearest), initial=0)
        return _Places(self._reader, [x for x, count in zip(nearest, before, strict=False) if count < _NEIGHBOURS])

    def find(self, key: str, home: str = "") -> Place | None:
        """`home` is that of a sample from a prepared dataset."""
        return self._places(home or self._unit.source).of(key)

    def read(self, place: Place, names: Sequence[str]) -> dict[str, bytes] | None:
        """These columns of a sample, by name. None if they are damaged."""
        shard, row = place
        if shard in self._lost:
            return None
        with _unless_damaged():
            return dict(zip(names, self._reader.read(shard, row, names)[1], strict=True))
        if self._reader.files.is_remote:
            self._lost.add(shard)
        return None
