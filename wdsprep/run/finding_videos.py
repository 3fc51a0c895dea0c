"""With a video model and no `video` in the call, the sources say whether a dataset holds clips or stills."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from wdsprep.errors import Rejected, SourceError, UsageError
from wdsprep.media.video.spec import VideoSpec
from wdsprep.recipe import Recipe
from wdsprep.recipe.pipeline_defaults import as_video_dataset
from wdsprep.recipe.video_defaults import takes_clips
from wdsprep.records import MAIN, Sample, Skip
from wdsprep.sources import list_units
from wdsprep.sources.base import Context, Listing, source_of
from wdsprep.sources.looking import can_be_read_again, look
from wdsprep.sources.unread_videos import VideosFound, moves

_SAMPLES_TO_OPEN = 32


def leaves_video_open(recipe: Recipe) -> bool:
    return "video" not in recipe.model_fields_set


def _open_the_first(items: Iterator[Sample | Skip]) -> None:
    for item in itertools.islice(items, _SAMPLES_TO_OPEN):
        if isinstance(item, Sample) and MAIN in item.images:
            with contextlib.suppress(Rejected):
                if moves(item.images[MAIN].read()):
                    raise VideosFound(item.key)


def _look_for_videos(sources: Sequence[str], context: Context) -> None:
    """Raises VideosFound. A tar shows its files only to whoever reads it."""
    listing = Listing(lambda _: None)
    list_units(sources, context, listing)
    units = [x for x in listing.units if can_be_read_again(x) and x.kind not in ("folder", "zip")]
    for unit in dict.fromkeys([units[0], units[len(units) // 2], units[-1]] if units else ()):
        is_remote = not source_of(unit.kind).is_local(unit.access)
        with contextlib.suppress(SourceError):
            look(unit, dataclasses.replace(context, wants_only_the_start=is_remote), _open_the_first)


def with_stored_video(recipe: Recipe, stored: Recipe) -> Recipe:
    """A dataset that has been begun keeps what was found then."""
    if not (stored.video and leaves_video_open(recipe)):
        return recipe
    return as_video_dataset(recipe, stored.video)


def with_found_video(recipe: Recipe, sources: Sequence[str], context: Context) -> tuple[Recipe, bool]:
    """Also whether a video model is kept to stills only because no video was found."""
    if not (leaves_video_open(recipe) and takes_clips(recipe)):
        return recipe, False
    try:
        _look_for_videos(sources, dataclasses.replace(context, expects_no_videos=True, seeks_videos=True, asks=False))
    except VideosFound:
        return as_video_dataset(recipe, VideoSpec()), False
    except UsageError:  # the real listing says what is wrong
        pass
    return recipe, True
