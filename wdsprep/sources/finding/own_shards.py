"""Keeps the shards of a wdsprep dataset from being taken for tars of photos, which would enlarge their kept crops."""

import functools
from collections.abc import Iterable

from wdsprep.dataset import layout
from wdsprep.dataset.changing import holds_a_dataset
from wdsprep.errors import SourceError, UsageError
from wdsprep.storage.files import File


def read_if_there(folder: str, name: str) -> bytes | None:
    """None if it cannot be had. Reading the folder as an ordinary source then reports why."""
    try:
        with File.at(f"{folder}/{name}").open() as file:
            return file.read()
    except (OSError, SourceError, UsageError):
        return None


def refuse_own_shards(files: Iterable[File]) -> None:
    paths = (file.name.rpartition("/") for file in files if not file.name.startswith(("pipe:", "hf://")))
    for folder in dict.fromkeys(folder for folder, _, name in paths if layout.unit_of_shard(name) is not None):
        if holds_a_dataset(functools.partial(read_if_there, folder)):
            raise UsageError(
                f"{folder} is a dataset of wdsprep's. To add columns to it, name that folder, on a disk or in an "
                "object store. To encode its kept images as new photos, add --kind tar"
            )
