"""The recipe of a dataset that is made from a prepared one, and what is copied instead of computed."""

import dataclasses
import io
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wdsprep.dataset import layout
from wdsprep.dataset.columns import Column, Role
from wdsprep.dataset.known_faults import known_faults
from wdsprep.dataset.manifest import Manifest, ModelRecord
from wdsprep.encoders import SECTIONS
from wdsprep.errors import UsageError
from wdsprep.media.images.spec import View
from wdsprep.recipe import Entry, Recipe
from wdsprep.recipe.loading import load_recipe
from wdsprep.recipe.pipeline_defaults import with_pipeline_defaults
from wdsprep.records import MAIN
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
    needs_originals: bool  # a column is computed from pixels that no kept image has

    def empty_caption(self) -> dict[str, Any]:
        import numpy as np

        names = [column.name for column in self.columns if column.caption is not None and not column.view]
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


def _same_views(recipe: Recipe, old: Recipe) -> set[str]:
    """Those that have the pixels that they had, whatever is stored of them."""

    def pixels(view: View) -> object:
        return view.image, view.is_aligned, view.store == "weights", view.spec.model_copy(update={"keep": False})

    before = {name: pixels(view) for name, view in old.all_views().items()}
    return {name for name, view in recipe.all_views().items() if before.get(name) == pixels(view)}


def _unchanged(recipe: Recipe, old: Recipe) -> list[Entry]:
    return [entry for entry in recipe.encoder_entries() if entry in old.encoder_entries()]


def _has_new_captions(recipe: Recipe, old: Recipe) -> bool:
    source = recipe.source
    is_joined = bool(recipe.join and recipe.join.caption)
    are_chosen_anew = source.caption_names or source.caption_count != old.source.caption_count
    return is_joined or bool(are_chosen_anew or source.caption_template) or source.strip > old.source.strip


def _copied(recipe: Recipe, old: Recipe) -> list[str]:
    """The encoders that need not run again, since neither they nor their input have changed."""
    views, has_new_captions = _same_views(recipe, old), _has_new_captions(recipe, old)
    return [
        name
        for name, _, spec, view in _unchanged(recipe, old)
        if (view in views or not spec.reads_pixels) and not (has_new_captions and spec.reads_captions)
    ]


def _check_consent(recipe: Recipe, old: Recipe, changed_paths: Collection[str]) -> None:
    """A manifest is no consent to run code. Whatever would run must be named or trusted in this very call."""
    copied = _copied(recipe, old)
    for name, path, spec, _ in recipe.encoder_entries():
        if path in changed_paths or (spec.reads_pixels and name in copied):
            continue
        if spec.trusts_remote_code and f"{path}.trust_remote_code" not in changed_paths:
            raise UsageError(f"{path} brings its own code; if you trust it, add --set {path}.trust_remote_code=true")
        if spec.plugin and name not in copied and f"{path}.use" not in changed_paths:
            raise UsageError(f"{path} would run a plug-in; if you trust it, add --set {path}.use={spec.plugin}")


def _has_pixels(manifest: Manifest) -> bool:
    """Whether anything rests on how its images were cut. A dataset that was only measured can still choose."""
    return any(x.view and x.role not in (Role.RECORD, Role.MEASURES) for x in manifest.columns.values())


def _inherited_fields(manifest: Manifest) -> dict[str, Any]:
    stored = load_recipe(manifest.recipe)
    fields = {name: value for name, value in manifest.recipe.items() if name not in _NOT_INHERITED}
    fields["source"] = {"strip": stored.source.strip}
    if stored.source.caption_count > 1:  # they are stored, and are not looked for again
        fields["source"]["captions"] = stored.source.caption_count
    return fields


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
    base = _inherited_fields(manifest)
    if "model" in dict(changes):  # which asks for its prompt, also if the first pass left that out
        fields = base | {"prompt": base.get("prompt") or {}}
        if not _has_pixels(manifest):  # and for its latents, at its own size
            fields |= {"vae": {}, "image": load_recipe(base).image.model_dump(exclude_defaults=True)}
        resolved = with_pipeline_defaults(load_recipe(fields, changes))
    else:  # the stored recipe is whole, so its pipeline need not be at hand
        resolved = load_recipe(base, changes)
    _check_consent(resolved, load_recipe(base), dict(changes))
    return resolved


def _check_same_cut(recipe: Recipe, old: Recipe, manifest: Manifest) -> None:
    free = (*_NOT_INHERITED, "model", "vae", "prompt", "image", "views", "measure", *SECTIONS)
    changed = [name for name in Recipe.model_fields if name not in free and getattr(recipe, name) != getattr(old, name)]
    if MAIN not in _same_views(recipe, old) and _has_pixels(manifest):
        changed.append("image")
    if changed:
        kept = ", or from its kept images with --kind tar" if old.image.keep else ""
        raise UsageError(
            f"a prepared dataset's arrays are copied, so `{changed[0]}` must stay as it was. For another size, add a "
            f"view, as in --set views.hi.size=512. Otherwise encode from the original sources{kept}"
        )


def _is_copied(column: Column, recipe: Recipe, views: Collection[str], encoders: Collection[str]) -> bool:
    """`views` have their old pixels, and `encoders` their old results."""
    if column.encoder:
        return column.encoder in encoders
    if column.role is Role.MEASURES:
        return recipe.measure
    if column.view not in views:
        return False
    if column.role is Role.IMAGE:
        keep = recipe.all_views()[column.view or MAIN].spec.keep
        return bool(keep) and (keep == "jpg") == column.member.endswith("jpg")
    return column.role is Role.RECORD or "latent" in encoders  # weights have the latent's size


def _needs_originals(recipe: Recipe, columns: Sequence[Column], copied: Collection[str]) -> bool:
    """Whether a column that is not copied needs more than the pixels of a kept PNG."""

    def is_copied(role: Role, view: str) -> bool:
        return any(column.role is role and column.view == view for column in columns)

    views = recipe.all_views().values()
    in_png = {column.view for column in columns if column.role is Role.IMAGE and column.member.endswith("png")}
    encoded = {x.view for x in recipe.encoder_entries() if x.spec.reads_pixels and x.name not in copied}
    stored = [(Role.RECORD, MAIN), *[(Role.MEASURES, MAIN)] * recipe.measure]
    stored += [(Role.IMAGE, view.name) for view in views if view.spec.keep]
    stored += [(Role.WEIGHTS, view.name) for view in views if view.store == "weights"]
    return bool(encoded - in_png) or not all(is_copied(role, view) for role, view in stored)


def _pins(recipe: Recipe, old: Recipe, manifest: Manifest, copied: Collection[str]) -> dict[str, str]:
    """A model that runs again, on new captions or on a new view, keeps its revision."""
    before = {entry.path: entry for entry in reversed(old.encoder_entries())}
    same = [x for x in recipe.encoder_entries() if x.path in before and before[x.path].spec == x.spec]
    return {x.name: manifest.models[before[x.path].name]["revision"] for x in same if x.name not in copied}


def inherit(
    sources: Sequence[str], out: str, recipe: Recipe, copied_before: Collection[str] = ()
) -> Inheritance | None:
    """What the new dataset takes over. None unless the sources are prepared datasets.

    Columns that are known to be wrong are computed again, unless an earlier run has `copied_before` their encoder's.
    """
    manifest = _prepared_manifest(sources, out, recipe.source.kind)
    if not manifest:
        return None
    old = load_recipe(manifest.recipe)
    _check_same_cut(recipe, old, manifest)
    wrong = known_faults(manifest.models).keys() - set(copied_before)
    copied = [name for name in _copied(recipe, old) if name not in wrong]
    views = _same_views(recipe, old)
    columns = [
        dataclasses.replace(column, copied=True)
        for column in manifest.columns.values()
        if _is_copied(column, recipe, views, copied)
    ]
    return Inheritance(
        folder=os.path.expanduser(sources[0].removeprefix("file://").rstrip("/")),
        models={name: manifest.models[name] for name in copied},
        pins=_pins(recipe, old, manifest, copied),
        columns=columns,
        needs_originals=_needs_originals(recipe, columns, copied),
    )
