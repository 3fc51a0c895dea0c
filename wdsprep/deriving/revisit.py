"""The source that meets stored samples with their original pictures.

A unit is one of the original sources' units, so each source is read once and in order. A picture is found by its name
and proved by its SHA-256, so the rest of its source may have changed, moved or gone.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from wdsprep import sources
from wdsprep.dataset import keys
from wdsprep.dataset.migrations import places
from wdsprep.deriving.samples import Described, as_sample
from wdsprep.deriving.wanted import Wanted
from wdsprep.errors import NotDamage, Rejected, SourceError
from wdsprep.plan.origins import Reading
from wdsprep.records import CLIP, MAIN, Sample, Unit, sharing_progress
from wdsprep.sources.base import Context, Listing, Source, source_of
from wdsprep.storage.addresses import without_credentials
from wdsprep.storage.files import File
from wdsprep.storage.liveness import beat
from wdsprep.text import storable


class Finding(NamedTuple):
    """How well a picture fits a stored sample. One picture may lie in several places, beside different view files."""

    fit: list[int]  # the higher the better
    files: str  # a digest of those that the stored digest does not vouch for


def best_of(findings: Sequence[Finding], name: str) -> int:
    """Which of the findings for one sample counts. Raises NotDamage if two fit equally well, and have other files."""
    best = max(range(len(findings)), key=lambda number: findings[number].fit)
    if any(fit == findings[best].fit and files != findings[best].files for fit, files in findings):
        raise NotDamage(
            f"two images are named {name}, and the dataset does not say which of them it has. "
            "Name only its own source with --source, or encode from the original sources"
        )
    return best


@dataclass(frozen=True, slots=True)
class RevisitAccess:
    original: Unit  # without its access, which is in `way`
    way: Any
    reading: Reading
    wanted: Wanted
    keeps_keys: bool  # see `Origin`
    reads_view_files: bool
    may_download: bool
    is_cut_short: bool  # a limit or damage ended the unit when it was encoded
    stop_after: int | None  # so many wanted pictures
    is_as_encoded: bool = False  # no source has changed, so each stored sample's row is still there


def _original(access: RevisitAccess) -> Unit:
    return sources.with_access(access.original, access.way)


def _digest_of_files(original: Sample, names: list[str]) -> str:
    digest = xxhash.xxh3_128()
    for name in names:
        with contextlib.suppress(Rejected):  # the stages report that
            digest.update(name.encode("utf-8", "replace") + original.images[name].xxh3().to_bytes(16))
    return digest.hexdigest()


def _shared_folders(one: str, other: str) -> int:
    """How many of two paths' last names agree."""
    return len(os.path.commonprefix([one.split("/")[::-1], other.split("/")[::-1]]))


def _start_of(described: Described) -> float:
    return described["record"].get(CLIP, {}).get("start", 0.0)


class _Matcher:
    """Gives the stored samples that each of a unit's pictures belongs to."""

    def __init__(self, access: RevisitAccess, context: Context) -> None:
        self._access, self._unit, self._context = access, access.original, context
        self._wanted = access.wanted
        self._given: dict[tuple[str, str], list[int]] = {}  # the best fit so far, by tag and files

    def is_wanted(self, original: Sample) -> bool:
        return self._wanted.has(storable(original.key))

    def _by_place(self, original: Sample, key: str) -> list[Described]:
        """Samples of format 1 have no digest. Their proof is that their unit has not changed."""
        from wdsprep.media.images.decode import read_header  # a finished job's rerun must not wait for Pillow

        place = {"first_key": key} if self._access.keeps_keys else {}
        found = self._wanted.without_digest(storable(original.key), self._unit.source, **place)
        size = found and (
            original.original_size or read_header(original.images[MAIN].read(), self._context.limits).size
        )
        return [x for x in found if (x["record"]["width"], x["record"]["height"]) == size]

    def _candidates(self, original: Sample, position: int) -> list[Described]:
        try:
            found = self._wanted.with_digest(storable(original.key), original.images[MAIN].sha256())
            key = places.key_of(self._unit, position)
            return found + (self._by_place(original, key) if key else [])
        except Rejected:
            return []

    def _of_this_row(self, candidates: list[Described], original: Sample, repeat: int) -> list[Described]:
        """Several rows may share a picture and name other view files. A row that is stored is that sample's alone.

        The rows of a long video's spans lie in many units, each of which would otherwise encode all its clips.
        """
        if self._access.is_as_encoded:
            candidates = [x for x in candidates if CLIP not in x["record"] or x["record"].get("repeat", 0) == repeat]
        if not self._access.reads_view_files:
            return candidates
        meta = without_credentials(storable(original.meta))
        return [x for x in candidates if x["record"]["meta"] == meta] or candidates

    def _finding(self, described: Described, original: Sample, repeat: int) -> Finding:
        record, doubtful = described["record"], [] if described["own"]["sha256"] else [MAIN]
        if not self._access.reads_view_files:
            return Finding([], _digest_of_files(original, doubtful))
        fit = [_shared_folders(record["source"], self._unit.source), int(record.get("repeat", 0) == repeat)]
        return Finding(fit, _digest_of_files(original, doubtful + sorted(original.images.keys() - {MAIN})))

    def _joined(self, described: Described, finding: Finding, original: Sample, position: int) -> Sample:
        sample = as_sample(described, self._context.spec, original.progress, {})
        assert sample.earlier
        earlier = dataclasses.replace(sample.earlier, finding=finding)
        if (key := places.key_of(self._unit, position)) and not (self._access.keeps_keys or "sha256" in earlier.record):
            earlier = dataclasses.replace(earlier, drawn_for=key)
        return dataclasses.replace(
            sample,
            earlier=earlier,
            images=original.images,
            others=original.others,
            find=original.find,
            original_size=original.original_size,
        )

    def samples_of(self, original: Sample, position: int, repeat: int) -> Iterator[Sample]:
        read_once = {name: file.held() for name, file in original.images.items()}
        original = dataclasses.replace(original, images=read_once)
        candidates = self._of_this_row(self._candidates(original, position), original, repeat)
        for described in sorted(candidates, key=_start_of):  # so that a video is decoded once
            finding = self._finding(described, original, repeat)
            best = self._given.get((described["tag"], finding.files))
            if best is None or finding.fit > best:
                self._given[described["tag"], finding.files] = finding.fit
                yield self._joined(described, finding, original, position)


class Revisits(Source[RevisitAccess]):
    access_type = RevisitAccess

    def list_units(self, found: Any, context: Context, listing: Listing) -> None:
        """pictures.py lists them, since that takes the parents' plans."""

    def file_of(self, access: RevisitAccess) -> File | None:
        original = _original(access)
        return source_of(original.kind).file_of(original.access)

    def read(self, unit: Unit, access: RevisitAccess, context: Context) -> Iterator[Sample]:
        return self._read(access, context, again=False)

    def read_again(self, unit: Unit, access: RevisitAccess, context: Context) -> Iterator[Sample]:
        return self._read(access, context, again=True)

    def _read(self, access: RevisitAccess, context: Context, again: bool) -> Iterator[Sample]:
        matcher, count, progress = _Matcher(access, context), 0, 0.0
        reading = dataclasses.replace(
            access.reading.context(context),
            is_wanted=matcher.is_wanted,
            seems_incomplete=lambda sample: len(sample.images) <= len(context.view_files),
            may_download=access.may_download,
        )
        expected = (SourceError,) if access.is_cut_short else ()
        originals = sources.read_unit(_original(access), reading, again)
        with contextlib.closing(originals), contextlib.suppress(*expected):
            for position, (original, repeat) in enumerate(keys.with_repeats(originals)):
                beat()
                if isinstance(original, Sample) and matcher.is_wanted(original):
                    samples = list(matcher.samples_of(original, position, repeat))
                    count += bool(samples)
                    yield from sharing_progress(samples, progress)
                    progress = original.progress
                if access.stop_after is not None and count >= access.stop_after:
                    return
