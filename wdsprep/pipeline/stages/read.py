"""Reads a unit's samples, until its source or its quota ends."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from wdsprep.errors import SourceError
from wdsprep.pipeline.stages.items import Quota
from wdsprep.pipeline.work import Work
from wdsprep.records import Sample, Sightings, Skip
from wdsprep.sources.base import Source
from wdsprep.storage.liveness import beat


def _read_on(samples: Iterable[Sample | Skip], seen: Sightings) -> None:
    """In a stream, a caption or a view that seemed to be missing may yet come. Reading on raises ReadAgain then."""
    with contextlib.suppress(SourceError, OSError):
        for sample in samples:
            if isinstance(sample, Sample):
                seen.note(sample)


def read(
    samples: Iterator[Sample | Skip], source: Source[Any], quota: Quota, seen: Sightings, thorough: bool, work: Work
) -> Iterator[Sample | Skip]:
    """`thorough` reads past the quota if the rest may change what came before."""
    is_incomplete = False
    for sample in samples:
        beat()
        if isinstance(sample, Sample):
            seen.note(sample)
            is_incomplete |= not (sample.captions or work.may_join_captions)
            is_incomplete |= len(sample.images) <= len(work.context.view_files)
        yield sample
        if quota.is_filled_by(0):
            break
    else:
        return
    if thorough and source.may_be_scattered and is_incomplete:
        _read_on(samples, seen)
