"""Finds what the lists stand for. The rules and the code are those of `remix --drop`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wdsprep.changing.takedown import lines as nameless
from wdsprep.dataset.identity import IDENTITY_FIELD, VIEW_IDENTITIES
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.past import Line
from wdsprep.dataset.takedowns import IN_DROP_LIST
from wdsprep.remixing.decide import report
from wdsprep.remixing.decide.survey import Surveys
from wdsprep.remixing.decide.takedown import Takedown
from wdsprep.remixing.index import UNMATCHED, ListReport
from wdsprep.remixing.inputs import InputShard
from wdsprep.remixing.job import scratch_job
from wdsprep.remixing.request import Request


class Found(NamedTuple):
    """A sample that goes, or one of the past that stands for the same picture."""

    line: Line
    sought: list[str]  # those of its pictures that go, as far as they are known
    is_main_sought: bool  # otherwise it goes for a control


class Stored(NamedTuple):
    shard: InputShard
    row: int
    is_listed: bool  # otherwise it has a copy of a listed picture
    found: Found


@dataclass(frozen=True)
class Matches:
    manifests: dict[str, Manifest]  # those that were searched, by side
    stored: list[Stored]
    in_past: list[Found]
    in_use: set[str]  # the digests of those of their names that a remaining sample has too
    lists: list[ListReport]
    warnings: list[str]
    unmatched: list[str]  # each entry, after its list's name

    def rows(self, side: str) -> dict[int, list[int]]:
        """By the number of each shard that loses samples."""
        rows = defaultdict(list)
        for sample in self.stored:
            if sample.shard.dataset.side == side:
                rows[sample.shard.place].append(sample.row)
        return dict(rows)


def _found(lines: list[Line], takedown: Takedown, views: Sequence[str]) -> Iterator[tuple[int, Found]]:
    is_sought = takedown.sought_in(lines)
    for row in np.flatnonzero(is_sought.any(axis=1)).tolist():
        line = lines[row]
        pictures = [line.get(IDENTITY_FIELD), *map(line.get(VIEW_IDENTITIES, {}).get, views[1:])]
        sought = [picture for picture, goes in zip(pictures, is_sought[row], strict=True) if picture and goes]
        yield row, Found(line, sought, bool(is_sought[row, 0]))


def _stored(surveys: Surveys, is_kept: np.ndarray, takedown: Takedown, views: Sequence[str]) -> Iterator[Stored]:
    for shard, span, survey in surveys:
        if not is_kept[span].all():
            listed = {row for row, (reason, _) in survey.verdicts().items() if reason == IN_DROP_LIST}
            yield from (Stored(shard, row, row in listed, x) for row, x in _found(survey.lines(), takedown, views))


def _in_use(surveys: Surveys, is_kept: np.ndarray, found: Sequence[Found]) -> set[str]:
    names, in_use = {digest for each in found for digest in nameless.known_as(each.line)}, set[str]()
    for _, span, survey in surveys if names else ():
        for line, stays in zip(survey.lines(), is_kept[span].tolist(), strict=True):
            if stays:
                in_use |= names & nameless.known_as(line)
    return in_use


def match(dataset: str, lists: Sequence[str], trust_names: bool, quiet: bool) -> Matches:
    """Reads the names of all samples of all sides, and writes nothing into the dataset."""
    with scratch_job(Request(datasets=[dataset], drop=lists, trust_names=trust_names, in_place=True), quiet) as job:
        setup, decider = job.survey_alone()
        reports, (is_kept, _) = decider.report_lists(), decider.choose()
        surveys, takedown, views = Surveys(setup), decider.takedown, setup.views.pictures
        stored = list(_stored(surveys, is_kept, takedown, views))
        in_past = [found for lines in takedown.past() for _, found in _found(lines, takedown, views)]
        return Matches(
            manifests={each.side: each.manifest for each in setup.inputs},
            stored=stored,
            in_past=in_past,
            in_use=_in_use(surveys, is_kept, [*(sample.found for sample in stored), *in_past]),
            lists=reports,
            warnings=list(report.list_warnings(reports, setup, "--dry-run lists them all")),
            unmatched=(setup.workspace.folder.read(UNMATCHED) or b"").decode().splitlines(),
        )
