"""The recipe of a dataset that is made from a prepared one, and what is copied instead of computed."""

import dataclasses
import io
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wdsprep.encoders import SECTIONS
from wdsprep.errors import UsageError
from wdsprep.format import layout
from wdsprep.format.columns import Column, Role
from wdsprep.format.manifest import Manifest, ModelRecord
from wdsprep.recipe import Entry, Recipe
from wdsprep.recipe.loading import load_recipe
from wdsprep.recipe.pipeline_defaults import with_pipeline_defaults
from wdsprep.sources.prepared import manifest_of, read_file
from wdsprep.storage import open_folder

_MOST_TO_ASK = 64  # more sources than these are shards from a shell's glob, and asking each would take long

# These choose and pack the samples. All other fields say what the columns mean, so a derived dataset takes them over.
_NOT_INHERITED = ("source", "join", "filter", "limit", "limits", "shard_bytes")


@dataclass(frozen=True)
class Inheritance:
    folder: str
    models: dict[str, ModelRecord]  # of the encoders whose columns are copied
    pins: dict[str, str]  # of those that run again, on new captions
    columns: list[Column]  # all marked as copied

    def empty_caption(self) -> dict[str, Any]:
        import numpy as np

        names = [column.name for column in self.columns if column.caption is not None]
        if not names:
            return {}
        data = read_file(self.folder, layout.EMPTY_CAPTION)
        if not data:
            raise UsageError(f"the source lacks its {layout.EMPTY_CAPTION}; run `wdsprep verify` on it")
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            return {name: arrays[name] for name in names}


def _meaning(manifest: Manifest) -> object:
    encoders = {column.encoder for column in manifest.columns.values()}
    return manifest.columns, {name: model for name, model in manifest.models.items() if name in encoders}


def _prepared_manifest(sources: Sequence[str], out: str, kind: str | None) -> Manifest | None:
    """The first one's, if the sources are prepared datasets."""
    if kind or len(sources) > _MOST_TO_ASK:
        return None
    found = {source: manifest for source in sources if (manifest := manifest_of(source))}
    output_is_among_sources = any(open_folder(source).url == out for source in found)
    if not found or output_is_among_sources:
        return None
    if len(found) < len(set(sources)):
        raise UsageError("a prepared dataset cannot be mixed with other sources; encode those first, then name both")
    first, *others = found.values()
    if any(_meaning(other) != _meaning(first) for other in others):
        raise UsageError("the prepared datasets have different columns or models, so they cannot be one dataset")
    return first


def _unchanged(recipe: Recipe, old: Recipe) -> list[Entry]:
    return [entry for entry in recipe.encoder_entries() if entry in old.encoder_entries()]


def _copied(recipe: Recipe, old: Recipe) -> list[str]:
    """The encoders that need not run again, since neither they nor their input have changed."""
    has_new_captions = bool(recipe.join and recipe.join.caption) or recipe.source.strip > old.source.strip
    return [entry.name for entry in _unchanged(recipe, old) if entry.spec.reads_pixels or not has_new_captions]


def _check_consent(recipe: Recipe, old: Recipe, changed_paths: Collection[str]) -> None:
    """A manifest is no consent to run code. Whatever would run must be named or trusted in this very call."""
    copied = _copied(recipe, old)
    for name, path, spec, _ in recipe.encoder_entries():
        if spec.reads_pixels or path in changed_paths:  # the former never run on a prepared dataset
            continue
        if spec.trusts_remote_code and f"{path}.trust_remote_code" not in changed_paths:
            raise UsageError(f"{path} brings its own code; if you trust it, add --set {path}.trust_remote_code=true")
        if spec.plugin and name not in copied and f"{path}.use" not in changed_paths:
            raise UsageError(f"{path} would run a plug-in; if you trust it, add --set {path}.use={spec.plugin}")


def resolve_recipe(
    sources: Sequence[str],
    out: str,
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None,
    changes: Iterable[tuple[str, Any]],
) -> Recipe:
    """With a prepared dataset as the source and no recipe named, the changes apply to that dataset's."""
    changes = list(changes)
    manifest = None
    if recipe is None:
        manifest = _prepared_manifest(sources, open_folder(out).url, dict(changes).get("source.kind"))
    if not manifest:
        return with_pipeline_defaults(load_recipe(recipe, changes))
    stored = manifest.recipe
    base = {name: value for name, value in stored.items() if name not in _NOT_INHERITED}
    base["source"] = {"strip": stored["source"]["strip"]}
    if "model" in dict(changes):  # which asks for its prompt, also if the first pass left that out
        resolved = with_pipeline_defaults(load_recipe(base | {"prompt": base.get("prompt") or {}}, changes))
    else:  # the stored recipe is whole, so its pipeline need not be at hand
        resolved = load_recipe(base, changes)
    _check_consent(resolved, load_recipe(base), dict(changes))
    return resolved


def _check_same_pixels(recipe: Recipe, old: Recipe) -> None:
    unchanged = _unchanged(recipe, old)
    fixed = [name for name in Recipe.model_fields if name not in (*_NOT_INHERITED, "model", "vae", "prompt", *SECTIONS)]
    changed = [name for name in fixed if getattr(recipe, name) != getattr(old, name)]
    changed += [
        x.path.partition(".")[0] for x in recipe.encoder_entries() if x.spec.reads_pixels and x not in unchanged
    ]
    if changed == ["vae"] and recipe.model and recipe.vae and old.vae and recipe.vae.model != old.vae.model:
        raise UsageError(
            f"a prepared dataset's latents are copied, and these come from {old.vae.model}. If that is the "
            f"pipeline's VAE too, add --vae {old.vae.model}; otherwise encode from the original sources"
        )
    if changed:
        kept = ", or from its kept images with --kind tar" if old.image.keep else ""
        raise UsageError(
            f"a prepared dataset's arrays are copied, so `{changed[0]}` must stay as it was; "
            f"to change it, encode from the original sources{kept}"
        )


def inherit(sources: Sequence[str], out: str, recipe: Recipe) -> Inheritance | None:
    """What the new dataset takes over. None unless the sources are prepared datasets."""
    manifest = _prepared_manifest(sources, out, recipe.source.kind)
    if not manifest:
        return None
    old = load_recipe(manifest.recipe)
    _check_same_pixels(recipe, old)
    copied = _copied(recipe, old)
    columns = [
        dataclasses.replace(column, copied=True)
        for column in manifest.columns.values()
        if column.encoder in copied or column.role in (Role.IMAGE, Role.RECORD)
    ]
    run_again = [entry.name for entry in _unchanged(recipe, old) if entry.name not in copied]
    return Inheritance(
        folder=os.path.expanduser(sources[0].removeprefix("file://").rstrip("/")),
        models={name: manifest.models[name] for name in copied},
        pins={name: manifest.models[name]["revision"] for name in run_again},
        columns=columns,
    )
