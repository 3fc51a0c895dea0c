"""Finds the pictures and clips that a few stored samples were made from. It downloads nothing."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from wdsprep.audit.state import State
from wdsprep.dataset import layout
from wdsprep.dataset.reader import Place
from wdsprep.deriving.parents import parent_at
from wdsprep.deriving.pictures import Pictures
from wdsprep.deriving.revisit import Finding, best_of
from wdsprep.deriving.samples import Describer
from wdsprep.deriving.wanted import Wanted
from wdsprep.errors import UsageError
from wdsprep.records import Sample, Skip
from wdsprep.run.options import Options
from wdsprep.run.site import Site
from wdsprep.sources.looking import look

_INDEX = "wanted.sqlite"


T = TypeVar("T")


class PictureSearch(Generic[T]):
    """Gathers the files that may be the samples' pictures. One that its SHA-256 proves needs no other."""

    def __init__(self, count: int, read: Callable[[Sample], T]) -> None:
        """`read` takes what is wanted of a file, while its source is open."""
        self._count, self._read, self._proved = count, read, set[str]()
        self._found = defaultdict[str, list[tuple[Finding, T]]](list)  # by KEY
        self._names: dict[str, str] = {}

    @property
    def is_over(self) -> bool:
        return len(self._proved) == self._count

    def collect(self, items: Iterator[Sample | Skip]) -> None:
        for sample in items:
            if isinstance(sample, Sample) and (stored := sample.earlier) and stored.tag not in self._proved:
                self._found[stored.tag].append((stored.finding, self._read(sample)))
                self._names[stored.tag] = sample.key
                if stored.fields["sha256"]:
                    self._proved.add(stored.tag)
            if self.is_over:
                return

    def files(self) -> Iterator[tuple[str, T]]:
        """By KEY. Those with one candidate come first, since `best_of` raises if it cannot choose among several."""
        for key in sorted(self._found, key=lambda key: len(self._found[key])):
            findings, files = zip(*self._found[key], strict=True)
            yield key, files[best_of(findings, self._names[key])]


def find_originals(
    state: State, places: Sequence[Place], options: Options, read: Callable[[Sample], T]
) -> Iterator[tuple[str, T]]:
    """Each sample's key, and what `read` gives for it. `options.source` and `options.raw` say where the sources are."""
    if not state.plan:
        raise UsageError(f"{state.reader.url} has no {layout.STATE} folder, which says where its images are")
    recipe, describer, search = state.plan.recipe, Describer(state.manifest, 0), PictureSearch(len(places), read)
    samples = [describer.describe(*state.reader.read(*place, describer.names)) for place in places]
    real_site = Site.at(state.ledger.folder, recipe, dataclasses.replace(options, accept_damaged=True))
    with real_site.in_scratch(keep_downloads=True) as site:
        wanted = Wanted.build(site.ledger.folder, _INDEX, samples)
        pictures = Pictures([parent_at(state.location, state.manifest)], site)
        for unit in pictures.units(wanted, digest="", reads_view_files=False):
            if not search.is_over:
                access = dataclasses.replace(unit.access, may_download=False)
                look(dataclasses.replace(unit, access=access), site.context, search.collect)
    return search.files()
