"""A dataset in the file layouts that older training code reads.

A format is a function that takes a `Feed`, checks that the dataset suits it, and returns an `Export`. A new one
is a file with that function, and a line here.
"""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from wdsprep.errors import UsageError

if TYPE_CHECKING:
    from wdsprep.export.feed import Export, Feed

FORMATS = {
    "npz": "wdsprep.export.arrays:npz",
    "pt": "wdsprep.export.arrays:pt",
    "npy": "wdsprep.export.arrays:npy",
    "hdf5": "wdsprep.export.hdf5:hdf5",
    "features": "wdsprep.export.trees:features",
    "edm2": "wdsprep.export.trees:edm2",
    "repa": "wdsprep.export.trees:repa",
}


def find_format(name: str) -> "Callable[[Feed], Export]":
    if name not in FORMATS:
        raise UsageError(f"--format {name}: choose one of {', '.join(FORMATS)}")
    module, function = FORMATS[name].split(":")
    return getattr(importlib.import_module(module), function)
