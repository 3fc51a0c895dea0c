"""A dataset in the file layouts that older training code reads.

A format is a function that takes a `Feed`, checks that the dataset suits it, and returns an `Export`.
"""

import importlib
from collections.abc import Callable

from wdsprep.errors import UsageError
from wdsprep.export.feed import Export, Feed

_FORMATS = {
    "npz": "arrays.npz",
    "pt": "arrays.pt",
    "npy": "arrays.npy",
    "hdf5": "hdf5.hdf5",
    "features": "trees.features",
    "edm2": "trees.edm2",
    "repa": "trees.repa",
}


def find_format(name: str) -> Callable[[Feed], Export]:
    if name not in _FORMATS:
        raise UsageError(f"--format {name}: choose one of {', '.join(_FORMATS)}")
    module, function = _FORMATS[name].split(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), function)
