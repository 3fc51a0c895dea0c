"""`--columns`: which columns stay, and the recipe that would have made just those."""

from collections.abc import Mapping, Sequence
from typing import Any

from wdsprep.dataset.columns import FIRST_LATENT, Column, Role, main_latent, with_role
from wdsprep.errors import UsageError
from wdsprep.recipe import Recipe
from wdsprep.records import MAIN


def _for_other_captions(column: Column, columns: Sequence[Column]) -> list[Column]:
    """The same output of the same encoder, for each of a sample's captions."""
    if column.caption is None:
        return []
    by_caption: dict[int | None, list[Column]] = {}
    for other in with_role(columns, column.role):
        if other.encoder == column.encoder and other.caption is not None:
            by_caption.setdefault(other.caption, []).append(other)
    place = by_caption[column.caption].index(column)
    return [outputs[place] for outputs in by_caption.values() if place < len(outputs)]


def _companions(column: Column, columns: Sequence[Column]) -> list[Column]:
    """Without these, the Loader could not decode the column, or would not flip, drop or draw it with the others."""
    needed = column.mirrors, column.range_of, column.empty_of, column.settings.get("mask")
    linked = [x for x in columns if x.name in needed or column.name in (x.mirrors, x.range_of, x.empty_of)]
    captions, latent = with_role(columns, Role.CAPTION), main_latent(columns)
    if column.caption is not None and len(captions) > 1:  # the texts tell which captions a sample has
        linked += captions
    if column.role in (Role.GENERATED, Role.NOTE):
        linked += [x for x in columns if x.encoder == column.encoder]
    if (column.role is Role.WEIGHTS or column.encoder == FIRST_LATENT) and latent:
        linked.append(latent)
    return linked + _for_other_captions(column, columns)


def choose_columns(columns: Mapping[str, Column], names: Sequence[str] | None, dataset: str) -> list[Column]:
    """The named columns, their companions and the record, in their stored order."""
    everything = list(columns.values())
    if names is None:
        return everything
    waiting = with_role(everything, Role.RECORD)
    for name in names:
        if name.removesuffix(".npy") not in columns:
            raise UsageError(f"--columns: {dataset} has no column {name}; it has {', '.join(columns)}")
        waiting.append(columns[name.removesuffix(".npy")])
    chosen = set()
    while waiting:
        column = waiting.pop()
        if column.name not in chosen:
            chosen.add(column.name)
            waiting += _companions(column, everything)
    return [column for column in everything if column.name in chosen]


def _trim_encoders(fields: dict[str, Any], recipe: Recipe, kept: Sequence[Column], lost: Sequence[Column]) -> None:
    entries = recipe.encoder_entries()
    for path in dict.fromkeys(entry.path for entry in entries):
        names = {entry.name for entry in entries if entry.path == path}
        roles = list(dict.fromkeys(column.role.value for column in kept if column.encoder in names))
        section, _, name = path.partition(".")
        if not roles and name:
            del fields[section][name]
        elif not roles:
            fields[section] = None
        elif name and "outputs" in fields[section][name] and any(column.encoder in names for column in lost):
            fields[section][name]["outputs"] = roles


def _trim_views(fields: dict[str, Any], kept: Sequence[Column]) -> None:
    """A view that has lost its latent may still be stored as pixels, and the other way round."""
    if not any(column.view == MAIN for column in with_role(kept, Role.IMAGE)):
        fields["image"]["keep"] = False
    for name, view in list(fields["views"].items()):
        roles = {column.role for column in kept if name in column.views}
        if not roles:
            del fields["views"][name]
        elif Role.IMAGE not in roles:
            view["keep"] = False
        if view["store"] == "latent" and Role.LATENT not in roles:
            view["store"] = "pixels"


def trimmed_recipe(recipe: Recipe, columns: Sequence[Column], kept: Sequence[Column]) -> dict[str, Any]:
    """The recipe's fields, less what made only the columns that go."""
    fields = recipe.model_dump(mode="json")
    lost = [column for column in columns if column not in kept]
    if not lost:
        return fields
    _trim_encoders(fields, recipe, kept, lost)
    _trim_views(fields, kept)
    if with_role(lost, Role.MEASURES):
        fields["measure"] = False
    if with_role(lost, Role.CAPTION):
        fields["source"] |= {"store_captions": False, "captions": None, "tags": None}
    if with_role(lost, Role.LABEL):
        fields["source"]["store_labels"] = False
    return fields
