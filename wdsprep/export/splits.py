"""What is exported: one dataset, or a folder that holds a dataset for each split."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from wdsprep.dataset import layout
from wdsprep.dataset.files import Files, open_uncached
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.reader import Store
from wdsprep.errors import UsageError
from wdsprep.storage import open_folder
from wdsprep.storage.addresses import is_http, is_url

TRAIN = "train"


@dataclass(frozen=True)
class Split:
    name: str
    folder: str  # such as "val/", or "" for a dataset that is not split. An export has the same folders
    store: Store


@dataclass
class Splits:
    url: str
    parts: list[Split]  # `train` comes first
    in_place: bool  # whether the export goes into the dataset's own folder
    warn: Callable[[str], None]
    advance: Callable[[int], None] = lambda count: None

    @property
    def manifest(self) -> Manifest:
        """The first split's. All have the same columns, models and classes."""
        return self.parts[0].store.manifest

    @property
    def samples(self) -> int:
        return sum(part.store.manifest.samples for part in self.parts)

    @property
    def has_subfolders(self) -> bool:
        return bool(self.parts[0].folder)

    def check_for_copy(self, format: str) -> None:
        if self.in_place:
            raise UsageError(f"the format {format} needs a folder of its own; choose an --out other than {self.url}")

    def check_names(self, pattern: str, allowed: str) -> None:
        for part in self.parts:
            if not re.fullmatch(pattern, part.name):
                raise UsageError(f"a split's name must be {allowed}; rename the folder {part.store.files.url}")


def _open(location: str) -> Files:
    # A format may read two columns side by side, one of them a little ahead of the other.
    return open_uncached(location, shards_at_once=2)


def _is_dataset(files: Files) -> bool:
    """An unfinished one counts too, so that it is reported and not left out."""
    return any(files.read(name) is not None for name in (layout.MANIFEST, f"{layout.PLANS}/000000.json"))


def _split_names(files: Files) -> list[str]:
    """The subfolders that hold a dataset, or what is left of one."""
    if is_http(files.root) or files.root.startswith("hf://"):
        raise UsageError(
            f"{files.url} has no {layout.MANIFEST}, and cannot be searched for splits; name the --out folder of "
            "`wdsprep encode`, or download a folder of splits first"
        )
    folder, names = open_folder(files.root), []
    for name in folder.names():
        is_local_file = not is_url(files.root) and not os.path.isdir(f"{files.root}/{name}")
        if name.startswith(".") or is_local_file:
            continue
        if any(entry == layout.STATE or layout.is_output_name(entry) for entry in folder.names(name)):
            names.append(name)
    return sorted(names, key=lambda name: (name != TRAIN, name))


def _find_parts(files: Files) -> list[Split]:
    names = []
    if not _is_dataset(files):
        names = _split_names(files)
    if not names:  # Store says what is wrong, if anything is
        return [Split(TRAIN, "", Store(files))]
    return [Split(name, f"{name}/", Store(_open(f"{files.root}/{name}"))) for name in names]


def _check_alike(first: Store, other: Store) -> None:
    for field in ("columns", "models", "classes"):
        if getattr(first.manifest, field) != getattr(other.manifest, field):
            raise UsageError(
                f"{first.files.url} and {other.files.url} have different {field}, so they are not splits of one "
                "dataset; export each by itself"
            )


def open_splits(location: str, out: Path, warn: Callable[[str], None]) -> Splits:
    files = _open(location)
    found = _find_parts(files)
    parts = [part for part in found if part.store.shards]
    if not parts:
        raise UsageError(f"{files.url} has no samples, so there is nothing to export")
    for part in found:
        if part.store.shards:
            _check_alike(parts[0].store, part.store)
        else:
            warn(f"the split {part.name} has no samples, and is left out")
    if parts[0].store.manifest.demonstration:
        warn(parts[0].store.manifest.demonstration)
    in_place = not is_url(files.root) and out.exists() and out.samefile(files.root)
    return Splits(files.url, parts, in_place, warn)
