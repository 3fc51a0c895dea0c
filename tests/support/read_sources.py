"""Reads sources as a worker does, with no job and no model."""

import dataclasses

from wdsprep.errors import Rejected
from wdsprep.recipe.loading import load_recipe
from wdsprep.records import MAIN, Sample, Skip
from wdsprep.run.site import for_recipe
from wdsprep.sources import list_units
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.looking import look
from wdsprep.sources.spans import with_spans


def context_of(fields=None, video=True, **changes):
    recipe = load_recipe({"video": {"frames": [9]}} if video else {}, (fields or {}).items())
    context = Context(recipe.source, recipe.limits, is_joined=bool(recipe.join))
    return dataclasses.replace(for_recipe(context, recipe), **changes)


def listing_of(source, context):
    list_units([str(source)], context, listing := Listing(lambda _: None))
    return listing


def read(source, context, use=lambda sample: sample):
    """What `use` makes of each sample while it is the current one, and the skips."""

    def used(item):
        try:
            return use(item) if isinstance(item, Sample) else item
        except Rejected as rejected:
            return Skip.of(item, rejected)

    items = [x for unit in listing_of(source, context).units for x in look(unit, context, lambda y: list(map(used, y)))]
    return [x for x in items if not isinstance(x, Skip)], [(x.key, x.reason) for x in items if isinstance(x, Skip)]


def content(file):
    with file.open() as handle:
        return handle.read()


def captioned(source, context):
    """Each main file's bytes with its caption, and the skips."""
    found, skips = read(source, context, lambda x: (content(x.images[MAIN]), x.caption()))
    return sorted(found), skips


def spans(source, context):
    found, skips = read(source, context, lambda x: with_spans(x, context.video, context))
    return [(x.key, *x.stretch, x.caption()) for own in found for x in own], skips
