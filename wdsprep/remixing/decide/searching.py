"""`--dedup`: which samples are duplicates. They are only if all their pictures are.

An index first puts the samples that may be duplicates into groups. Only those are then compared in full, so the colours
of the others are never held in memory.

Clips must also have one length, and a still is never a clip's duplicate.
"""

from collections.abc import Callable

import numpy as np

from wdsprep.jobs.console import Console
from wdsprep.jobs.progress import counting
from wdsprep.remixing.decide import duplicates
from wdsprep.remixing.decide.duplicates import NONE, AreAlike
from wdsprep.remixing.decide.survey import Surveys
from wdsprep.remixing.request import EXACT, NEAR
from wdsprep.remixing.setup import RemixSetup


def _narrowed(mask: np.ndarray, is_chosen: np.ndarray) -> np.ndarray:
    """`is_chosen` has a value for each place that the mask marks."""
    narrow = np.zeros_like(mask)
    narrow[mask] = is_chosen
    return narrow


class Search:
    """Its masks mark samples or, with a second axis, single pictures of them."""

    def __init__(self, setup: RemixSetup, surveys: Surveys, console: Console) -> None:
        self._dedup, self._similarity = setup.request.dedup, setup.request.similarity
        self._gather, self._console = surveys.gather, console
        self._embedded = None  # which of a sample's pictures the vectors are of, if they are of one
        if self._similarity:
            self._embedded = setup.views.place_of(setup.inputs[0].manifest.columns[self._similarity.column].view)
        self._is_video = bool(setup.schema.recipe.video)
        self._shown = "shown" if self._is_video else "picture"  # the digests that are equal in exact duplicates
        self._look_alikes: dict[str, np.ndarray] = {}

    def _similar_pictures(self, mask: np.ndarray, areas: np.ndarray, digests: str) -> np.ndarray:
        files, contrasts = self._gather(digests, mask).ravel(), self._gather("contrast", mask).ravel()
        phashes = self._gather("phash", mask).reshape(len(files), -1)
        if len(files) > len(areas):
            areas = np.repeat(areas, len(files) // len(areas))
        with counting(self._console, len(files), "pictures searched for duplicates") as advance:
            return duplicates.or_own(duplicates.similar_pictures(files, phashes, contrasts, areas, advance))

    def _candidates(self, mask: np.ndarray, areas: np.ndarray) -> np.ndarray:
        """For each picture, the number of the one that the index would let stay in its place, or else its own."""
        if not self._similarity:
            return self._similar_pictures(mask, areas, self._shown)
        with counting(self._console, len(areas), "samples searched for duplicates") as advance:
            vectors = self._gather("embedding", mask)
            return duplicates.or_own(duplicates.similar_embeddings(vectors, self._similarity.cosine, areas, advance))

    def look_alikes(self, is_selected: np.ndarray, digests: str = "picture") -> np.ndarray:
        """`[sample, picture]`: the number of the largest picture that looks like it in grey. It searches only once.

        Those with the same `digests` count as one picture. By default, all clips of a video do.
        """
        if digests not in self._look_alikes:
            areas = self._gather("area", is_selected)
            self._look_alikes[digests] = self._similar_pictures(is_selected, areas, digests).reshape(len(areas), -1)
        return self._look_alikes[digests]

    def _by_one_frame(self, mask: np.ndarray) -> AreAlike:
        if self._similarity:
            return duplicates.by_cosine(self._gather("embedding", mask), self._similarity.cosine)
        names = self._shown, "phash", "colors", "has_colors"
        return duplicates.by_looks(*(self._gather(name, mask) for name in names))

    def _by_whole_clips(self, mask: np.ndarray) -> AreAlike:
        files, shown = (self._gather(name, mask)[:, 0] for name in ("picture", "shown"))
        ends = self._gather("ends", mask) if self._dedup == NEAR else None
        return duplicates.as_clips(self._by_one_frame(mask), files, shown, ends)

    def _confirmed(
        self, mask: np.ndarray, groups: np.ndarray, areas: np.ndarray, compare: Callable[[np.ndarray], AreAlike]
    ) -> np.ndarray:
        """The twin of each, among those that the mask marks."""
        has_company, twins = np.bincount(groups)[groups] > 1, np.full(len(groups), NONE)
        members, mask = np.flatnonzero(has_company), _narrowed(mask, has_company)
        if not len(members):
            return twins
        found = duplicates.within_groups(groups[members], areas[members], compare(mask))
        twins[members] = np.where(found == NONE, NONE, members[found])
        return twins

    def _files_to_match(self, is_selected: np.ndarray) -> list[np.ndarray]:
        """The digests of the files that the search does not look at. A vector of a caption stands for the sample."""
        if self._dedup == NEAR:
            return [self._gather("mask", is_selected)]
        if self._similarity and self._embedded is None:
            return []
        pictures = self._gather(self._shown, is_selected)
        if self._embedded is not None:
            pictures = np.delete(pictures, self._embedded, axis=1)
        return [pictures, self._gather("mask", is_selected)]

    def _twins_among(self, is_selected: np.ndarray) -> np.ndarray:
        if self._dedup == EXACT:
            return duplicates.equal_rows(*self._files_to_match(is_selected))
        areas = self._gather("area", is_selected)
        if self._similarity:
            candidates = self._candidates(is_selected, areas)[:, None]
        else:
            candidates = self.look_alikes(is_selected, self._shown)
        to_match = self._files_to_match(is_selected)
        if self._is_video:
            to_match.append(self._gather("rows", is_selected)["frames"][:, None])
        groups = duplicates.or_own(duplicates.equal_rows(candidates, *to_match))
        compare = self._by_whole_clips if self._is_video else self._by_one_frame
        return self._confirmed(is_selected, groups, areas, compare)

    def twins(self, is_selected: np.ndarray) -> np.ndarray:
        """For each sample, the number of the one that stays in its place, or NONE.

        Only selected samples take part, so the one that stays is never dropped for another reason.
        """
        found = self._twins_among(is_selected)
        twins, samples = np.full(len(is_selected), NONE), np.flatnonzero(is_selected)
        twins[samples] = np.where(found == NONE, NONE, samples[found])
        return twins

    def count_colorless(self, twins: np.ndarray) -> int:
        """How many duplicates are other files than their twins, and could be compared with them only in grey."""
        if self._dedup != NEAR or (has_colors := self._gather("has_colors")[:, 0]).all():
            return 0
        files, gone = self._gather("picture")[:, 0], np.flatnonzero(twins != NONE)
        return int((~(has_colors[gone] & has_colors[twins[gone]]) & (files[gone] != files[twins[gone]])).sum())

    def copies(self, is_sought: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
        """Which of the selected samples have a copy of a sought picture, as any of their own.

        One frame is enough for a takedown, and all clips of a video go with it.
        """
        areas = self._gather("area")
        if self._similarity:
            is_sought = is_sought[:, self._embedded or 0]
        else:
            is_selected, areas = is_selected[:, None], np.broadcast_to(areas[:, None], is_sought.shape)
        mask = is_sought | is_selected
        goes_first = is_sought[mask]  # however small it is
        areas = np.where(goes_first, np.iinfo(areas.dtype).max, areas[mask])
        twins = self._confirmed(mask, self._candidates(mask, areas), areas, self._by_one_frame)
        is_a_copy = _narrowed(mask, (twins != NONE) & goes_first[twins]).reshape(len(mask), -1)
        if self._is_video:
            files = self._gather("picture")
            searched = files[:, [self._embedded or 0]] if self._similarity else files
            is_a_copy = np.isin(files, searched[is_a_copy]) & (files != b"") & is_selected.reshape(-1, 1)
        return np.asarray(is_a_copy.any(axis=1))
