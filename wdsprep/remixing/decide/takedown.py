"""What goes with a picture that `--drop` names: every sample that has its file, and the copy that it once gave way to.

A list names a picture by its hash, or by a sample whose main picture it is. The other pictures of a sample that goes
are not sought in turn, since one shared reference would then take the whole dataset with it.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from wdsprep.dataset.identity import IDENTITY_FIELD
from wdsprep.dataset.past import Line
from wdsprep.dataset.takedowns import STEP
from wdsprep.remixing.decide.facts import pictures_in
from wdsprep.remixing.decide.selection import find_in_lists, places_among
from wdsprep.remixing.decide.survey import Surveys
from wdsprep.remixing.setup import RemixSetup

Past = Callable[[], Iterator[list[Line]]]


def _own_names(line: Line) -> set[str]:
    return {line[name] for name in ("key", "first_key", "source_key") if line.get(name)}


class Takedown:
    """A copy may itself have given way to another, so it goes on until it finds no more."""

    def __init__(self, setup: RemixSetup, surveys: Surveys, past: Past) -> None:
        self._lists, self._views, self._surveys, self.past = setup.selection.drop_lists, setup.views, surveys, past
        self.sought = np.unique(np.concatenate([names.pictures for names in self._lists]))  # their digests
        self._taken_down = [self.sought[:0]]  # those of them that `drop` has dealt with before
        self._names: set[str] = set()  # of the copies whose files are not known

    @property
    def newly_sought(self) -> np.ndarray:
        return np.setdiff1d(self.sought, np.concatenate(self._taken_down))

    def _seek(self, *found: np.ndarray) -> None:
        pictures = np.unique(np.concatenate([self.sought, *found]))
        self.sought = pictures[pictures != b""]

    def _is_sought(self, pictures: np.ndarray, lines: Callable[[], Sequence[Line]]) -> np.ndarray:
        is_sought = places_among(self.sought, pictures) >= 0
        if self._names:
            is_sought[:, 0] |= [not self._names.isdisjoint(_own_names(line)) for line in lines()]
        return is_sought

    def sought_in(self, lines: list[Line]) -> np.ndarray:
        """`[line, picture]`: which of these samples' pictures go, as far as is known by now."""
        is_sought = self._is_sought(pictures_in(lines, self._views), lines.copy)
        for hits in find_in_lists(self._lists, lines):
            is_sought[hits.rows, 0] = True
        return is_sought

    def _follow_past(self) -> None:
        for lines in self.past():
            pictures, is_sought = pictures_in(lines, self._views), self.sought_in(lines)
            rows = [row for row in np.flatnonzero(is_sought.any(axis=1)).tolist() if "kept" in lines[row]]
            copies = [lines[row]["kept"] for row in rows]
            self._seek(pictures[is_sought], pictures_in(copies, self._views)[is_sought[rows]])
            self._taken_down.append(pictures[is_sought & np.array([[x.get("step") == STEP] for x in lines])])
            unproved = (copy for copy in copies if not copy.get(IDENTITY_FIELD))
            self._names.update(filter(None, (copy.get("key") or copy.get("source_key") for copy in unproved)))

    def _follow_samples(self, is_sought: np.ndarray) -> None:
        found = []
        for _, span, survey in self._surveys:
            pictures = survey.array("picture")
            is_sought[span] |= self._is_sought(pictures, survey.lines)
            found.append(pictures[is_sought[span]])
        self._seek(*found)

    def widen(self, is_listed: np.ndarray) -> np.ndarray:
        """From a mask of the samples that the lists name to one of all pictures that go, as `[sample, picture]`."""
        is_sought, known = np.zeros((len(is_listed), len(self._views.pictures)), bool), None
        is_sought[:, 0] = is_listed
        self._follow_samples(is_sought)
        while known != (known := (len(self.sought), len(self._names))):
            self._follow_past()
            self._follow_samples(is_sought)
        return is_sought
