"""Reads a unit's samples, until its source or its quota ends."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from wdsprep.errors import SourceError
from wdsprep.pipeline.stages.items import Quota
from wdsprep.records import Sample, Skip
from wdsprep.sources.base import Source


@dataclass
class Sightings:
    """What the samples of a unit had, whether or not they were kept."""

    captions: bool = False
    labels: bool = False
    names: dict[str, None] = field(default_factory=dict)  # of files and fields, until there is a caption

    def note(self, sample: Sample) -> None:
        self.captions |= bool(sample.captions)
        self.labels |= sample.label is not None
        if not self.captions and len(self.names) < 20:
            self.names |= dict.fromkeys([*(f".{suffix}" for suffix in sample.others), *sample.fields])


def _look_for_captions(samples: Iterable[Sample | Skip], seen: Sightings) -> None:
    """In a stream, a caption that seemed to be missing may yet come. Reading on raises ReadAgain then."""
    with contextlib.suppress(SourceError, OSError):
        for sample in samples:
            if isinstance(sample, Sample):
                seen.note(sample)


def read(
    samples: Iterator[Sample | Skip], source: Source[Any], quota: Quota, seen: Sightings, thorough: bool, joined: bool
) -> Iterator[Sample | Skip]:
    """`thorough` reads past the quota if the rest may change what came before. `joined` captions come from a table."""
    lacks_caption = False
    for sample in samples:
        if isinstance(sample, Sample):
            seen.note(sample)
            lacks_caption |= not sample.captions and not joined
        yield sample
        if quota.is_filled_by(0):
            break
    else:
        return
    if thorough and source.may_be_scattered and lacks_caption:
        _look_for_captions(samples, seen)
    elif thorough and source.is_checked_at_its_end:
        deque(samples, 0)
