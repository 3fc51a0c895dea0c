"""Lists the sources that the parents' pictures came from, as they are now."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from wdsprep import sources
from wdsprep.dataset import layout
from wdsprep.dataset.columns import MEASURES
from wdsprep.dataset.migrations import places
from wdsprep.deriving.parents import Parent
from wdsprep.deriving.revisit import RevisitAccess
from wdsprep.deriving.wanted import Wanted
from wdsprep.errors import SourceError, UsageError
from wdsprep.jobs.receipts import Receipt
from wdsprep.plan.merging import match
from wdsprep.plan.origins import Origin
from wdsprep.plan.plan import by_source
from wdsprep.plan.tracing import origins_of
from wdsprep.records import Basis, Unit, Version
from wdsprep.run.site import Site
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.kinds import REVISIT, VOID
from wdsprep.storage.addresses import fingerprint


@dataclass(frozen=True)
class _Listed:
    origin: Origin
    units: list[Unit]
    complaint: str  # about the first of its names that could not be listed

    @property
    def is_as_encoded(self) -> bool:
        now = {unit.version for unit in self.units if unit.version}
        return all(self.origin.units[index].version in now for index, count in self.origin.written.items() if count)


def _list(
    names: Sequence[str], planned: Sequence[Unit], context: Context, new_files: Sequence[str] = ()
) -> tuple[Listing, str]:
    """What is gone is left out, since none of the wanted pictures may have been in it."""
    listing = Listing(lambda _: None, by_source(planned), new_view_files=new_files)
    try:
        sources.list_units(names, context, listing)
    except UsageError as error:
        listing.units = []
        for name in names if len(names) > 1 else ():
            with contextlib.suppress(UsageError):
                sources.list_units(
                    [name], context, own := Listing(listing.warn, listing.planned, new_view_files=new_files)
                )
                listing.units += own.units
        return listing, str(error)
    return listing, ""


def _with_places(origin: Origin, names: Sequence[str], context: Context) -> _Listed:
    """A unit of format 1 stays keyed by place if it has not changed. A new view's files are no such change."""
    new_files = tuple(file for file in context.view_files if file not in origin.reading.view_files)
    listing, complaint = _list(names, origin.units, context, new_files)
    receipts = {index: Receipt.model_construct(content=None, damage="") for index in origin.written}
    units = match(origin.units, listing, receipts, context).units
    return _Listed(origin, [unit for unit in units if unit.access is not None and unit.kind != VOID], complaint)


class Pictures:
    """Nothing is listed until it is asked for. `--source` and `--raw` say where the sources are now."""

    def __init__(self, parents: Sequence[Parent], site: Site) -> None:
        self._parents, self._context = parents, site.context
        self._given_sources, self._given_raw = site.options.source, site.options.raw
        self._need = f"the new columns need the images that {parents[0].name} was made from, and"

    @functools.cached_property
    def _origins(self) -> list[Origin]:
        origins: list[Origin] = []
        for parent in self._parents:
            own = origins_of(parent.location)
            if not own:
                raise UsageError(
                    f"the new columns need the images that {parent.name} was made from, and it does not say where they "
                    f"are: it is anonymous, or has no {layout.STATE} folder. Encode from the original sources"
                )
            origins += [origin for origin in own if origin not in origins]
        if self._given_raw:
            return [origin.with_downloads_in(self._given_raw) for origin in origins]
        return origins

    def _names(self, origin: Origin) -> Sequence[str]:
        if not self._given_sources and any(name.startswith("pipe:") for name in origin.names):
            raise UsageError(f"{self._need} they came from a pipe:, which is not stored; name it with --source")
        return self._given_sources or origin.names

    def _as_they_are(self, origin: Origin) -> _Listed:
        listing, complaint = _list(self._names(origin), origin.units, origin.reading.context(self._context))
        return _Listed(origin, listing.units, complaint)

    def _to_read(self, origin: Origin) -> _Listed:
        if places.numbers_samples(origin.units):
            return _with_places(origin, self._names(origin), origin.reading.context(self._context))
        return self._as_they_are(origin)

    @functools.cached_property
    def _listed(self) -> list[_Listed]:
        return list(map(self._to_read, self._origins))

    def _refuse_unlisted_sources(self) -> None:
        for listed in self._listed:
            if listed.complaint:
                raise UsageError(f"{self._need} {listed.complaint}. Say where they are now with --source")

    def check(self) -> None:
        """Raises UsageError if no source can be listed, or one that the user has named."""
        if self._given_sources or not any(listed.units for listed in self._listed):
            self._refuse_unlisted_sources()

    @functools.cached_property
    def version(self) -> str:
        """It changes when any file of the sources does, and not when they move. Empty if they cannot be listed."""
        try:
            self.check()
            listed = [
                x if x.units and not places.numbers_samples(x.units[:1]) else self._as_they_are(x.origin)
                for x in self._listed
            ]
        except (UsageError, SourceError):
            return ""
        return fingerprint(str(sorted({unit.version.text for x in listed for unit in x.units})), 16)

    def _check_reach(self, wanted: Mapping[str, bool]) -> None:
        """Refuses now what would otherwise show only when all other pictures have been encoded."""
        units = [unit for x in self._listed for unit in x.units]
        listed = {unit.source for unit in units}
        if wanted.keys() - listed and listed <= wanted.keys():  # else the others may have moved there
            self._refuse_unlisted_sources()
        planned = (origin.units[index] for origin in self._origins for index in origin.written)
        for unit in places.unprovable(planned, units, wanted):
            raise UsageError(
                f"{self._need} {unit.label} has changed since, or is not among the sources. Its samples have "
                "no SHA-256 to prove their pictures by. Name an unchanged copy with --source, or encode it anew"
            )

    def _worth_reading(self, listed: _Listed, wanted: Mapping[str, bool]) -> Iterator[tuple[Unit, int | None]]:
        """Each unit that may hold a wanted picture, with how many samples it gave if it was cut short."""
        origin, known = listed.origin, {unit.source for x in self._origins for unit in x.units}
        planned = {(unit.source, unit.span, unit.version): unit.index for unit in origin.units}
        for unit in listed.units:
            index = planned.get((unit.source, unit.span, unit.version))
            is_unwanted = unit.source in known and unit.source not in wanted and not self._given_sources
            if not is_unwanted and (index is None or index in origin.written):
                yield unit, origin.written[index] if index is not None and index in origin.cut_short else None

    def units(self, samples: Wanted, digest: str, reads_view_files: bool) -> list[Unit]:
        """Those in which to look for the pictures of these samples. `digest` changes when the samples do."""
        self.check()
        wanted = samples.sources()
        if not self._context.damage:
            self._check_reach(wanted)
        is_measured = all(MEASURES.name in parent.manifest.columns for parent in self._parents)
        is_as_encoded = all(listed.is_as_encoded for listed in self._listed)
        units: dict[object, Unit] = {}
        for number, listed in enumerate(self._listed):
            for unit, written in self._worth_reading(listed, wanted):
                access = RevisitAccess(
                    original=dataclasses.replace(unit, access=None),
                    way=sources.access_as_json(unit),
                    reading=listed.origin.reading,
                    wanted=samples,
                    keeps_keys=listed.origin.keeps_keys,
                    reads_view_files=reads_view_files,
                    # What a URL gives today needs a digest to prove it. Kept downloads are not fetched again unasked.
                    may_download=is_measured or (wanted.get(unit.source, True) and not sources.is_downloaded(unit)),
                    is_cut_short=written is not None,
                    stop_after=written if len(self._listed) == 1 else None,  # another origin may want others of it
                    is_as_encoded=is_as_encoded,
                )
                name = unit.source + (f" (reading {number + 1})" if number else "")
                version = Version(f"{unit.version.text}, for {digest}", Basis.OTHER)
                reading = access.reading if sources.is_downloaded(unit) else dataclasses.replace(access.reading, raw="")
                way_to_read = repr(reading), places.numbers_samples([unit]) and number
                revisit = Unit(REVISIT, name, version, unit.span, unit.estimate, access=access)
                units.setdefault((unit.source, unit.span, way_to_read), revisit)
        return list(units.values())
