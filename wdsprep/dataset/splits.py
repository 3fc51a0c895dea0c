"""A split is a folder with a dataset for each side, such as `DIR/train` and `DIR/val`.

Every command asks `sides_of` what a location holds, so that they all take a split as one object.
"""

import contextlib
import json
import os
from dataclasses import dataclass

from wdsprep.dataset import layout
from wdsprep.dataset.changing import holds_a_dataset
from wdsprep.dataset.files import Files
from wdsprep.dataset.layout import TRAIN
from wdsprep.dataset.opening import open_uncached
from wdsprep.storage import open_folder
from wdsprep.storage.addresses import is_on_the_web, is_url


@dataclass(frozen=True)
class Side:
    name: str  # empty for a dataset that is not split
    location: str  # it may hold credentials


def _listed_names(root: str) -> list[str]:
    """The subfolders that hold a dataset, or what is left of one."""
    folder = open_folder(root)
    names = [name for name in folder.names() if not name.startswith(".")]
    if not is_url(root):
        names = [name for name in names if os.path.isdir(f"{root}/{name}")]
    return [name for name in names if any(x == layout.STATE or layout.is_output_name(x) for x in folder.names(name))]


def _recorded_names(train: Files) -> list[str]:
    """A web server lists no folders, but `remix` has noted the sides in each manifest."""
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        recorded = json.loads(train.read(layout.MANIFEST) or b"")["remix"]["settings"]["split"]
        return [name for name, _ in recorded if name.replace("-", "_").isidentifier()]
    return []


def sides_of(location: str | os.PathLike[str]) -> list[Side]:
    """The sides of a split, with `train` first. Anything else comes back as it is, as one side with no name.

    It does not say that a side is sound or complete. Opening the side does.
    """
    location = os.fspath(location)
    top = location.rstrip("/")
    files, train = open_uncached(location, 1), open_uncached(f"{top}/{TRAIN}", 1)
    if holds_a_dataset(files.read_optional) or not holds_a_dataset(train.read_optional):
        return [Side("", location)]
    if is_on_the_web(files.root):
        names = _recorded_names(train)
    else:
        names = _listed_names(files.root)
    return [Side(name, f"{top}/{name}") for name in (TRAIN, *sorted(set(names) - {TRAIN}))]
