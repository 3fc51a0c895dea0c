"""In a captioner's pass, this takes the place of grouping, decoding and preparing: it makes questions of samples."""

import dataclasses
import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from wdsprep.encoders.captioner.answers import Answer, Question
from wdsprep.encoders.captioner.base import as_sent
from wdsprep.errors import Rejected
from wdsprep.media.images.geometry import Crop
from wdsprep.media.images.resize import apply_crop, cut_pixels
from wdsprep.media.images.spec import ImageSpec
from wdsprep.pipeline.stages.clips import spread
from wdsprep.pipeline.stages.decode import decode
from wdsprep.pipeline.stages.items import Cut, Group, Quota, Selected
from wdsprep.pipeline.work import Work, describe_sample
from wdsprep.records import MAIN, Batch, Skip, Task, Unit
from wdsprep.storage.liveness import beat

_MOST_IN_A_MESSAGE = 500  # of skips, and of samples that need no question


@dataclass(frozen=True, kw_only=True)
class Questions(Batch):
    """Its `keys` are those of all samples that have passed."""

    questions: list[Question] = field(default_factory=list)
    known: dict[str, Answer] = field(default_factory=dict)  # the other samples' answers, by identity
    known_first: int = 0  # how many samples came before the first that lacks this captioner's answer


def _within(pixels: np.ndarray, side: int) -> np.ndarray:
    """Shrunk until its longer side fits, and never enlarged."""
    height, width = pixels.shape[:2]
    scale = min(1.0, side / max(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return apply_crop(pixels, Crop((0, 0, width, height), size, (0, 0, *size)), "bicubic", exact=True)


def _frames(cut: Cut, spec: ImageSpec, is_cropped: bool, count: int) -> Iterator[np.ndarray]:
    """A picture, or so many frames of a clip."""
    for place in spread(cut.file.frames, count):
        image = cut.file.decoded(place, spec)
        yield cut_pixels(image, cut.crop, spec, exact=True) if is_cropped else image.region()


def _pictures(item: Selected, work: Work) -> Iterator[np.ndarray]:
    """Raises Rejected. A sample that has none of the views is described by its main picture."""
    spec = work.captioners[work.asked]
    views = [name for name in spec.view if name in item.cuts]
    for name in views or [MAIN]:
        cut = item.cuts[name]
        count = min(spec.frames, cut.file.frames)
        side = round(spec.size / math.sqrt(count))  # together they are as large as a picture
        yield from (_within(x, side) for x in _frames(cut, work.all_views[name].spec, bool(views), spec.frames))


def _question(item: Selected, unit: Unit, work: Work) -> Question:
    spec, generated = work.captioners[work.asked], item.generated[work.asked]
    with work.handling(item.position):
        pictures = [as_sent(np.ascontiguousarray(pixels), spec) for pixels in _pictures(item, work)]
    seed = zlib.crc32(repr(item.naming.seed).encode()) // 4
    return Question(
        item.naming.key + generated.inputs, generated.prompt, pictures, seed, describe_sample(item.sample, unit)
    )


def _skips_of_decoding(item: Selected, work: Work) -> list[Skip]:
    """What the ordinary pass will find. That takes time, so only a condition or a limit's exact count asks for it."""
    if not (work.recipe.limit or work.recipe.filter.needs_measures):
        return []
    return [skip for group in decode([Group([item], [], 0)], work, Quota(None)) for skip in group.skips]


def _add(batch: Questions, item: Selected, unit: Unit, work: Work) -> bool:
    """False if the sample is skipped."""
    generated = item.generated[work.asked]
    if skips := _skips_of_decoding(item, work):
        batch.skips.extend(skips)
        return False
    try:
        if generated.answer:
            batch.known[item.naming.key + generated.inputs] = generated.answer
        else:
            batch.questions.append(_question(item, unit, work))
    except Rejected as rejected:
        batch.skips.append(Skip.of(item.sample, rejected))
        return False
    batch.keys.append(item.naming.key)
    return True


def ask(items: Iterable[Selected | Skip], task: Task, work: Work, quota: Quota) -> Iterator[Questions]:
    batch, known_first, progress = Questions(task.unit.index), 0, 0.0
    for item in items:
        beat()
        if isinstance(item, Skip):
            batch.skips.append(item)
        elif _add(batch, item, task.unit, work):
            quota.kept += 1
            known_first += not batch.questions
            progress = item.sample.progress
        if len(batch.questions) == work.batch_size or len(batch.known) + len(batch.skips) >= _MOST_IN_A_MESSAGE:
            yield dataclasses.replace(batch, known_first=known_first, progress=progress)
            batch, known_first = Questions(task.unit.index), 0
    yield dataclasses.replace(batch, known_first=known_first, progress=1.0)
