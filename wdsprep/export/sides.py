"""What is exported: one dataset, or the sides of a split."""

import functools
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from wdsprep.dataset.columns import Column
from wdsprep.dataset.layout import TRAIN
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.meaning import Combination, check_agreement
from wdsprep.dataset.opening import open_uncached
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.splits import Side, sides_of
from wdsprep.errors import UsageError
from wdsprep.storage.addresses import is_url
from wdsprep.text import first_few

_SHARDS_AT_ONCE = 2  # a format may read two columns side by side, one of them a little ahead of the other


@dataclass(frozen=True)
class OpenSide:
    name: str  # a dataset that is not split is called `train`
    folder: str  # such as "val/", or "" for a dataset that is not split. An export has the same folders
    reader: Reader


@dataclass
class Sides:
    url: str
    parts: list[OpenSide]  # `train` comes first
    in_place: bool  # whether the export goes into the dataset's own folder
    warn: Callable[[str], None]
    advance: Callable[[int], None] = lambda count: None

    @property
    def manifest(self) -> Manifest:
        """The first side's. All have the same columns, models and classes."""
        return self.parts[0].reader.manifest

    @property
    def samples(self) -> int:
        return sum(part.reader.manifest.samples for part in self.parts)

    @functools.cached_property
    def missing(self) -> Counter[str]:
        """How many samples have no value in each column."""
        return sum((part.reader.manifest.missing for part in self.parts), Counter[str]())

    def may_lack(self, column: Column) -> bool:
        """Whether a sample of any side may have an empty member in place of a value."""
        return column.optional or column.name in self.missing

    @property
    def has_subfolders(self) -> bool:
        return bool(self.parts[0].folder)

    def check_for_copy(self, format: str) -> None:
        if self.in_place:
            raise UsageError(f"the format {format} needs a folder of its own; choose an --out other than {self.url}")

    def warn_of_missing_values(self) -> None:
        if self.missing:
            counts = first_few([f"{name} ({count:,})" for name, count in self.missing.items()])
            self.warn(f"some samples have no value in {counts}; docs/exports.md says what your reader gets for them")

    def check_names(self, pattern: str, allowed: str) -> None:
        for part in self.parts:
            if not re.fullmatch(pattern, part.name):
                raise UsageError(f"a split's name must be {allowed}; rename the folder {part.reader.url}")


def _open(side: Side) -> OpenSide:
    return OpenSide(side.name or TRAIN, side.name and f"{side.name}/", Reader.open(side.location, _SHARDS_AT_ONCE))


def _check_alike(first: Reader, other: Reader) -> None:
    """An export describes all sides once, with the first one's manifest."""
    advice = "They are not sides of one split, so export each by itself"
    try:
        check_agreement({reader.url: reader.manifest for reader in (first, other)}, Combination.MERGE)
    except UsageError as error:
        raise UsageError(f"{error}. {advice}") from None
    if first.manifest.classes != other.manifest.classes:
        raise UsageError(f"{first.url} and {other.url} have different classes. {advice}")


def open_sides(location: str, out: Path, warn: Callable[[str], None]) -> Sides:
    files, found = open_uncached(location, 1), [_open(side) for side in sides_of(location)]
    parts = [part for part in found if part.reader.shards]
    if not parts:
        raise UsageError(f"{files.url} has no samples, so there is nothing to export")
    for part in found:
        if part.reader.shards:
            _check_alike(parts[0].reader, part.reader)
        else:
            warn(f"the split {part.name} has no samples, and is left out")
    if parts[0].reader.manifest.demonstration:
        warn(parts[0].reader.manifest.demonstration)
    in_place = not is_url(files.root) and out.exists() and out.samefile(files.root)
    return Sides(files.url, parts, in_place, warn)
