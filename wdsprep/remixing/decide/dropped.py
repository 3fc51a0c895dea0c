"""Lists each dropped sample with its reason, and a duplicate with the sample that stayed."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from wdsprep.remixing.decide.duplicates import NONE
from wdsprep.remixing.decide.survey import Survey
from wdsprep.remixing.index import DROPPED, Piece, Workspace
from wdsprep.remixing.inputs import InputShard
from wdsprep.remixing.setup import Setup
from wdsprep.text import storable

DUPLICATE = "duplicate"
_LINES_PER_PIECE = 100_000
_LONGEST_DETAIL = 500

Line = dict[str, Any]
Surveys = Callable[[], Iterator[tuple[InputShard, slice, Survey]]]  # each with its place among all samples


class DroppedSamples:
    def __init__(self, setup: Setup, surveys: Surveys, twins: np.ndarray | None) -> None:
        """`twins` gives, for each sample of the inputs, the one that stays in its place."""
        self._setup, self._surveys, self._twins = setup, surveys, twins
        self.counts = Counter[str]()  # of those that have been saved, by reason

    def _describe(self, shard: InputShard, key: str, source_key: str) -> Line:
        line = {"key": key, "dataset": shard.dataset.number}
        if not self._setup.request.anonymous:
            line |= {"source": shard.dataset.name, "source_key": source_key}
        return line

    def _stayed(self) -> dict[int, Line]:
        """The samples that have duplicates, by their number."""
        if self._twins is None:
            return {}
        has_duplicates, lines = np.zeros(len(self._twins), bool), {}
        has_duplicates[self._twins[self._twins != NONE]] = True
        for shard, span, survey in self._surveys():
            names = survey.names()
            for row in np.flatnonzero(has_duplicates[span]).tolist():
                lines[span.start + row] = self._describe(shard, *names[row])
        return lines

    def lines(self) -> Iterator[Line]:
        stayed = self._stayed()
        for shard, span, survey in self._surveys():
            names = survey.names()
            found: dict[int, Line] = {
                row: {"reason": reason, "detail": storable(detail[:_LONGEST_DETAIL])}
                for row, (reason, detail) in survey.verdicts().items()
            }
            if self._twins is not None:
                for row in np.flatnonzero(self._twins[span] != NONE).tolist():
                    kept = stayed[self._twins[span.start + row]]
                    detail = f"{kept.get('source_key') or kept['key']} stayed"
                    found[row] = {"reason": DUPLICATE, "detail": detail, "kept": kept}
            for row in sorted(found):
                yield self._describe(shard, *names[row]) | found[row]

    def describe(self) -> str:
        """Each reason's count, with an example."""
        counts, examples = Counter[str](), dict[str, str]()
        for line in self.lines():
            counts[line["reason"]] += 1
            examples.setdefault(line["reason"], line["detail"])
        texts = [f"{count:,} as {reason} ({examples[reason]})" for reason, count in counts.items()]
        return "; ".join(text.removesuffix(" ()") for text in texts)

    def save(self, workspace: Workspace) -> list[Piece]:
        pieces, waiting = [], list[bytes]()
        for line in self.lines():
            self.counts[line["reason"]] += 1
            if self._setup.request.anonymous:  # it may quote a URL or a field
                line["detail"] = ""
            waiting.append(json.dumps(line).encode() + b"\n")
            if len(waiting) == _LINES_PER_PIECE:
                pieces.append(workspace.save_piece(DROPPED, b"".join(waiting), len(waiting)))
                waiting = []
        if waiting:
            pieces.append(workspace.save_piece(DROPPED, b"".join(waiting), len(waiting)))
        return pieces
