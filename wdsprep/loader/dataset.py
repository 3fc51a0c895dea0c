"""Random access to a finished dataset."""

import bisect
import itertools
import operator
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from wdsprep.dataset.columns import Role
from wdsprep.dataset.files import DEFAULT_CACHE_BYTES, MAX_OPEN, Files
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.opening import open_files, read_for_training
from wdsprep.dataset.reader import Reader
from wdsprep.errors import UsageError


def choose_columns(reader: Reader, chosen: Sequence[str] | None) -> list[str]:
    offered = [name for name, column in reader.columns.items() if column.role is not Role.RANGE]
    if chosen is None:
        return offered
    if isinstance(chosen, str):
        chosen = [chosen]
    if unknown := [name for name in chosen if name not in offered and name != "key"]:
        raise UsageError(f"{reader.url} has no column {unknown[0]}; it has {', '.join(offered)}")
    return [name for name in chosen if name != "key"]


def as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    if isinstance(value, np.generic):
        return torch.as_tensor(value)
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return list(map(torch.from_numpy, value))
    return value


class Opened:
    """What Dataset and Loader share. If there are several datasets, these attributes describe the first."""

    _pad: str | None = None  # how trimmed text is padded, if it is

    def __init__(self, datasets: Sequence[Files], columns: Sequence[str] | None) -> None:
        documents = [read_for_training(files) for files in datasets]
        self._readers = [
            Reader(files, Manifest.from_json(document, files.url), shards_at_once=MAX_OPEN)
            for files, document in zip(datasets, documents, strict=True)
        ]
        self.manifest: dict[str, Any] = documents[0]
        self._reader = self._readers[0]
        self.columns = choose_columns(self._reader, columns)
        for reader in self._readers:
            if reader.manifest.demonstration:
                warnings.warn(f"{reader.url}: {reader.manifest.demonstration}", stacklevel=3)

    def empty_caption(self) -> dict[str, torch.Tensor]:
        """Each text column's value for the caption "", for classifier-free guidance."""
        return self._as_tensors(self._reader.decoded_empty_caption(self._pad))

    def _as_tensors(self, sample: dict[str, Any]) -> dict[str, Any]:
        """NumPy holds a bfloat16 as a float32, from which it comes back exactly."""
        tensors = {name: as_tensor(value) for name, value in sample.items()}
        narrow = [name for name, column in self._reader.columns.items() if column.dtype == "bfloat16"]
        return tensors | {name: tensors[name].bfloat16() for name in narrow if tensors.get(name) is not None}


class Dataset(Opened, torch.utils.data.Dataset[dict[str, Any]]):
    """The samples in `path`, in stored order, as dicts named after the members: `latent`, `txt`, ...

    Arrays and labels are tensors, `txt` is a str, `json` a dict, and `key` the sample's KEY. `columns`
    reads only those. A remote `path` goes through a cache of whole shards in `cache_dir`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        columns: Sequence[str] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        super().__init__([open_files(path, cache_dir, cache_bytes)], columns)
        self._starts = list(itertools.accumulate((shard.samples for shard in self._reader.shards), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"no sample {index} among {len(self)}")
        shard = bisect.bisect_right(self._starts, index := index % len(self)) - 1
        key, values = self._reader.sample(shard, index - self._starts[shard], self.columns)
        return {"key": key, **self._as_tensors(values)}
