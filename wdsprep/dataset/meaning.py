"""Datasets may be mixed only if the columns that are read mean the same in all of them."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wdsprep.dataset.codecs.padding import with_masks
from wdsprep.dataset.columns import Column, Role
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.reader import Store
from wdsprep.errors import UsageError

# These fields of a recipe change an encoder's output, and neither the column nor the model's record states them.
_UNSTATED_FIELDS = ("options", "timm_arguments")


def _recipe_entry(recipe: Mapping[str, Any], encoder: str) -> Mapping[str, Any]:
    """The part of a recipe that configures an encoder."""
    for section in ("text", "vision", "custom"):
        if encoder in recipe.get(section, {}):
            return recipe[section][encoder]
    if encoder == "prompt":  # its record has the options, with the pipeline's defaults filled in
        return {}
    return recipe.get("vae") or {}


def _identity(record: Mapping[str, Any]) -> dict[str, Any]:
    """A model's record, without the folder of a local one. Its revision is a hash of its files, wherever they lie."""
    identity = dict(record)
    identity.pop("diffusers", None)  # a pipeline's revision already changes with its behaviour
    if str(record.get("model")).startswith("/"):
        identity["model"] = record["model"].partition(":")[2]  # a plug-in's NAME
        identity.pop("subfolder", None)
    return identity


def _batch_dtype(column: Column) -> str:
    if column.role is Role.LATENT and column.dtype == "uint8":
        return "float32"
    return column.dtype


def _meaning(manifest: Manifest, column: Column) -> dict[str, Any]:
    """All that must agree. The size of the images and the precision of floats may differ."""
    free_axes = {"height", "width"}
    if column.role is Role.PATCHES:
        free_axes.add("token")
    meaning: dict[str, Any] = {"role": column.role.value, "view": column.view, "caption": column.caption}
    if column.encoder:
        record = _identity(manifest.models.get(column.encoder, {}))
        meaning["model's revision"] = record.pop("revision", None)
        meaning |= {f"model's {name}": value for name, value in record.items()}
        entry = _recipe_entry(manifest.recipe, column.encoder)
        meaning |= {name: entry.get(name) or None for name in _UNSTATED_FIELDS}
    meaning |= column.settings
    meaning["dtype"] = _batch_dtype(column).replace("float16", "float32")
    meaning["shape"] = [size for axis, size in zip(column.axes, column.shape, strict=True) if axis not in free_axes]
    return meaning


def _check_column(first: Store, other: Store, name: str) -> None:
    ours, theirs = (_meaning(store.manifest, store.columns[name]) for store in (first, other))
    for aspect in ours | theirs:
        if ours.get(aspect) != theirs.get(aspect):
            raise UsageError(
                f"{first.files.url} and {other.files.url} cannot be mixed: their column {name} differs in its {aspect} "
                f"({ours.get(aspect)!r:.200} and {theirs.get(aspect)!r:.200}); encode both with the same models and "
                f"settings, or leave {name} out of columns"
            )


def _check_classes(first: Store, other: Store, name: str) -> None:
    both = f"{first.files.url} and {other.files.url}"
    ours, theirs = first.manifest.classes, other.manifest.classes
    if ours != theirs:
        raise UsageError(
            f"{both} cannot be mixed: their classes differ ({ours!r:.200} and {theirs!r:.200}), so one label would "
            f"stand for two classes; encode them as one dataset, or leave {name} out of columns"
        )
    if not ours:
        warnings.warn(f"{both} have no class names, so a label is taken to mean the same in both", stacklevel=4)


def _check_same_columns(stores: Sequence[Store], offered: Sequence[Mapping[str, str]]) -> None:
    common = [name for name in offered[0] if all(name in names for names in offered)]
    for store, names in zip(stores, offered, strict=True):
        if len(names) > len(common):
            extra = ", ".join(name for name in names if name not in common)
            raise UsageError(
                f"{store.files.url} has {extra}, which not all datasets of the mix have; give columns={common}"
            )


def check_mix(stores: Sequence[Store], names: Sequence[Mapping[str, str]]) -> None:
    """For each dataset, `names` leads from the names in a batch to the stored ones."""
    roots = [store.files.root for store in stores]
    for store in stores:
        if roots.count(store.files.root) > 1:
            raise UsageError(f"{store.files.url} is in the mix twice; name it once, and give it a weight")
    _check_same_columns(stores, names)
    first = stores[0]
    for other in stores[1:]:
        for name in with_masks(list(names[0].values()), first.columns):
            _check_column(first, other, name)
            if first.columns[name].role is Role.LABEL:
                _check_classes(first, other, name)


def widened_dtypes(stores: Sequence[Store], names: Sequence[str]) -> dict[str, np.dtype]:
    """The columns whose floats differ in precision among the datasets, each with the widest."""
    dtypes = {name: {_batch_dtype(store.columns[name]) for store in stores} for name in names}
    return {name: np.result_type(*found) for name, found in dtypes.items() if len(found) > 1}
