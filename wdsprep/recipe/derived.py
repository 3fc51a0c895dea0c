"""The recipe of a dataset that is made from a prepared one, and what is copied instead of computed."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wdsprep.errors import UsageError
from wdsprep.format import layout
from wdsprep.recipe import Recipe
from wdsprep.recipe.loading import load_recipe
from wdsprep.records import Column
from wdsprep.sources.prepared import manifest_of, read_file
from wdsprep.storage import open_folder

_FROM_PIXELS = ("image", "vae", "vision", "seed")
_ALWAYS_WRITTEN = ("txt", "cls", "json")
_MOST_TO_ASK = 64  # more sources than these are shards from a shell's glob, and asking each would take long


@dataclass(frozen=True)
class Inheritance:
    folder: str
    models: dict[str, dict[str, Any]]  # of the encoders whose columns are copied
    pins: dict[str, str]  # of those that run again, on new captions
    columns: list[Column]

    def empty_caption(self) -> dict[str, Any]:
        import numpy as np

        names = [column.name for column in self.columns if "text" in column.info]
        if not names:
            return {}
        if not (data := read_file(self.folder, layout.EMPTY_CAPTION)):
            raise UsageError(f"the source lacks its {layout.EMPTY_CAPTION}; run `wdsprep verify` on it")
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            return {name: arrays[name] for name in names}


def _prepared(sources: Sequence[str], out: str, kind: str | None) -> list[dict[str, Any]]:
    manifests = [manifest_of(source) for source in sources] if len(sources) <= _MOST_TO_ASK and not kind else []
    found = [manifest for manifest in manifests if manifest]
    if any(manifest and open_folder(x).url == out for x, manifest in zip(sources, manifests, strict=False)):
        return []  # the output lies among its own sources
    if found and len(found) < len(manifests):
        raise UsageError("a prepared dataset cannot be mixed with other sources; encode those first, then name both")
    for other in found[1:]:
        if (other["columns"], other["models"]) != (found[0]["columns"], found[0]["models"]):
            raise UsageError("the prepared datasets have different columns or models, so they cannot be one dataset")
    return found


def resolve_recipe(
    sources: Sequence[str],
    out: str,
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None,
    changes: Iterable[tuple[str, Any]],
) -> Recipe:
    """With a prepared dataset as the source and no recipe named, the changes apply to that dataset's."""
    changes = list(changes)
    if recipe is not None or not (found := _prepared(sources, open_folder(out).url, dict(changes).get("source.kind"))):
        return load_recipe(recipe, changes)
    stored = found[0]["recipe"]
    base = {name: stored[name] for name in (*_FROM_PIXELS, "text")} | {"source": {"strip": stored["source"]["strip"]}}
    resolved = load_recipe(base, changes)
    for section in resolved.with_own_code:  # a manifest is no consent; a VAE never runs here
        if section != "vae" and f"{section}.trust_remote_code" not in dict(changes):
            raise UsageError(
                f"{section} brings its own code; if you trust it, add --set {section}.trust_remote_code=true"
            )
    return resolved


def inherit(sources: Sequence[str], out: str, recipe: Recipe) -> Inheritance | None:
    if not (found := _prepared(sources, out, recipe.source.kind)):
        return None
    manifest, old = found[0], Recipe.model_validate(found[0]["recipe"])
    same_pixels = {
        "image": recipe.image == old.image,
        "vae": recipe.vae in (old.vae, None),
        "seed": recipe.seed == old.seed,
    }
    same_pixels["vision"] = all(old.vision.get(name) == spec for name, spec in recipe.vision.items())
    if changed := next((name for name, same in same_pixels.items() if not same), None):
        kept = ", or from its kept images with --kind tar" if old.image.keep else ""
        raise UsageError(
            f"a prepared dataset's arrays are copied, so `{changed}` must stay as it was; "
            f"to change it, encode from the original sources{kept}"
        )
    unchanged = [name for name, spec in recipe.text.items() if old.text.get(name) == spec]
    new_captions = bool(recipe.join and recipe.join.caption) or recipe.source.strip > old.source.strip
    copied = [*(["latent"] if recipe.vae else []), *recipe.vision, *([] if new_captions else unchanged)]
    columns = [
        Column(
            entry["member"],
            entry["dtype"],
            tuple(entry["shape"]),
            {k: v for k, v in entry.items() if k not in ("member", "dtype", "shape")},
        )
        for name, entry in manifest["columns"].items()
        if name not in _ALWAYS_WRITTEN and entry.get("encoder") in (*copied, None)
    ]
    pins = {name: manifest["models"][name]["revision"] for name in unchanged if name not in copied}
    folder = os.path.expanduser(sources[0].removeprefix("file://").rstrip("/"))
    return Inheritance(folder, {name: manifest["models"][name] for name in copied}, pins, columns)
