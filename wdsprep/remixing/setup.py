"""All that a rank knows before it reads a sample: the datasets, what the result's columns mean, and the lists."""

import dataclasses
import functools
import importlib.util
import json
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from wdsprep.dataset import past
from wdsprep.dataset.columns import Column, Role
from wdsprep.dataset.layout import TRAIN
from wdsprep.dataset.manifest import Remixed, RemixedDataset
from wdsprep.dataset.meaning import batch_dtype
from wdsprep.errors import UsageError, missing_extra
from wdsprep.plan.origins import Origin
from wdsprep.remixing.decide.facts import main_column
from wdsprep.remixing.decide.selection import Selector
from wdsprep.remixing.index import Workspace
from wdsprep.remixing.inputs import Input, open_inputs, shards_of
from wdsprep.remixing.origins import merged_origins
from wdsprep.remixing.request import EXACT, MAIN_FILE, NEAR, Request
from wdsprep.remixing.schema import merge_schemas
from wdsprep.storage import Folder, open_folder
from wdsprep.storage.addresses import fingerprint

OR_TRUST_NAMES = "To go by the samples' names alone, add --trust-names"


def _is_measured(dataset: Input) -> bool:
    return bool(main_column(dataset.manifest.columns.values(), Role.MEASURES))


def how_to_measure(dataset: Input, in_place: bool = False) -> str:
    name, setting = shlex.quote(dataset.name), "again" if _is_measured(dataset) else "true"
    if in_place:
        return f"measure it first, with `wdsprep add {name} --set measure={setting}`"
    return f"measure it with `wdsprep encode {name} --out DIR --set measure={setting}`, and remix DIR"


def side_folder(top: Folder, side: str) -> Folder:
    if not side:
        return top
    folder = open_folder(top.location(side))
    folder.patience = top.patience
    return folder


def _check_measured(inputs: Sequence[Input], needed_by: str, other_way: str = "") -> None:
    for dataset in inputs:
        if not _is_measured(dataset):
            fix = how_to_measure(dataset) + other_way
            raise UsageError(f"{needed_by} needs measures, and {dataset.name} has none; {fix}")


def _is_an_embedding(column: Column) -> bool:
    is_one_vector = column.is_array and None not in column.shape and sum(side != 1 for side in column.shape) == 1
    return is_one_vector and batch_dtype(column).startswith("float")


def _check_dedup(request: Request, inputs: Sequence[Input]) -> None:
    """Here, so that the error does not come after hours of reading."""
    similarity = request.similarity
    if request.dedup == NEAR:
        _check_measured(inputs, f"--dedup {NEAR}")
    for dataset in inputs:
        columns = dataset.manifest.columns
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


class RemixSetup:
    def __init__(self, request: Request, top: Folder, warn: Callable[[str], None]) -> None:
        """`top` is the folder of `--out`."""
        self.request, self.top, self.warn_once = request, top, functools.cache(warn)
        self.inputs = open_inputs(request.datasets)
        self.shards = shards_of(self.inputs)
        self.keeps_sides = not request.split and any(dataset.side for dataset in self.inputs)
        if self.keeps_sides and len(request.datasets) > 1:
            raise UsageError(
                "a split would be merged with another dataset, which may have its held-out pictures. Add --split to "
                "draw the sides anew, or name the folders of the sides that you want"
            )
        self.workspace = Workspace(side_folder(top, self.sides[0]))
        # A takedown copies nothing, so it does not matter if `add` has given one side more columns than another.
        to_merge = [max(self.inputs, key=lambda x: len(x.manifest.columns))] if request.in_place else self.inputs
        self.schema = merge_schemas(to_merge, request.columns, request.anonymous)
        self.views = self.schema.recipe.file_views
        if request.dedup:
            _check_dedup(request, self.inputs)
        if self.splits_by_looks and importlib.util.find_spec("faiss") is None:
            missing = missing_extra("keeping a measured picture's rescaled copies on its side", "faiss-cpu", "dedup")
            raise UsageError(f"{missing}. To go by files alone, add --split-by {MAIN_FILE}")
        self._takedowns = past.takedowns([dataset.reader for dataset in self.inputs] if self.merges else [])
        self.request = dataclasses.replace(request, has_takedowns=bool(self._takedowns))
        self.selection = Selector(request, self.workspace.folder, self._takedowns, self.schema.recipe.video)
        if self.selection.filter.needs_measures:
            _check_measured(self.inputs, "--where", ". For a field of the metadata, write meta.NAME")

    @property
    def sides(self) -> list[str]:
        """The folders of the results, below `--out`. The first lists the dropped samples."""
        if self.keeps_sides:
            return sorted((dataset.side for dataset in self.inputs), key=lambda side: side != TRAIN)
        return [TRAIN, *self.request.split] if self.request.split else [""]

    @property
    def merges(self) -> bool:
        return len(self.inputs) > 1 and not self.keeps_sides

    @property
    def splits_by_looks(self) -> bool:
        """Whether pictures that look alike count as one in the split, which takes measures."""
        return bool(self.request.split) and self.request.split_by != MAIN_FILE and all(map(_is_measured, self.inputs))

    @property
    def groups_by_field(self) -> bool:
        """Otherwise `--split-by`, if it is there, says which pictures count."""
        name = self.request.split_by
        return name is not None and name != MAIN_FILE and self.views.place_of(name) is None

    def _settings(self) -> dict[str, Any]:
        """Lists are known by their content, so they may move, and an edited one is noticed."""
        request, table = self.request, self.selection.table
        where, split_by = list(request.where), request.split_by
        if request.anonymous:  # a condition may quote a URL or a name
            where, split_by = [fingerprint(text) for text in where], split_by and fingerprint(split_by)
        optional = {"sides": self.keeps_sides and self.sides, "split_by": split_by}
        return {
            "shuffle": request.shuffle,
            "shard_samples": request.shard_samples,
            "split": [[name, size] for name, size in request.split.items()],
            "keep": [entries.digest for entries in self.selection.lists if not entries.drops],
            "drop": [entries.digest for entries in self.selection.lists if entries.drops],
            "where": where,
            "join": table and [table.spec.on, table.version],
            "dedup": request.dedup,
            "columns": [column.name for column in self.schema.columns],
            "anonymous": request.anonymous,
        } | {name: value for name, value in optional.items() if value}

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
        return [origin.without_dropped_names(self._takedowns) for origin in merged_origins(self.inputs)]

    @functools.cached_property
    def digest(self) -> str:
        return fingerprint(json.dumps(meaning_of(self.origin)), 16)


def meaning_of(origin: Remixed) -> dict[str, Any]:
    """All that decides the result. Where the datasets lie does not."""
    return {"datasets": [dataset.digest for dataset in origin.datasets], **origin.settings}
