"""A dataset in the file layouts that other training code reads.

A format is a function that checks that the dataset suits it, and returns an `Export`. A new one is a file with that
function, and a line here.
"""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from wdsprep.errors import UsageError

if TYPE_CHECKING:
    from wdsprep.export.feed import Export

# The layouts of older scripts. Each function takes the `Feed` of one dataset.
FORMATS = {
    "npz": "wdsprep.export.arrays:npz",
    "pt": "wdsprep.export.arrays:pt",
    "npy": "wdsprep.export.arrays:npy",
    "hdf5": "wdsprep.export.hdf5:hdf5",
    "features": "wdsprep.export.trees:features",
    "edm2": "wdsprep.export.trees:edm2",
    "repa": "wdsprep.export.trees:repa",
}
# The layouts of other libraries' loaders. They hold every column and every side, so each function takes `Sides`.
FOR_LOADERS = {
    "webdataset": "wdsprep.export.plain_tars:webdataset",
    "energon": "wdsprep.export.energon:energon",
    "mds": "wdsprep.export.mds:mds",
    "hub": "wdsprep.export.hub:hub",
}
# The caches of trainers. Each function takes a `Feed`, and uses its views, captions and repeats too.
FOR_TRAINERS = {
    "musubi": "wdsprep.export.trainers.musubi:musubi",
    "sd-scripts": "wdsprep.export.trainers.sd_scripts:sd_scripts",
}
TABLE = "table"  # it is a file, and holds no tensors
ALL = FORMATS | FOR_LOADERS | FOR_TRAINERS | {TABLE: "wdsprep.export.table:table"}


def find_format(name: str) -> "Callable[[Any], Export]":
    if name not in ALL:
        raise UsageError(f"--format {name}: choose one of {', '.join(ALL)}")
    module, function = ALL[name].split(":")
    return getattr(importlib.import_module(module), function)
