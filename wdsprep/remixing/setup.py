"""All that a rank knows before it reads a sample: the datasets, what the result's columns mean, and the lists."""

import functools
import importlib.util
import json
from collections.abc import Callable, Sequence
from typing import Any

from wdsprep.dataset.columns import Column, Role
from wdsprep.dataset.manifest import Remixed, RemixedDataset
from wdsprep.errors import UsageError, missing_extra
from wdsprep.plan.origins import Origin
from wdsprep.remixing.decide.facts import main_column
from wdsprep.remixing.decide.selection import Selection
from wdsprep.remixing.inputs import Input, open_inputs, shards_of
from wdsprep.remixing.origins import merged_origins
from wdsprep.remixing.request import EXACT, Request
from wdsprep.remixing.schema import merge_schemas
from wdsprep.storage import Folder
from wdsprep.storage.addresses import fingerprint


def _is_an_embedding(column: Column) -> bool:
    is_one_vector = column.is_array and None not in column.shape and sum(side != 1 for side in column.shape) == 1
    return is_one_vector and column.dtype.startswith("float")


def _check_dedup(request: Request, inputs: Sequence[Input]) -> None:
    """Here, so that the error does not come after hours of reading."""
    similarity = request.similarity
    for dataset in inputs:
        columns = dataset.manifest.columns
        if not similarity and not main_column(columns.values(), Role.MEASURES):
            raise UsageError(
                f"--dedup {request.dedup} needs measures, and {dataset.name} has none; "
                f"add them with `wdsprep encode {dataset.name} --out DIR --set measure=true`"
            )
        embeddings = [name for name, column in columns.items() if _is_an_embedding(column)]
        if similarity and similarity.column not in embeddings:
            raise UsageError(
                f"--dedup {request.dedup} needs a column with one vector for each sample, and {dataset.name} has "
                f"{', '.join(embeddings) or 'none; encode with --vision NAME=MODEL --set vision.NAME.outputs=pooled'}"
            )
    if similarity:  # the column need not be among those that stay, and its vectors must still be comparable
        merge_schemas(inputs, [similarity.column], anonymous=False)
    if request.dedup != EXACT and not importlib.util.find_spec("faiss"):
        raise missing_extra(f"--dedup {request.dedup}", "faiss-cpu", "dedup")


class Setup:
    def __init__(self, request: Request, folder: Folder, warn: Callable[[str], None]) -> None:
        """`folder` is the workspace's."""
        self.request = request
        self.inputs = open_inputs(request.datasets)
        self.shards = shards_of(self.inputs)
        self.schema = merge_schemas(self.inputs, request.columns, request.anonymous)
        if request.dedup:
            _check_dedup(request, self.inputs)
        self.selection = Selection(request, folder, warn)

    def _settings(self) -> dict[str, Any]:
        """Lists are known by their content, so they may move, and an edited one is noticed."""
        request, table = self.request, self.selection.table
        where = list(request.where)
        if request.anonymous:  # a condition may quote a URL or a name
            where = [fingerprint(text) for text in where]
        return {
            "shuffle": request.shuffle,
            "shard_samples": request.shard_samples,
            "split": [[name, size] for name, size in request.split.items()],
            "keep": [entries.digest for entries in self.selection.lists if entries.flag == "--keep"],
            "drop": [entries.digest for entries in self.selection.lists if entries.flag == "--drop"],
            "where": where,
            "join": table and [table.spec.on, table.version],
            "dedup": request.dedup,
            "columns": [column.name for column in self.schema.columns],
            "anonymous": request.anonymous,
        }

    def public_name(self, dataset: Input) -> str:
        return "" if self.request.anonymous else dataset.name

    @functools.cached_property
    def origin(self) -> Remixed:
        datasets = [
            RemixedDataset(path=self.public_name(dataset), samples=dataset.manifest.samples, digest=dataset.digest)
            for dataset in self.inputs
        ]
        return Remixed(datasets=datasets, settings=self._settings())

    @functools.cached_property
    def image_origins(self) -> list[Origin]:
        if self.request.anonymous:
            return []
        return merged_origins(self.inputs)

    @functools.cached_property
    def digest(self) -> str:
        return fingerprint(json.dumps(meaning_of(self.origin)), 16)


def meaning_of(origin: Remixed) -> dict[str, Any]:
    """All that decides the result. Where the datasets lie does not."""
    return {"datasets": [dataset.digest for dataset in origin.datasets], **origin.settings}
