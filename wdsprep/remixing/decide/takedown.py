"""What goes with a sample that `--drop` names: the samples of the same file, and the copy that it once gave way to."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from wdsprep.dataset.identity import IDENTITY_FIELD, Identity
from wdsprep.dataset.past import Line
from wdsprep.remixing.decide.selection import NameList, find_in_lists
from wdsprep.remixing.decide.survey import PICTURE, Surveys

Past = Callable[[], Iterator[list[Line]]]


def _pictures(lines: Iterable[Line]) -> np.ndarray:
    """Empty where a line does not tell."""
    return np.array([Identity.parse(line.get(IDENTITY_FIELD, "")).digest for line in lines], PICTURE)


def _is_among(pictures: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`known` is sorted."""
    if not len(known):
        return np.zeros(len(pictures), bool)
    return known[np.minimum(np.searchsorted(known, pictures), len(known) - 1)] == pictures


def _own_names(line: Line) -> set[str]:
    return {line[name] for name in ("key", "first_key", "source_key") if line.get(name)}


class Takedown:
    """A copy may itself have given way to another, so it goes on until it finds no more."""

    def __init__(self, lists: Sequence[NameList], surveys: Surveys, past: Past) -> None:
        self._lists, self._surveys, self._past = lists, surveys, past
        self._pictures = np.empty(0, PICTURE)
        self._names: set[str] = set()  # of the copies whose files are not known

    def _add_pictures(self, found: Sequence[np.ndarray]) -> None:
        pictures = np.unique(np.concatenate([self._pictures, *found]))
        self._pictures = pictures[pictures != b""]

    def _is_taken(self, pictures: np.ndarray, lines: Callable[[], Sequence[Line]]) -> np.ndarray:
        is_taken = _is_among(pictures, self._pictures)
        if self._names:
            is_taken |= [not self._names.isdisjoint(_own_names(line)) for line in lines()]
        return is_taken

    def _follow_past(self) -> None:
        for lines in self._past():
            is_taken = self._is_taken(_pictures(lines), lines.copy)
            for rows, _, _ in find_in_lists(self._lists, lines):
                is_taken[rows] = True
            taken = [lines[row] for row in np.flatnonzero(is_taken).tolist()]
            copies = [line["kept"] for line in taken if "kept" in line]
            self._add_pictures([_pictures(taken), _pictures(copies)])
            unproved = (copy for copy in copies if not copy.get(IDENTITY_FIELD))
            self._names.update(filter(None, (copy.get("key") or copy.get("source_key") for copy in unproved)))

    def _follow_samples(self, is_taken: np.ndarray) -> None:
        found = []
        for _, span, survey in self._surveys():
            pictures = survey.array("picture")
            is_taken[span] |= self._is_taken(pictures, survey.lines)
            found.append(pictures[is_taken[span]])
        self._add_pictures(found)

    def widen(self, is_listed: np.ndarray) -> np.ndarray:
        """From a mask of the samples that the lists name to one of all that go."""
        is_taken, known = is_listed.copy(), None
        self._follow_samples(is_taken)
        while known != (known := (len(self._pictures), len(self._names))):
            self._follow_past()
            self._follow_samples(is_taken)
        return is_taken
