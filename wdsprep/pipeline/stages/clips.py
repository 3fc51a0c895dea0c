"""Turns a sample's video into clips. Its other videos, such as a control, are cut at the same moments."""

import contextlib
import functools
import math
from collections.abc import Generator, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from wdsprep.errors import Rejected
from wdsprep.media.images.spec import WHITE, ImageSpec
from wdsprep.media.video.clips import Taken, choose_clips, take_clip
from wdsprep.media.video.frames import Frame
from wdsprep.media.video.reading import Video
from wdsprep.pipeline.stages.cuts import Planned, PlannedCut, in_its_file
from wdsprep.pipeline.stages.files import Film, Footage, Picture, Scaled
from wdsprep.pipeline.stages.items import UNMASKED, Cut
from wdsprep.pipeline.work import Work
from wdsprep.records import CLIP, MAIN, Clip, Sample


def spread(frames: int, count: int) -> list[int]:
    """So many places in a clip, each in the middle of an equal share of it."""
    return sorted({(2 * share + 1) * frames // (2 * count) for share in range(count)})


def _kept_places(work: Work, frames: int) -> set[int]:
    """Those of a clip's frames that some model or measure takes for a picture."""
    places = {0, frames // 2, frames - 1} if work.measures else {0, frames // 2}
    return places.union(spread(frames, work.captioners[work.asked].frames)) if work.asked else places


def _mask_in(frame: Frame, cut: PlannedCut, spec: ImageSpec) -> np.ndarray:
    """Its alpha channel, which is how much of the background it hides. Of an opaque mask, its colours."""
    backgrounds = (spec.model_copy(update={"background": color}) for color in ((0, 0, 0), WHITE))
    on_black, on_white = (frame.cut(cut.crop, own) for own in backgrounds)
    if cut.image != MAIN and np.array_equal(on_black, on_white):
        return on_black
    return 255 - (np.maximum(on_white, on_black) - on_black)


def _scale(planned: Planned, image: str, work: Work, frame: Frame) -> Scaled:
    scaled = {}
    for view in work.moving_views:
        cut = planned.cuts.get(view.name)
        if not cut or cut.image != image or cut.note == UNMASKED:
            continue
        is_a_mask = view.store == "weights"
        scaled[view.name] = _mask_in(frame, cut, view.spec) if is_a_mask else frame.cut(cut.crop, view.spec)
    return scaled


def _check_same_pace(main: Video, other: Video, clip: Clip) -> None:
    """A depth video is often saved with its target's frames at another rate. Its moments are then not the target's."""
    frames_apart = abs(main.fps - other.fps) * (clip.start + clip.seconds)
    have_one_length = abs(main.duration - other.duration) <= 1.5 / min(main.fps, other.fps)
    if frames_apart > 0.5 and not have_one_length:
        raise Rejected(
            "other_rate",
            f"it lasts {other.duration:.2f} s at {other.fps:.4g} frames a second, and the main video "
            f"{main.duration:.2f} s at {main.fps:.4g}; save both at one rate",
        )


def _at_the_same_moments(planned: Planned, image: str, film: Film, clip: Clip, work: Work) -> Taken[Scaled]:
    with in_its_file(image):
        if isinstance(main := planned.files[MAIN], Film):
            _check_same_pace(main.video, film.video, clip)
        scale, kept = functools.partial(_scale, planned, image, work), functools.partial(_kept_places, work)
        return take_clip(film.video, clip, scale, kept)


def _cuts(planned: Planned, clip: Clip | None, taken: Mapping[str, Taken[Scaled]], work: Work) -> dict[str, Cut]:
    """`taken` has the clip of each film that has been decoded already. Raises Rejected."""
    files = dict[str, Picture | Footage]()
    for image in dict.fromkeys(cut.image for cut in planned.cuts.values()):
        file = planned.files[image]
        if isinstance(file, Picture):
            files[image] = file
        elif clip:
            own = taken.get(image) or _at_the_same_moments(planned, image, file, clip, work)
            files[image] = Footage(own, file.size, file.sha256)
        else:
            raise Rejected("video_for_a_still", f"the sample is a picture, and its {image[1:]} is a video")
    return {view: Cut(cut.image, files[cut.image], cut.crop, cut.note) for view, cut in planned.cuts.items()}


class Take(NamedTuple):
    """What a sample is made of: a clip of its video or, with no clip, its picture."""

    clip: Clip | None
    cuts: Mapping[str, Cut]  # by view


def _takes(sample: Sample, planned: Planned, work: Work) -> Generator[Take | Rejected, None, None]:
    main, spec = planned.files.get(MAIN), work.recipe.video
    if sample.earlier or not (spec and isinstance(main, Film)):
        stored = sample.earlier.record.get(CLIP) if sample.earlier else None
        clip = Clip(**stored) if stored else None
        yield Take(clip, _cuts(planned, clip, {}, work))
        return
    scale, kept = functools.partial(_scale, planned, MAIN, work), functools.partial(_kept_places, work)
    for taken in choose_clips(main.video, spec, sample.stretch, scale, kept):
        try:
            yield Take(taken.clip, _cuts(planned, taken.clip, {MAIN: taken}, work))
        except Rejected as rejected:  # the video's other clips may be sound
            yield rejected


def takes(sample: Sample, planned: Planned, position: int, work: Work) -> Iterator[Take | Rejected]:
    """One for a picture, and for a prepared dataset's sample. A video is decoded only as far as its next take."""
    with contextlib.closing(_takes(sample, planned, work)) as found:
        try:
            while True:
                with work.handling(position):
                    take = next(found, None)
                if take is None:
                    return
                yield take
        except Rejected as rejected:
            yield rejected


def seconds_to_choose_from(sample: Sample, planned: Planned) -> float:
    if sample.earlier or not isinstance(main := planned.files.get(MAIN), Film):
        return 0.0
    start, end = sample.stretch
    return max(0.0, min(main.video.duration, math.inf if end is None else end) - start)


def seconds_ahead(clip: Clip | None, sample: Sample, footage: float, work: Work) -> float:
    """How many of those may still give clips after this one."""
    if not (clip and work.recipe.video) or work.recipe.video.clips in ("head", "middle", 1):
        return 0.0
    return max(0.0, sample.stretch[0] + footage - clip.start - clip.seconds) if footage else 0.0
