"""The result's columns, recipe, models and classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from wdsprep.dataset.columns import Column, Role, with_role
from wdsprep.dataset.manifest import ModelRecord
from wdsprep.dataset.meaning import Combination, check_agreement, merged_classes, merged_video
from wdsprep.recipe import Recipe
from wdsprep.recipe.loading import load_recipe
from wdsprep.remixing.columns import choose_columns, trimmed_recipe
from wdsprep.remixing.copy.anonymity import without_paths
from wdsprep.remixing.inputs import Input

# These have done their work, and are not true of a remix.
_CHOICE_OF_SAMPLES = "join", "filter", "limit", "shard_bytes"


@dataclass(frozen=True)
class Schema:
    columns: list[Column]
    recipe: Recipe
    models: dict[str, ModelRecord]
    classes: list[str]


def _schema_of(dataset: Input, names: Sequence[str] | None) -> Schema:
    manifest = dataset.manifest
    columns = choose_columns(manifest.columns, names, dataset.name)
    fields = trimmed_recipe(load_recipe(manifest.recipe), list(manifest.columns.values()), columns)
    recipe = load_recipe({name: value for name, value in fields.items() if name not in _CHOICE_OF_SAMPLES})
    encoders = {entry.name for entry in recipe.encoder_entries()} | {column.encoder for column in columns}
    models = {name: model for name, model in manifest.models.items() if name in encoders}
    classes = manifest.classes if with_role(columns, Role.LABEL) else []
    return Schema(columns, recipe, models, classes)


def _merged_recipe(schemas: Sequence[Schema], anonymous: bool) -> dict[str, Any]:
    """The section `source` stays if it is true of all samples. What the stored captions are like is always told."""
    fields = schemas[0].recipe.model_dump(mode="json")
    sources = [schema.recipe.source for schema in schemas]
    if anonymous or any(source != sources[0] for source in sources):
        fields["source"] = {"strip": all(source.strip for source in sources)}
        if all(source.stored_captions == sources[0].stored_captions for source in sources):
            fields["source"] |= sources[0].stored_captions
        else:
            fields["source"]["captions"] = sources[0].caption_count
    return fields


def merge_schemas(inputs: Sequence[Input], names: Sequence[str] | None, anonymous: bool) -> Schema:
    """`names` are those of `--columns`."""
    schemas = [_schema_of(dataset, names) for dataset in inputs]
    manifests = {dataset.name: dataset.manifest for dataset in inputs}
    check_agreement(manifests, Combination.MERGE, [[column.name for column in x.columns] for x in schemas])
    fields, models = _merged_recipe(schemas, anonymous), schemas[0].models
    if schemas[0].recipe.video:
        fields["video"] = merged_video(list(manifests.values()))
    if anonymous:
        fields, models = without_paths(fields), without_paths(models)
    classes = merged_classes(list(manifests.values())) if schemas[0].classes else []
    columns = list(schemas[0].columns)
    return Schema(columns, load_recipe(fields), models, classes)
