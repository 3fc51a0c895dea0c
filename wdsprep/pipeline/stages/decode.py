"""Turns each view of a group's samples into pixels."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

import numpy as np

from wdsprep.errors import Rejected
from wdsprep.images.resize import load_pixels
from wdsprep.pipeline.stages.items import Group, Quota, Selected
from wdsprep.pipeline.work import Work
from wdsprep.processes import ResizablePool
from wdsprep.records import Skip
from wdsprep.storage.liveness import beat


def _pixels(work: Work, item: Selected) -> dict[str, np.ndarray] | Skip:
    """By view. One whose pixels nothing uses is decoded all the same, which proves its image sound."""
    beat()
    pixels = {}
    for view in work.views:
        cut = item.cuts[view.name]
        try:
            with work.handling(item.position):
                decoded = load_pixels(cut.data, cut.header, cut.crop, view.spec, work.exact_resize)
        except Rejected as rejected:
            return Skip(item.sample.key, rejected.reason, rejected.detail)
        if view.name in work.used_views:
            pixels[view.name] = decoded
    return pixels


def decode(groups: Iterable[Group], work: Work, quota: Quota) -> Iterator[Group]:
    with contextlib.closing(ResizablePool()) as pool:
        for group in groups:
            results = pool.map(functools.partial(_pixels, work), group.samples, work.decode_threads())
            decoded = Group([], list(group.skips), group.progress, {name: [] for name in work.used_views})
            for item, result in zip(group.samples, results, strict=True):
                if isinstance(result, Skip):
                    decoded.skips.append(result)
                    continue
                decoded.samples.append(item)
                for name, pixels in result.items():
                    decoded.pixels[name].append(pixels)
            quota.kept += len(decoded.samples)
            yield decoded
