"""Which of a parent's columns the new dataset keeps, and what it takes to compute the others."""

from collections.abc import Collection, Sequence

from wdsprep.dataset.columns import CAPTION, FIRST_HIDDEN, FIRST_LATENT, Column, Role
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.migrations.runs import known_faults
from wdsprep.encoders import SECTIONS
from wdsprep.encoders.prompt import NAME as PROMPT
from wdsprep.errors import UsageError
from wdsprep.media.images.spec import View
from wdsprep.recipe import Recipe
from wdsprep.recipe.controls import rescaled_for_text
from wdsprep.recipe.loading import load_recipe
from wdsprep.records import MAIN

# These choose and pack the samples. All other fields say what the columns mean, so the new dataset takes them over.
NOT_INHERITED = ("source", "join", "filter", "limit", "limits", "shard_bytes")


def _shows_its_crop(column: Column) -> bool:
    """A latent does, and so do patches. A score or a pooled vector stays true of the picture however that is cut."""
    if column.is_of_whole_picture:
        return False
    is_a_summary = column.role in (Role.OUTPUT, Role.POOLED) and len(column.shape) < 2
    return bool(column.view) and column.role not in (Role.RECORD, Role.MEASURES) and not is_a_summary


def has_a_fixed_crop(manifest: Manifest) -> bool:
    """A dataset that was only measured or scored can still choose its size and its buckets."""
    return any(map(_shows_its_crop, manifest.columns.values()))


def _same_views(recipe: Recipe, old: Recipe) -> set[str]:
    """Those that have the pixels that they had, whatever is stored of them."""

    def pixels(view: View) -> object:
        specs = [spec.model_copy(update={"keep": False}) for spec in (view.spec, view.if_unaligned) if spec]
        return view.image, view.is_aligned, view.max_stretch, view.needs_file, view.store == "weights", specs

    before = {name: pixels(view) for name, view in old.all_views().items()}
    return {name for name, view in recipe.all_views().items() if before.get(name) == pixels(view)}


def _may_get_generated_captions(recipe: Recipe, old: Recipe, manifest: Manifest) -> bool:
    """A captioner's text becomes the caption where there is none, or where its earlier text was."""
    running = {name for name, spec in recipe.captioners.items() if spec != old.captioners.get(name)}
    has_gaps = CAPTION.name not in manifest.columns or manifest.notes.get("empty_captions")
    return bool(running and recipe.source.store_captions is not False and (has_gaps or running & old.captioners.keys()))


def has_new_captions(recipe: Recipe, old: Recipe, manifest: Manifest) -> bool:
    source = recipe.source
    if _may_get_generated_captions(recipe, old, manifest):
        return True
    is_joined = bool(recipe.join and recipe.join.caption)
    are_chosen_anew = source.caption or source.caption_names or source.caption_count != old.source.caption_count
    are_rewritten = source.caption_template or source.tags != old.source.tags or source.strip > old.source.strip
    return is_joined or bool(are_chosen_anew or are_rewritten)


def kept_encoders(recipe: Recipe, manifest: Manifest) -> list[str]:
    """Those that need not run again, since neither they nor their input have changed."""
    old = load_recipe(manifest.recipe)
    views, are_captions_new = _same_views(recipe, old), has_new_captions(recipe, old, manifest)
    if not has_a_fixed_crop(manifest):
        views.add(MAIN)
    of_captions = {column.encoder for column in manifest.columns.values() if column.caption is not None}
    return [
        entry.name
        for entry in recipe.encoder_entries()
        if entry in old.encoder_entries()
        and entry.seen_views <= views
        and not (are_captions_new and entry.name in of_captions)
    ]


def same_encoders(recipe: Recipe, manifest: Manifest) -> list[str]:
    """Those whose stored results still hold for a sample that keeps its captions."""
    old = load_recipe(manifest.recipe)
    views, faulty = _same_views(recipe, old), known_faults(manifest.models)
    same = [entry for entry in recipe.encoder_entries() if entry in old.encoder_entries() and entry.seen_views <= views]
    return [entry.name for entry in same if entry.name not in faulty and recipe.seed == old.seed]


def _check_same_cut(recipe: Recipe, old: Recipe, manifest: Manifest) -> None:
    free = (
        *NOT_INHERITED,
        "model",
        "vae",
        "prompt",
        FIRST_LATENT,
        FIRST_HIDDEN,
        "image",
        "views",
        "measure",
        *SECTIONS,
    )
    changed = [name for name in Recipe.model_fields if name not in free and getattr(recipe, name) != getattr(old, name)]
    if MAIN not in _same_views(recipe, old) and has_a_fixed_crop(manifest):
        changed.append("image")
    if "video" in changed:
        raise UsageError(
            "a prepared dataset keeps its stills and its clips, so `video` and --frames must stay as they were. The "
            "Loader's `frames` gives shorter clips. For any others, encode from the original sources"
        )
    if changed:
        kept = ", or from its kept images with --kind tar" if old.image.keep else ""
        raise UsageError(
            f"a prepared dataset's arrays are copied, so `{changed[0]}` must stay as it was. For another size, add a "
            f"view, as in --set views.hi.size=512. Otherwise encode from the original sources{kept}"
        )


def _is_kept(column: Column, recipe: Recipe, views: Collection[str], encoders: Collection[str]) -> bool:
    """`views` have their old pixels, and `encoders` their old results."""
    if column.encoder:
        return column.encoder in encoders
    if column.role is Role.MEASURES:
        return recipe.measure is True and all(view in views for view in recipe.file_views.pictures[1:])
    if column.view not in views:
        return False
    if column.role is Role.IMAGE:
        keep = recipe.all_views()[column.view or MAIN].spec.keep
        return bool(keep) and (keep == "jpg") == column.member.endswith("jpg")
    return column.role is Role.RECORD or "latent" in encoders  # weights have the latent's size


def kept_columns(recipe: Recipe, manifest: Manifest) -> list[Column]:
    """The record is among them if the main image is cut as before. Captions and labels are always written anew."""
    old = load_recipe(manifest.recipe)
    _check_same_cut(recipe, old, manifest)
    encoders = set(kept_encoders(recipe, manifest)) - known_faults(manifest.models).keys()
    views = _same_views(recipe, old)
    return [column for column in manifest.columns.values() if _is_kept(column, recipe, views, encoders)]


def _views_to_encode(recipe: Recipe, kept: Sequence[Column]) -> set[str]:
    encoders = {column.encoder for column in kept}
    return {view for x in recipe.encoder_entries() if x.name not in encoders for view in x.seen_views}


def usable_crops(recipe: Recipe, kept: Sequence[Column]) -> list[Column]:
    """The kept PNGs that have the very pixels which a new encoder is to see."""
    views = _views_to_encode(recipe, kept)
    if not any(column.encoder == PROMPT for column in kept):
        views.difference_update(rescaled_for_text(recipe))
    encoders = {column.encoder for column in kept}
    for entry in recipe.encoder_entries():
        if entry.name not in encoders and entry.spec.sees_whole_pictures:
            views -= entry.seen_views
    return [x for x in kept if x.role is Role.IMAGE and x.member.endswith("png") and x.view in views]


def _views_to_store(recipe: Recipe, kept: Sequence[Column]) -> set[str]:
    """Those of which a new column is made with no model."""
    views = recipe.all_views().values()
    wanted = {(Role.RECORD, MAIN)}
    wanted |= {(Role.IMAGE, view.name) for view in views if view.spec.keep}
    wanted |= {(Role.WEIGHTS, view.name) for view in views if view.store == "weights"}
    if recipe.measure or recipe.filter.needs_measures:
        wanted.add((Role.MEASURES, MAIN))
    if recipe.measure and not any(x.role is Role.MEASURES for x in kept):
        wanted |= {(Role.MEASURES, view) for view in recipe.file_views.pictures}
    return {view for role, view in wanted if not any(x.role is role and x.view == view for x in kept)}


def needs_originals(recipe: Recipe, kept: Sequence[Column]) -> bool:
    in_crops = {column.view for column in usable_crops(recipe, kept)}
    return bool(_views_to_store(recipe, kept) or _views_to_encode(recipe, kept) - in_crops)


def reads_view_files(recipe: Recipe, kept: Sequence[Column]) -> bool:
    """Whether a new column is made from a file that no stored digest vouches for."""
    read = _views_to_store(recipe, kept) | _views_to_encode(recipe, kept)
    return needs_originals(recipe, kept) and any(recipe.all_views()[view].image != MAIN for view in read)


def pins(recipe: Recipe, manifest: Manifest) -> dict[str, str]:
    """A model that runs again, on new captions or on a new view, keeps its revision."""
    before = {entry.path: entry for entry in reversed(load_recipe(manifest.recipe).encoder_entries())}
    same = [x for x in recipe.encoder_entries() if x.path in before and before[x.path].spec == x.spec]
    found = {x.name: manifest.models[before[x.path].name]["revision"] for x in same}
    if recipe.first_latent and "latent" in found:
        found[FIRST_LATENT] = found["latent"]
    return found
