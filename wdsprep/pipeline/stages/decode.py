"""Turns each view of a group's samples into pixels."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from wdsprep.errors import Rejected
from wdsprep.media.images.decode import Decoded, decode_whole
from wdsprep.media.images.geometry import rescaled
from wdsprep.media.images.likeness import VIEW_MEASURES
from wdsprep.media.images.measures import Thumbnail, measure, take_thumbnail
from wdsprep.media.images.resize import cut_pixels, least_share
from wdsprep.media.images.spec import ImageSpec
from wdsprep.media.images.weights import cut_mask, full_mask, mask_of_file, mask_of_photo
from wdsprep.pipeline.stages.conditions import check_measures
from wdsprep.pipeline.stages.items import UNMASKED, Cut, Group, Quota, Selected, pixels_name
from wdsprep.pipeline.work import Work
from wdsprep.processes import ResizablePool
from wdsprep.records import MAIN, Skip
from wdsprep.storage.liveness import beat


class _Pictures(NamedTuple):
    pixels: dict[str, np.ndarray]  # by view
    thumbnails: dict[str, Thumbnail]  # of the views that are measured


def _mask(cut: Cut) -> np.ndarray:
    if cut.note == UNMASKED:
        return full_mask(cut.header)
    if cut.image == MAIN:
        return mask_of_photo(cut.data, cut.header)
    return mask_of_file(cut.data, cut.header)


def _cut_views(work: Work, item: Selected) -> _Pictures:
    """Views of one image share its decoding. One whose pixels nothing uses is decoded too, which proves it sound."""
    pixels, thumbnails, images = {}, {}, dict[object, Decoded]()

    def decoded(cut: Cut, spec: ImageSpec, shrink: float) -> Decoded:
        way = cut.image, spec.color, spec.background, shrink
        if way not in images:
            images[way] = decode_whole(cut.data, cut.header, spec, shrink)
        return images[way]

    def whole(cut: Cut, spec: ImageSpec) -> np.ndarray:
        """With no regard to a colour profile, as the models' own code reads a file."""
        image = decoded(cut, spec, 1.0)
        if image.is_converted:
            image = decoded(cut, spec.model_copy(update={"color": "ignore"}), 1.0)
        return image.pixels

    for view in (view for view in work.views if view.name in item.cuts):
        cut, spec = item.cuts[view.name], view.spec
        if view.store == "weights":
            pixels[view.name] = cut_mask(_mask(cut), cut.crop, spec)
            continue
        seeing = [encoder for encoder in work.encoders if view in encoder.views]
        is_only_seen_whole = view.name not in work.used_views and any(x.sees_whole_pictures for x in seeing)
        image = decoded(cut, spec, 1.0 if is_only_seen_whole else least_share(cut.crop, spec))
        if view.name in work.measured_views:
            thumbnails[view.name] = take_thumbnail(cut.data, image, item.naming.sha256 if cut.image == MAIN else "")
        if view.name in work.used_views:
            pixels[view.name] = cut_pixels(image, cut.crop, spec, work.exact_resize)
        for encoder in seeing:
            if encoder.sees_whole_pictures:
                pixels[pixels_name(view.name, encoder)] = encoder.from_whole_picture(whole(cut, spec))
            elif scale := encoder.own_scale:
                own = cut_pixels(decoded(cut, spec, 1.0), rescaled(cut.crop, scale), scale)
                pixels[pixels_name(view.name, encoder)] = own
    return _Pictures(pixels, thumbnails)


def _pictures(work: Work, item: Selected) -> _Pictures | Skip:
    beat()
    try:
        with work.handling(item.position):
            return _cut_views(work, item)
    except Rejected as rejected:
        return Skip.of(item.sample, rejected)


def _measured(item: Selected, thumbnails: dict[str, Thumbnail], work: Work) -> Selected | Skip:
    if not thumbnails:
        return item
    of_views = {view: measure(thumbnail) for view, thumbnail in thumbnails.items()}
    measures = of_views.pop(MAIN)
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
                elif isinstance(kept := _measured(item, result.thumbnails, work), Skip):
                    decoded.skips.append(kept)
                else:
                    decoded.samples.append(kept)
                    for name, pixels in result.pixels.items():
                        by_view.setdefault(name, []).append(pixels)
            quota.kept += len(decoded.samples)
            yield decoded
