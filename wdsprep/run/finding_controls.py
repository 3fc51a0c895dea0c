"""An editing pipeline finds its controls in the usual layouts, so that the user need not name them."""

import contextlib
import dataclasses
from collections.abc import Sequence

from wdsprep.errors import SourceError
from wdsprep.recipe import Recipe, controls
from wdsprep.recipe.loading import load_recipe
from wdsprep.sources import list_units, read_unit
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.looking import can_be_read_again
from wdsprep.sources.roles import Companions


def _wants_controls(recipe: Recipe) -> bool:
    if "control" in recipe.views:
        return recipe.views["control"].file is None and not controls.control_names(recipe)
    return not controls.control_names(recipe) and controls.takes_controls(recipe)


def _with(recipe: Recipe, main: str | None, files: Sequence[str]) -> Recipe:
    if main and not recipe.source.image:
        recipe = load_recipe(recipe.model_dump(exclude_unset=True), [("source.image", main)])
    return controls.with_controls(recipe, files)


def _look_for_companions(sources: Sequence[str], context: Context) -> None:
    """Raises Companions. A tar shows them only to whoever reads it."""
    listing = Listing(lambda _: None)
    list_units(sources, context, listing)
    for unit in filter(can_be_read_again, listing.units[:1]):
        with contextlib.suppress(SourceError), contextlib.closing(read_unit(unit, context, again=True)) as samples:
            next(samples, None)


def with_stored_controls(recipe: Recipe, stored: Recipe) -> Recipe:
    """A dataset that has been begun keeps those that were found then."""
    files = [stored.views[name].file or "" for name in controls.control_names(stored)]
    return _with(recipe, stored.source.image, files) if files and _wants_controls(recipe) else recipe


def with_found_controls(recipe: Recipe, sources: Sequence[str], context: Context) -> Recipe:
    if not _wants_controls(recipe):
        return recipe
    try:
        _look_for_companions(sources, dataclasses.replace(context, seeks_controls=True))
    except Companions as found:
        if found.is_certain:
            return _with(recipe, found.main, found.controls)
        if found.controls and (controls.lacks_control(recipe) or "control" in recipe.views):
            raise
    return recipe
