"""Lists each dropped sample with its reason, and a duplicate with the sample that stayed."""

import json
from collections import Counter
from collections.abc import Iterator

import numpy as np

from wdsprep.dataset import keys, past
from wdsprep.dataset.identity import IDENTITY_FIELD, VIEW_IDENTITIES
from wdsprep.dataset.past import Line
from wdsprep.dataset.takedowns import IN_DROP_LIST
from wdsprep.remixing.decide.duplicates import NONE
from wdsprep.remixing.decide.selection import TAKEN_DOWN
from wdsprep.remixing.decide.survey import Surveys
from wdsprep.remixing.index import DROPPED, IndexPiece, Workspace
from wdsprep.remixing.inputs import InputShard
from wdsprep.remixing.setup import RemixSetup
from wdsprep.storage.addresses import without_credentials
from wdsprep.text import storable

DUPLICATE = "duplicate"
_TOLD_OF_A_TWIN = "key", "source_key", IDENTITY_FIELD, VIEW_IDENTITIES
_LINES_PER_PIECE = 100_000
_LONGEST_DETAIL = 500


class DroppedSamples:
    def __init__(
        self,
        setup: RemixSetup,
        surveys: Surveys,
        is_a_copy: np.ndarray | None,
        twins: np.ndarray | None,
        key_numbers: np.ndarray | None,
    ) -> None:
        """The arrays have a value for each sample of the inputs.

        They tell whether it goes with one that `--drop` names, which one stays in its place, and its new KEY.
        """
        self._setup, self._surveys = setup, surveys
        self._is_a_copy, self._twins, self._key_numbers = is_a_copy, twins, key_numbers
        self.counts = Counter[str]()  # of those that have been saved, by reason

    def _describe(self, shard: InputShard, line: Line) -> Line:
        return line | {"dataset": shard.dataset.number, "source": shard.dataset.name}

    def _stayed(self) -> dict[int, Line]:
        """The samples that have duplicates, by their number, and with the KEYs that they have in the result."""
        if self._twins is None:
            return {}
        has_duplicates, stayed = np.zeros(len(self._twins), bool), {}
        has_duplicates[self._twins[self._twins != NONE]] = True
        for shard, span, survey in self._surveys:
            lines = survey.lines()
            for row in np.flatnonzero(has_duplicates[span]).tolist():
                line = {name: value for name, value in lines[row].items() if name in _TOLD_OF_A_TWIN}
                if self._key_numbers is not None and (number := int(self._key_numbers[span.start + row])):
                    line["key"] = keys.distinct(line["key"], number)
                stayed[span.start + row] = self._describe(shard, line)
        return stayed

    def lines(self) -> Iterator[Line]:
        stayed = self._stayed()
        for shard, span, survey in self._surveys:
            found: dict[int, Line] = {
                row: {"reason": reason, "detail": storable(without_credentials(detail)[:_LONGEST_DETAIL])}
                for row, (reason, detail) in survey.verdicts().items()
            }
            if self._is_a_copy is not None:
                for row in np.flatnonzero(self._is_a_copy[span]).tolist():
                    found[row] = {"reason": IN_DROP_LIST, "detail": "a copy of a listed picture"}
            if self._twins is not None:
                for row in np.flatnonzero(self._twins[span] != NONE).tolist():
                    kept = stayed[self._twins[span.start + row]]
                    detail = f"{kept['source_key'] or kept['key']} stayed"
                    found[row] = {"reason": DUPLICATE, "detail": detail, "kept": kept}
            lines = survey.lines() if found else []
            for row in sorted(found):
                nameless = past.NO_NAMES if (found[row]["reason"], found[row]["detail"]) == TAKEN_DOWN else {}
                yield self._describe(shard, lines[row]) | found[row] | nameless

    def describe(self) -> str:
        """Each reason's count, with an example."""
        counts, examples = Counter[str](), dict[str, str]()
        for line in self.lines():
            counts[line["reason"]] += 1
            examples.setdefault(line["reason"], line["detail"])
        texts = [f"{count:,} as {reason} ({examples[reason]})" for reason, count in counts.items()]
        return "; ".join(text.removesuffix(" ()") for text in texts)

    def save(self, workspace: Workspace) -> list[IndexPiece]:
        pieces, waiting = [], list[bytes]()
        for line in self.lines():
            self.counts[line["reason"]] += 1
            if self._setup.request.anonymous:
                line = past.anonymous(line)
            waiting.append(json.dumps(line).encode() + b"\n")
            if len(waiting) == _LINES_PER_PIECE:
                pieces.append(workspace.save_piece(DROPPED, b"".join(waiting), len(waiting)))
                waiting = []
        if waiting:
            pieces.append(workspace.save_piece(DROPPED, b"".join(waiting), len(waiting)))
        return pieces
