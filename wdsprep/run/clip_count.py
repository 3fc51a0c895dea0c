"""`--dry-run` on videos: the clips in each bucket, and how much of the footage they use.

Only decoding finds the scene cuts, so a worker reads the videos, but it scales no frame and no model runs.
"""

import contextlib
import dataclasses
import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from wdsprep.dataset.columns import RECORD
from wdsprep.pipeline.probe import events_of
from wdsprep.pipeline.stages.items import AHEAD_MS, FOOTAGE_MS
from wdsprep.pipeline.work import Work
from wdsprep.records import CLIP, Batch, Begin, Clip, End, Shape, Task, Unit, bucket_name, frames_in
from wdsprep.run.reporting.summary import describe_counts
from wdsprep.text import counted, human_time

_MOST_SECONDS = 60  # of reading. What has been seen by then stands for the rest.


@dataclass
class ClipCount:
    buckets: Counter[Shape] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    used: float = 0.0  # seconds of video
    footage: float = 0.0
    share: float = 0.0  # of the sources that this covers
    seconds: float = 0.0  # that counting took

    def add(self, batch: Batch) -> None:
        self.skipped.update(skip.reason for skip in batch.skips)
        self.footage += batch.notes.get(FOOTAGE_MS, 0) / 1000 + sum(skip.footage for skip in batch.skips)
        for record in map(json.loads, batch.members.get(RECORD.member, ())):
            self.buckets[batch.size] += 1
            self.used += Clip(**record[CLIP]).seconds if CLIP in record else 0.0

    def merge(self, other: "ClipCount") -> None:
        self.buckets += other.buckets
        self.skipped += other.skipped
        self.used, self.footage = self.used + other.used, self.footage + other.footage
        self.share += other.share

    def lines(self) -> list[str]:
        where = "" if self.share > 0.999 else f" in the first {self.share:.1%} of the sources"
        lines = [f"Buckets{where}:"]
        for shape, count in sorted(self.buckets.items(), key=lambda item: (-frames_in(item[0]), -item[1], item[0])):
            lines.append(f"  {bucket_name(shape):<21} {counted(count, 'clip' if frames_in(shape) > 1 else 'still')}")
        if self.footage:
            share = min(1.0, self.used / self.footage)
            lines.append(f"The clips use {human_time(self.used)} of {human_time(self.footage)} of video ({share:.0%}).")
        return lines + ([f"Would be skipped: {describe_counts(self.skipped)}."] if self.skipped else [])


def _without_models(work: Work) -> Work:
    """Each view is still read, since a sample may be skipped for its control. New captions need no file at all."""
    captioners = [encoder for encoder in work.encoders if encoder.name in work.captioners]
    return dataclasses.replace(
        work,
        encoders=captioners,
        columns=[RECORD],
        stocks=(),
        batch_size=1,
        is_a_look=True,
        reads_every_view=bool(work.views),
    )


def _count_unit(task: Task, work: Work, weight: float, deadline: float) -> ClipCount:
    count, ahead = ClipCount(), 0.0
    with contextlib.closing(events_of(task, work)) as events:
        for event in events:
            if isinstance(event, Begin) or (isinstance(event, End) and event.failure):
                count, ahead = ClipCount(), 0.0
            elif isinstance(event, End):
                count.share, ahead = weight, ahead * event.partial
            elif isinstance(event, Batch):
                count.add(event)
                count.share, ahead = weight * event.progress, event.notes.get(AHEAD_MS, 0) / 1000
                if count.share and time.monotonic() > deadline:
                    break
    count.footage -= ahead  # a limit or the deadline has ended the reading within a video
    return count


def count_clips(work: Work, units: Sequence[Unit]) -> ClipCount:
    total, start, limit = ClipCount(), time.monotonic(), work.recipe.limit
    deadline = start + _MOST_SECONDS
    work, whole = _without_models(work), sum(max(1, unit.estimate) for unit in units)
    for unit in units:
        task = Task(unit, limit and limit - total.buckets.total(), thorough=False)
        total.merge(_count_unit(task, work, max(1, unit.estimate) / whole, deadline))
        if total.buckets.total() == limit:
            total.share = 1.0
        if total.buckets.total() == limit or time.monotonic() > deadline:
            break
    total.seconds = time.monotonic() - start
    return total
