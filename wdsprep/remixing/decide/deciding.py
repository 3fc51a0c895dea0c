"""Between the two passes: from the surveys to the index. It depends only on the inputs and the flags."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from wdsprep.dataset import past
from wdsprep.dataset.takedowns import IN_DROP_LIST
from wdsprep.errors import UsageError
from wdsprep.jobs.console import Console
from wdsprep.remixing.decide import doubts, splitting
from wdsprep.remixing.decide.dropped import DroppedSamples
from wdsprep.remixing.decide.duplicates import NONE
from wdsprep.remixing.decide.merging import key_numbers
from wdsprep.remixing.decide.searching import Search
from wdsprep.remixing.decide.selection import NO_HITS, find_in_lists
from wdsprep.remixing.decide.survey import Surveys
from wdsprep.remixing.decide.takedown import Takedown
from wdsprep.remixing.index import COPIED, UNMATCHED, Decision, IndexPiece, ListReport
from wdsprep.remixing.request import EXACT
from wdsprep.remixing.setup import RemixSetup
from wdsprep.storage import tar

_USUAL_SHARD_SAMPLES = 10_000
_USUAL_SHARD_BYTES = 500 * 10**6
_EXAMPLES = 10


def _even_shard_samples(count: int, total_bytes: int) -> int:
    shards = max(math.ceil(count / _USUAL_SHARD_SAMPLES), math.ceil(total_bytes / _USUAL_SHARD_BYTES))
    return math.ceil(count / shards)


class Decider:
    """Samples are known by their number among all of the inputs'."""

    def __init__(self, setup: RemixSetup, console: Console) -> None:
        self._setup, self._request, self._workspace = setup, setup.request, setup.workspace
        self._surveys = Surveys(setup)
        self._search = Search(setup, self._surveys, console)

    @functools.cached_property
    def takedown(self) -> Takedown:
        """Once the samples are chosen, it knows all that the lists to drop stand for."""
        return Takedown(self._setup, self._surveys, self._past)

    def choose(self) -> tuple[np.ndarray, DroppedSamples]:
        """Whether each sample stays, and what is to be said of the others."""
        twins = self._twins
        is_kept = self._is_selected if twins is None else self._is_selected & (twins == NONE)
        return is_kept, DroppedSamples(self._setup, self._surveys, self._is_a_copy, twins, self._key_numbers)

    def decide(self) -> Decision:
        """Saves the pieces of the index, but not the decision itself."""
        request, unproved = self._request, 0
        if request.split and not request.trust_names:
            unproved = doubts.check_split(self._setup, self._surveys)
        if request.where and self._setup.merges:
            doubts.check_conditions(self._surveys)
        if self._setup.groups_by_field:
            doubts.check_groups(self._setup, self._surveys)
        lists = self.report_lists()

        is_kept, dropped = self.choose()
        if not is_kept.any():
            raise UsageError(f"every sample would be dropped: {dropped.describe()}. Check the lists and the conditions")
        dropped_pieces = [] if is_kept.all() else dropped.save(self._workspace)

        members = self._sides(is_kept)
        rows = self._surveys.gather("rows")
        if self._key_numbers is not None:
            rows["key_number"] = self._key_numbers
        sides = {side: self._cut(rows, samples) for side, samples in members.items()}
        sides[self._setup.sides[0]] += dropped_pieces
        return Decision(
            origin=self._setup.origin,
            sides=sides,
            dropped=dropped.counts,
            lists=lists,
            copies=0 if self._is_a_copy is None else int(self._is_a_copy.sum()),
            new_keys=int(np.count_nonzero(rows["key_number"][is_kept])),
            unproved=unproved,
            colorless=0 if self._twins is None else self._search.count_colorless(self._twins),
        )

    def _past(self) -> Iterator[list[past.Line]]:
        """Only a takedown reads it."""
        if_lost = self._setup.warn_once if self._request.trust_names else doubts.refuse_lost_past
        return past.read([dataset.reader for dataset in self._setup.inputs], if_lost)

    @functools.cached_property
    def _key_numbers(self) -> np.ndarray | None:
        return key_numbers(self._surveys) if self._setup.merges else None

    @functools.cached_property
    def _is_selected(self) -> np.ndarray:
        is_selected = ~self._surveys.with_verdict()
        return is_selected if self._is_a_copy is None else is_selected & ~self._is_a_copy

    @functools.cached_property
    def _twins(self) -> np.ndarray | None:
        return self._search.twins(self._is_selected) if self._request.dedup and self._is_selected.any() else None

    @functools.cached_property
    def _is_a_copy(self) -> np.ndarray | None:
        """The samples that `--drop` does not name, and that go with those that it does."""
        if not self._request.drop:
            return None
        is_listed = self._surveys.with_verdict(IN_DROP_LIST)
        is_sought = self.takedown.widen(is_listed)
        is_taken = np.asarray(is_sought.any(axis=1))
        is_kept = ~self._surveys.with_verdict() & ~is_taken
        if not self._request.trust_names:
            sought = self.takedown.newly_sought if self._request.in_place else self.takedown.sought
            doubts.check_takedown(self._request, self._surveys, sought, is_taken, is_kept)
        if self._request.dedup not in (None, EXACT) and is_taken.any() and is_kept.any():
            is_taken |= self._search.copies(is_sought, is_kept)
        return is_taken & ~is_listed

    def _found_in_past(self) -> list[np.ndarray]:
        """For each list, as `Hits.found`. To `--keep`, a sample of the past is a miss."""
        selection = self._setup.selection
        found = [[NO_HITS] for _ in selection.lists]
        for lines in self._past() if selection.drop_lists else ():
            for own, hits in zip(found, find_in_lists(selection.drop_lists, lines), strict=False):
                own.append(hits.found)
        return list(map(np.concatenate, found))

    def report_lists(self) -> list[ListReport]:
        """Also saves the entries that match nothing."""
        reports, lines = [], []
        for number, (names, in_past) in enumerate(zip(self._setup.selection.lists, self._found_in_past(), strict=True)):
            found = np.concatenate([survey.array(f"found_{number}") for _, _, survey in self._surveys])
            if not self._request.trust_names:
                doubts.check_list(names, found, in_past)
            is_here, is_past = names.entries_at(found[:, 0]), names.entries_at(in_past[:, 0])
            unmatched = names.texts(~is_here & ~is_past)
            lines += [f"{names.flag} {names.name}: {text}\n" for text in unmatched]
            report = ListReport(
                flag=names.flag,
                name=names.name,
                entries=names.entries,
                unmatched=len(unmatched),
                gone=int((is_past & ~is_here).sum()),
                examples=unmatched[:_EXAMPLES],
            )
            reports.append(report)
        if lines and not self._request.anonymous:
            self._workspace.folder.write(UNMATCHED, "".join(lines).encode())
        return reports

    def _lots(self, is_kept: np.ndarray) -> np.ndarray:
        """One for each sample that stays."""
        if self._setup.splits_by_looks:
            look_alikes = self._search.look_alikes(self._is_selected)[is_kept[self._is_selected]]
            lots = self._surveys.gather("lot", self._is_selected).ravel()[look_alikes]
        else:
            lots = self._surveys.gather("lot", is_kept)
        if self._setup.groups_by_field:
            groups = self._surveys.gather("group", is_kept)
            lots = np.column_stack([np.where(groups, groups, lots[:, 0]), lots])
        elif self._request.split_by:
            lots = lots[:, sorted({0, self._setup.views.place_of(self._request.split_by) or 0})]
        return splitting.common_lots(lots)

    def _sides(self, is_kept: np.ndarray) -> dict[str, np.ndarray]:
        """The samples of each, in the inputs' order."""
        names = self._setup.sides
        if self._request.split:
            lots = self._lots(is_kept)
            chosen = splitting.choose_sides(lots, self._request.split)
            splitting.check_sides(chosen, lots, self._request, self._setup.views)
        elif self._setup.keeps_sides:
            sides_of_shards = np.array([names.index(shard.dataset.side) for shard in self._setup.shards], np.int16)
            chosen = np.repeat(sides_of_shards, [shard.entry.samples for shard in self._setup.shards])[is_kept]
            for side in (side for number, side in enumerate(names) if number not in chosen):
                raise UsageError(f"every sample of {side} would be dropped; add --split to draw the sides anew")
        else:
            return {"": np.flatnonzero(is_kept)}
        kept = np.flatnonzero(is_kept)
        return {side: kept[chosen == number] for number, side in enumerate(names)}

    def _cut(self, rows: np.ndarray, samples: np.ndarray) -> list[IndexPiece]:
        """Shuffles one side in place, and cuts it into shards."""
        if self._request.shuffle is not None:
            np.random.default_rng(self._request.shuffle).shuffle(samples)
        total_bytes = int(rows["blocks"][samples].sum(dtype=np.int64)) * tar.BLOCK
        size = self._request.shard_samples or _even_shard_samples(len(samples), total_bytes)
        pieces = []
        for start in range(0, len(samples), size):
            own = rows[samples[start : start + size]]
            own_bytes = int(own["blocks"].sum(dtype=np.int64)) * tar.BLOCK
            pieces.append(self._workspace.save_piece(COPIED, own.tobytes(), len(own), own_bytes))
        return pieces
