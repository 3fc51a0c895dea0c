"""What the result's columns mean. Datasets merge only if they agree in that."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from wdsprep.dataset.columns import Column, Role, with_role
from wdsprep.dataset.manifest import ModelRecord
from wdsprep.errors import UsageError
from wdsprep.plan.columns import is_same
from wdsprep.recipe import Recipe, differences
from wdsprep.recipe.loading import load_recipe
from wdsprep.remixing.columns import choose_columns, trimmed_recipe
from wdsprep.remixing.copy.anonymity import without_paths
from wdsprep.remixing.inputs import Input
from wdsprep.text import first_few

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


def _model_meaning(model: ModelRecord) -> ModelRecord:
    """A revision is a commit or a hash of the weights, so with one it does not matter where the model lay."""
    if model.get("revision"):
        return {name: value for name, value in model.items() if name != "model"}
    return model


def _meaning(schema: Schema) -> dict[str, Any]:
    """The columns hold an encoder's settings as they were resolved. Only its free options are in the recipe alone."""
    fields = schema.recipe.model_dump(mode="json", exclude={"image": {"draft"}})
    meaning = {
        "columns": {column.name: column.as_json() for column in schema.columns},
        "models": {name: _model_meaning(model) for name, model in schema.models.items()},
        "image": fields["image"],
        "views": fields.get("views"),
        "options": {entry.path: getattr(entry.spec, "options", None) for entry in schema.recipe.encoder_entries()},
    }
    return json.loads(json.dumps(meaning))


def _check_mergeable(first: Input, ours: Schema, other: Input, theirs: Schema) -> None:
    start = f"{first.name} and {other.name} cannot be merged"
    our_names, their_names = ([column.name for column in schema.columns] for schema in (ours, theirs))
    only_one_has = sorted(set(our_names) ^ set(their_names))
    if only_one_has:
        shared = ",".join(name for name in our_names if name in their_names)
        raise UsageError(f"{start}: only one has {first_few(only_one_has)}. To keep the rest, add --columns {shared}")
    changes = [
        f"{path} is {json.dumps(one)} in the first and {json.dumps(another)} in the second"
        for path, one, another in differences((), _meaning(ours), _meaning(theirs))
        if not is_same(one, another)
    ]
    if changes:
        raise UsageError(
            f"{start}: {first_few(changes, 4)}. Encode both with one recipe, or leave out what differs with --columns"
        )
    if bool(ours.classes) != bool(theirs.classes):
        raise UsageError(
            f"{start}: one names its classes and the other only numbers them, so their labels cannot be matched. "
            "Leave cls out with --columns"
        )


def _merged_recipe(schemas: Sequence[Schema], anonymous: bool) -> dict[str, Any]:
    """The section `source` stays if it is true of all samples. What the stored captions are like is always told."""
    fields = schemas[0].recipe.model_dump(mode="json")
    sources = [schema.recipe.source for schema in schemas]
    if anonymous or any(source != sources[0] for source in sources):
        fields["source"] = {"strip": all(source.strip for source in sources)}
        if sources[0].caption_count > 1:
            fields["source"]["captions"] = sources[0].caption_count
    return fields


def merge_schemas(inputs: Sequence[Input], names: Sequence[str] | None, anonymous: bool) -> Schema:
    """`names` are those of `--columns`."""
    schemas = [_schema_of(dataset, names) for dataset in inputs]
    for dataset, schema in zip(inputs[1:], schemas[1:], strict=True):
        _check_mergeable(inputs[0], schemas[0], dataset, schema)
    fields, models = _merged_recipe(schemas, anonymous), schemas[0].models
    if anonymous:
        fields, models = without_paths(fields), without_paths(models)
    classes = schemas[0].classes
    for schema in schemas[1:]:
        if schema.classes != classes:
            known = set(classes)
            classes = classes + [name for name in dict.fromkeys(schema.classes) if name not in known]
    columns = [dataclasses.replace(column, copied=True) for column in schemas[0].columns]
    return Schema(columns, load_recipe(fields), models, classes)
