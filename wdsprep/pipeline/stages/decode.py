"""Turns each view of a group's samples into pixels."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from wdsprep.errors import Rejected
from wdsprep.media.images.decode import Decoded
from wdsprep.media.images.geometry import rescaled
from wdsprep.media.images.likeness import ENDS, MOTION, VIEW_MEASURES
from wdsprep.media.images.measures import Thumbnail, measure, take_thumbnail
from wdsprep.media.images.resize import cut_pixels, least_share
from wdsprep.media.images.spec import ImageSpec, View
from wdsprep.media.images.weights import cut_mask, full_mask, mask_of_file, mask_of_frames, mask_of_photo
from wdsprep.pipeline.stages.conditions import check_measures
from wdsprep.pipeline.stages.files import Footage, Picture
from wdsprep.pipeline.stages.items import UNMASKED, Cut, Group, Quota, Selected, pixels_name
from wdsprep.pipeline.work import Work
from wdsprep.processes import ResizablePool
from wdsprep.records import MAIN, Skip
from wdsprep.storage.liveness import beat


class _Pictures(NamedTuple):
    pixels: dict[str, np.ndarray]  # by `View.tensor` or `pixels_name`
    thumbnails: dict[str, Thumbnail]  # of the views that are measured
    ends: list[Thumbnail]  # of a clip that is measured: its first and its last frame


def _still_mask(cut: Cut, picture: Picture) -> np.ndarray:
    if cut.note == UNMASKED:
        return full_mask(picture.size)
    if cut.image == MAIN:
        return mask_of_photo(picture.data, picture.header)
    return mask_of_file(picture.data, picture.header)


def _mask(cut: Cut, view: View, frames: int) -> np.ndarray:
    """[H, W] or, in a video dataset, [T, H, W]. A mask that is one picture holds for every frame."""
    if isinstance(cut.file, Picture):
        mask = cut_mask(_still_mask(cut, cut.file), cut.crop, view.spec)
    elif cut.note == UNMASKED:
        mask = cut_mask(full_mask(cut.file.size), cut.crop, view.spec)
    else:
        return mask_of_frames(cut.file.scaled(view.name))
    return np.broadcast_to(mask, (frames, *mask.shape)) if view.has_time else mask


class _Decoder:
    """Of one sample. Views of one file share its decoding."""

    def __init__(self, work: Work, item: Selected) -> None:
        self._work, self._item, self._images = work, item, dict[object, Decoded]()

    def _decoded(self, view: View, spec: ImageSpec, shrink: float = 1.0) -> Decoded:
        """Of a clip: the frame that the view shows, or else the middle one."""
        cut = self._item.cuts[view.name]
        way = cut.image, view.place_in(cut.file.frames), spec.color, spec.background, shrink
        if way not in self._images:
            self._images[way] = cut.file.decoded(way[1], spec, shrink)
        return self._images[way]

    def _as_needed(self, view: View) -> Decoded:
        work = self._work
        is_seen_whole = any(x.sees_whole_pictures and own.name == view.name for x in work.encoders for own in x.views)
        if is_seen_whole and view.name not in work.used_views:
            return self._decoded(view, view.spec)
        return self._decoded(view, view.spec, least_share(self._item.cuts[view.name].crop, view.spec))

    def prove_sound(self, view: View) -> None:
        """Also if nothing uses its pixels. A clip has been decoded already."""
        if isinstance(self._item.cuts[view.name].file, Picture):
            self._as_needed(view)

    def thumbnail(self, view: View) -> Thumbnail:
        cut = self._item.cuts[view.name]
        sha256 = (cut.image == MAIN and self._item.naming.sha256) or cut.file.sha256
        return take_thumbnail(cut.file.data if isinstance(cut.file, Picture) else b"", self._as_needed(view), sha256)

    def ends(self, view: View) -> list[Thumbnail]:
        file = self._item.cuts[view.name].file
        places = (0, file.frames - 1) if isinstance(file, Footage) and file.frames > 1 else ()
        return [take_thumbnail(b"", file.decoded(place, view.spec), file.sha256) for place in places]

    def cropped(self, view: View) -> np.ndarray:
        cut, clip = self._item.cuts[view.name], self._item.clip
        if view.store == "weights":
            return _mask(cut, view, clip.frames if clip else 1)
        if isinstance(cut.file, Picture):
            pixels = cut_pixels(self._as_needed(view), cut.crop, view.spec, self._work.exact_resize)
            return pixels[None] if view.has_time else pixels
        if view.has_time:
            return cut.file.scaled(view.name)
        return cut.file.taken.kept[view.place_in(cut.file.frames)].cut(cut.crop, view.spec)

    def whole(self, view: View) -> np.ndarray:
        """With no regard to a colour profile, as the models' own code reads a file."""
        image = self._decoded(view, view.spec)
        if image.is_converted:
            image = self._decoded(view, view.spec.model_copy(update={"color": "ignore"}))
        return image.pixels

    def rescaled(self, view: View, scale: ImageSpec) -> np.ndarray:
        return cut_pixels(self._decoded(view, view.spec), rescaled(self._item.cuts[view.name].crop, scale), scale)


def _cut_views(work: Work, item: Selected) -> _Pictures:
    decoder, thumbnails, ends = _Decoder(work, item), {}, []
    for view in (view for view in work.views if view.name in item.cuts and view.store != "weights"):
        decoder.prove_sound(view)
        if view.name in work.measured_views:
            thumbnails[view.name] = decoder.thumbnail(view)
            ends += decoder.ends(view) if view.name == MAIN else []
    pixels = {view.tensor: decoder.cropped(view) for view in work.cropped_views if view.name in item.cuts}
    for encoder in work.encoders:
        for view in (view for view in encoder.views if view.name in item.cuts):
            if encoder.sees_whole_pictures:
                pixels[pixels_name(view, encoder)] = encoder.from_whole_picture(decoder.whole(view))
            elif scale := encoder.own_scale:
                pixels[pixels_name(view, encoder)] = decoder.rescaled(view, scale)
    return _Pictures(pixels, thumbnails, ends)


def _pictures(work: Work, item: Selected) -> _Pictures | Skip:
    beat()
    try:
        with work.handling(item.position):
            return _cut_views(work, item)
    except Rejected as rejected:
        return Skip.of(item.sample, rejected)


def _measured(item: Selected, pictures: _Pictures, work: Work) -> Selected | Skip:
    if not pictures.thumbnails:
        return item
    of_views = {view: measure(thumbnail) for view, thumbnail in pictures.thumbnails.items()}
    measures, main = of_views.pop(MAIN), item.cuts[MAIN].file
    if work.recipe.video:
        measures[MOTION] = main.taken.motion if isinstance(main, Footage) else 0.0
    if pictures.ends:
        measures[ENDS] = [measure(thumbnail)["phash"] for thumbnail in pictures.ends]
    try:
        check_measures(measures, work)
    except Rejected as rejected:
        return Skip.of(item.sample, rejected)
    return dataclasses.replace(item, measures=measures | ({VIEW_MEASURES: of_views} if of_views else {}))


def decode(groups: Iterable[Group], work: Work, quota: Quota) -> Iterator[Group]:
    with contextlib.closing(ResizablePool()) as pool:
        for group in groups:
            pictures = functools.partial(_pictures, work.without(group.reused))
            results = pool.map(pictures, group.samples, work.decode_threads())
            by_view: dict[str, list[np.ndarray]] = {}
            decoded = Group([], list(group.skips), group.progress, by_view, group.is_continued)
            for item, result in zip(group.samples, results, strict=True):
                if isinstance(result, Skip):
                    decoded.skips.append(result)
                elif isinstance(kept := _measured(item, result, work), Skip):
                    decoded.skips.append(kept)
                else:
                    decoded.samples.append(kept)
                    for name, pixels in result.pixels.items():
                        by_view.setdefault(name, []).append(pixels)
            quota.kept += len(decoded.samples)
            yield decoded
