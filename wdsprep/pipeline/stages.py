"""One unit through the pipeline: read > select > bucket > decode and collate."""

import contextlib
import dataclasses
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterable, Iterator

import numpy as np
import webdataset

from wdsprep.encoders.base import Rows
from wdsprep.errors import Corrupt, ReadAgain, Rejected, SourceError, describe
from wdsprep.format import layout
from wdsprep.format.arrays import as_members
from wdsprep.images.resize import load_pixels
from wdsprep.pipeline.selection import Chosen, reading_context, select
from wdsprep.pipeline.work import Work, encode_image, image_member, json_member
from wdsprep.processes import ResizablePool
from wdsprep.records import Batch, Begin, End, Sample, Size, Skip, Task
from wdsprep.sources import read_unit

_MAX_WAITING_BYTES = 256 * 2**20
_SKIPS_PER_MESSAGE = 500


@dataclasses.dataclass
class Sightings:
    """What the samples of a unit had, whether or not they were kept."""

    captions: bool = False
    labels: bool = False
    names: dict[str, None] = dataclasses.field(default_factory=dict)

    def note(self, sample: Sample) -> None:
        self.captions |= sample.caption is not None
        self.labels |= sample.label is not None
        if not self.captions and len(self.names) < 20:
            self.names |= dict.fromkeys([*(f".{suffix}" for suffix in sample.others), *sample.fields])


class _Pass:
    """The stages of one reading of a unit, and the counts that they share."""

    def __init__(self, task: Task, work: Work, seen: Sightings, thorough: bool) -> None:
        self.task, self.work, self.seen, self.thorough = task, work, seen, thorough
        self.read = self.kept = 0
        self.progress, self.damage = 0.0, ""
        self.skips: list[Skip] = []
        self.uncaptioned = False

    @property
    def full(self) -> bool:
        return self.kept == self.task.cap

    def _look_ahead(self, samples: Iterator[Sample | Skip]) -> None:
        """In a stream, a caption that seemed to be missing may yet come. Reading on raises ReadAgain then."""
        with contextlib.suppress(SourceError, OSError):
            for sample in samples:
                if isinstance(sample, Sample):
                    self.seen.note(sample)

    def _select(self, sample: Sample | Skip) -> Chosen | Skip:
        if isinstance(sample, Skip):
            return sample
        self.seen.note(sample)
        self.progress = sample.progress
        self.uncaptioned |= sample.caption is None and not (self.work.join and self.work.join.spec.caption)
        try:
            return select(sample, self.task.unit.index, self.read, self.work)
        except Rejected as rejected:
            return Skip(sample.key, rejected.reason, rejected.detail)

    def select(self) -> Iterator[Chosen | Skip]:
        with contextlib.closing(read_unit(self.task.unit, reading_context(self.work))) as samples:
            try:
                for sample in samples:
                    item = self._select(sample)
                    self.read += 1
                    yield item
                    if self.full:
                        if self.thorough and self.uncaptioned and self.task.unit.kind == "tar":
                            self._look_ahead(samples)
                        elif self.thorough and self.task.unit.kind == "prepared":
                            deque(samples, 0)  # its checksum is tested at its end
                        return
            except (SourceError, OSError) as error:
                if isinstance(error, Corrupt) or not self.work.context.accepts(error):
                    raise
                self.damage = describe(error)

    def bucket(self, items: Iterable[Chosen | Skip]) -> Iterator[list[Chosen]]:
        waiting: dict[Size, list[Chosen]] = defaultdict(list)
        count = held = 0
        for item in items:
            if isinstance(item, Skip):
                self.skips.append(item)
                if len(self.skips) >= _SKIPS_PER_MESSAGE:
                    yield []
                continue
            if item.sample.copied is not None and waiting and item.crop.size not in waiting:
                yield waiting.popitem()[1]  # copies keep their order
                count = 0
            waiting[item.crop.size].append(item)
            count, held = count + 1, held + len(item.data)
            if self.kept + count == self.task.cap:  # only decoding tells whether these are enough
                ready = list(waiting)
            elif len(waiting[item.crop.size]) == self.work.batch_size:
                ready = [item.crop.size]
            elif held > _MAX_WAITING_BYTES:
                ready = [max(waiting, key=lambda size: sum(len(other.data) for other in waiting[size]))]
            else:
                continue
            for size in ready:
                group = waiting.pop(size)
                count, held = count - len(group), held - sum(len(other.data) for other in group)
                yield group
        yield from waiting.values()
        if self.skips:
            yield []

    def _decode(self, item: Chosen) -> np.ndarray | Skip:
        if item.sample.copied is not None:
            return np.empty(0)
        try:
            pixels = load_pixels(item.data, item.header, item.crop, self.work.recipe.image, self.work.exact_resize)
        except Rejected as rejected:
            return Skip(item.sample.key, rejected.reason, rejected.detail)
        return pixels if self.work.uses_pixels else np.empty(0)  # otherwise decoding only proves the image sound

    def collate(self, groups: Iterable[list[Chosen]]) -> Iterator[Batch]:
        with contextlib.closing(ResizablePool()) as pool:
            for group in groups:
                decoded = list(zip(group, pool.map(self._decode, group, self.work.decode_threads()), strict=True))
                skips, self.skips = self.skips + [x for _, x in decoded if isinstance(x, Skip)], []
                kept = [(item, x) for item, x in decoded if not isinstance(x, Skip)]
                self.kept += len(kept)
                batch = Batch(self.task.unit.index, (0, 0), [], {}, {}, skips, Counter(), self.progress)
                yield self._fill(batch, *map(list, zip(*kept, strict=True))) if kept else batch

    def _fill(self, batch: Batch, items: list[Chosen], images: list[np.ndarray]) -> Batch:
        work, unit, samples = self.work, self.task.unit, [item.sample for item in items]
        members, notes = batch.members, Counter[str]()
        captions = [sample.caption or "" for sample in samples]
        if copies := [sample.copied for sample in samples if sample.copied is not None]:
            members |= {member: [copy[member] for copy in copies] for member in (*work.copied, "json")}
        else:
            members["json"] = [json_member(unit.source, x.sample, x.header.size, x.crop) for x in items]
            if member := image_member(work.recipe):
                members[member] = [encode_image(pixels, member) for pixels in images]
        if work.captions:
            members["txt"] = [caption.encode() for caption in captions]
            notes["empty_captions"] = captions.count("")
        elif work.recipe.source.store_captions is None:
            notes["unstored_captions"] = len(captions) - captions.count("")
        labels = [work.classes[s.label] if isinstance(s.label, str) else s.label for s in samples]
        if work.labels:
            members["cls"] = [b"%d" % (-1 if label is None else label) for label in labels]
            notes["missing_labels"] = labels.count(None)
        elif work.recipe.source.store_labels is None:
            notes["unstored_labels"] = len(labels) - labels.count(None)
        if any(encoder.needs_pixels for encoder in work.encoders):
            batch.tensors["pixels"] = np.stack(images)
        rows = Rows(items[0].crop.size, captions, [(work.recipe.seed, unit.index, x.position) for x in items], images)
        for encoder in work.encoders:
            prepared = encoder.prepare(rows)
            batch.tensors.update(prepared.tensors)
            members |= as_members(prepared.arrays)
            notes.update(prepared.notes)
        keys = [layout.sample_key(unit.index, item.position) for item in items]
        return dataclasses.replace(batch, size=rows.size, keys=keys, notes=dict(+notes))


def run_unit(
    task: Task, work: Work, seen: Sightings | None = None, thorough: bool = True
) -> Generator[Begin | Batch | End, None, None]:
    """Begin, batches, End. A second Begin voids what came before it. No fault of the unit's escapes."""
    index, context = task.unit.index, dataclasses.replace(work.context, failed_before=task.failed_before)
    while True:
        yield Begin(index)
        stages = _Pass(task, dataclasses.replace(work, context=context), seen or Sightings(), thorough)
        try:
            yield from webdataset.DataPipeline(stages.select, stages.bucket, stages.collate)
        except ReadAgain:
            context = dataclasses.replace(context, random_access=True)
            continue
        except Exception as error:
            if isinstance(error, Corrupt) and context.accepts(error):
                yield from (Begin(index), End(index, damage=describe(error)))
            else:
                yield End(index, error=describe(error))
        else:
            yield End(index, stages.read, stages.full, stages.damage)
        return
