"""Between the two passes: from the surveys to the index. It depends only on the inputs and the flags."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from wdsprep.dataset import past
from wdsprep.errors import UsageError
from wdsprep.jobs.console import Console
from wdsprep.jobs.progress import counting
from wdsprep.remixing.decide import duplicates
from wdsprep.remixing.decide.dropped import DroppedSamples
from wdsprep.remixing.decide.merging import key_numbers
from wdsprep.remixing.decide.selection import IN_DROP_LIST, find_in_lists
from wdsprep.remixing.decide.splitting import choose_sides
from wdsprep.remixing.decide.survey import Survey, survey_shard
from wdsprep.remixing.decide.takedown import Takedown
from wdsprep.remixing.index import COPIED, UNMATCHED, Decision, IndexPiece, ListReport
from wdsprep.remixing.inputs import InputShard
from wdsprep.remixing.request import EXACT, is_share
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
        self._setup, self._request, self._workspace, self._console = setup, setup.request, setup.workspace, console
        self._count = sum(shard.entry.samples for shard in setup.shards)

    def choose(self) -> tuple[np.ndarray, DroppedSamples]:
        """Whether each sample stays, and what is to be said of the others."""
        is_kept, twins = self._selected(), None
        if self._is_a_copy is not None:
            is_kept &= ~self._is_a_copy
        if self._request.dedup and is_kept.any():
            twins = self._twins(is_kept)
            is_kept &= twins == duplicates.NONE
        return is_kept, DroppedSamples(self._setup, self._surveys, self._is_a_copy, twins, self._key_numbers)

    def decide(self) -> Decision:
        """Saves the pieces of the index, but not the decision itself."""
        is_kept, dropped = self.choose()
        if not is_kept.any():
            raise UsageError(f"every sample would be dropped: {dropped.describe()}. Check the lists and the conditions")
        lists, dropped_pieces = self._report_lists(), []
        if not is_kept.all():
            dropped_pieces = dropped.save(self._workspace)

        members = self._sides(is_kept)
        rows = self._gather("rows")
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
            unproved=self._unproved(),
        )

    def _surveys(self) -> Iterator[tuple[InputShard, slice, Survey]]:
        start = 0
        for shard in self._setup.shards:
            data = self._workspace.folder.read(self._workspace.survey_name(self._setup.digest, shard.number))
            # It is missing if its rank has died, or if another job has finished and cleared up.
            yield shard, slice(start, start + shard.entry.samples), Survey(data or survey_shard(shard, self._setup))
            start += shard.entry.samples

    def _gather(self, name: str, is_wanted: np.ndarray | None = None) -> np.ndarray:
        """One of the surveys' arrays, for all samples or for those of a mask. No second copy is ever held."""
        count = self._count if is_wanted is None else int(is_wanted.sum())
        whole, filled = None, 0
        for _, span, survey in self._surveys():
            values = survey.array(name)
            if is_wanted is not None:
                values = values[is_wanted[span]]
            if whole is None:
                whole = np.empty((count, *values.shape[1:]), values.dtype)
            whole[filled : filled + len(values)] = values
            filled += len(values)
        assert whole is not None and filled == count
        return whole

    def _selected(self) -> np.ndarray:
        is_selected = np.ones(self._count, bool)
        if self._request.selects:
            for _, span, survey in self._surveys():
                is_selected[span][list(survey.verdicts())] = False
        return is_selected

    def _unproved(self) -> int:
        if not (self._request.split or self._setup.selection.lists):
            return 0
        return sum(int((survey.array("picture") == b"").sum()) for _, _, survey in self._surveys())

    def _past(self) -> Iterator[list[past.Line]]:
        return past.read([dataset.reader for dataset in self._setup.inputs], self._setup.warn_once)

    @functools.cached_property
    def _key_numbers(self) -> np.ndarray | None:
        return key_numbers(self._gather("key_hash"), self._surveys) if self._setup.merges else None

    @functools.cached_property
    def _is_a_copy(self) -> np.ndarray | None:
        """The samples that `--drop` does not name, and that go with those that it does."""
        if not self._request.drop:
            return None
        is_listed = np.zeros(self._count, bool)
        for _, span, survey in self._surveys():
            is_listed[span][[row for row, (reason, _) in survey.verdicts().items() if reason == IN_DROP_LIST]] = True
        is_taken = Takedown(self._setup.selection.drop_lists, self._surveys, self._past).widen(is_listed)
        if self._request.dedup not in (None, EXACT) and is_taken.any():
            copies, originals = self._search(is_taken, self._selected() & ~is_taken)
            is_taken[copies[is_taken[originals]]] = True
        return is_taken & ~is_listed

    def _found_in_past(self) -> list[list[np.ndarray]]:
        """For each list, the places of its names that the past has. To `--keep`, such a sample is a miss."""
        selection = self._setup.selection
        found = [[np.empty(0, np.int64)] for _ in selection.lists]
        for lines in self._past() if selection.drop_lists else ():
            for own, (_, _, places) in zip(found, find_in_lists(selection.drop_lists, lines), strict=False):
                own.append(places)
        return found

    def _report_lists(self) -> list[ListReport]:
        reports, lines, in_past = [], [], self._found_in_past()
        for number, names in enumerate(self._setup.selection.lists):
            found = np.concatenate([survey.found_in_list(number) for _, _, survey in self._surveys()])
            matches, earlier = names.matches_per_entry(found), names.matches_per_entry(np.concatenate(in_past[number]))
            unmatched = names.texts(matches + earlier == 0)
            lines += [f"{names.flag} {names.name}: {text}\n" for text in unmatched]
            report = ListReport(
                flag=names.flag,
                name=names.name,
                entries=names.entries,
                unmatched=len(unmatched),
                ambiguous=int(((matches > 0) & (matches + earlier > 1)).sum()),
                gone=int(((matches == 0) & (earlier > 0)).sum()),
                examples=unmatched[:_EXAMPLES],
            )
            reports.append(report)
        if lines and not self._request.anonymous:
            self._workspace.folder.write(UNMATCHED, "".join(lines).encode())
        return reports

    def _search(self, *groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The duplicates among the samples of these masks, and the sample that stays for each.

        If there are several masks, the first one's samples go before all others, however small they are.
        """
        similarity, samples = self._request.similarity, np.concatenate([np.flatnonzero(mask) for mask in groups])

        def gather(name: str) -> np.ndarray:
            first, *others = (self._gather(name, mask) for mask in groups)
            if others and name == "area":
                first[:] = np.iinfo(first.dtype).max
            return np.concatenate([first, *others]) if others else first

        with counting(self._console, len(samples), "samples searched for duplicates") as advance:
            if similarity:
                found = duplicates.similar_embeddings(gather("embedding"), similarity.cosine, gather("area"), advance)
            elif self._request.dedup == EXACT:
                found = duplicates.equal_files(gather("picture"))
            else:
                pictures, phashes, contrasts, areas = map(gather, ("picture", "phash", "contrast", "area"))
                found = duplicates.similar_pictures(pictures, phashes, contrasts, areas, advance)
        has_twin = found != duplicates.NONE
        return samples[has_twin], samples[found[has_twin]]

    def _twins(self, is_selected: np.ndarray) -> np.ndarray:
        """Only selected samples take part, so the one that stays is never dropped for another reason."""
        twins, (copies, staying) = np.full(self._count, duplicates.NONE), self._search(is_selected)
        twins[copies] = staying
        return twins

    def _sides(self, is_kept: np.ndarray) -> dict[str, np.ndarray]:
        """The samples of each, in the inputs' order."""
        kept, split, names = np.flatnonzero(is_kept), self._request.split, self._setup.sides
        if split:
            chosen = choose_sides(self._gather("lot", is_kept), split)
        elif self._setup.keeps_sides:
            sides_of_shards = np.array([names.index(shard.dataset.side) for shard in self._setup.shards], np.int16)
            chosen = np.repeat(sides_of_shards, [shard.entry.samples for shard in self._setup.shards])[kept]
        else:
            return {"": kept}
        sides = {side: kept[chosen == number] for number, side in enumerate(names)}
        for side, samples in sides.items():
            if len(samples):
                continue
            if not split:
                raise UsageError(f"every sample of {side} would be dropped; add --split to draw the sides anew")
            fix = "make the others smaller"
            if side in split:
                fix = "give a larger share, or a count" if is_share(split[side]) else "give a larger count"
            raise UsageError(f"--split: none of the {len(kept):,} samples would go to {side}; {fix}")
        return sides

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
