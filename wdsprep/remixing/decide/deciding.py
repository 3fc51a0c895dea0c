"""Between the two passes: from the surveys to the index. It depends only on the inputs and the flags."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from wdsprep.errors import UsageError
from wdsprep.jobs.console import Console
from wdsprep.jobs.progress import counting
from wdsprep.remixing.decide import duplicates
from wdsprep.remixing.decide.dropped import DroppedSamples
from wdsprep.remixing.decide.selection import IN_DROP_LIST
from wdsprep.remixing.decide.splitting import choose_sides
from wdsprep.remixing.decide.survey import Survey, survey_shard
from wdsprep.remixing.index import COPIED, COPIES, UNMATCHED, Decision, ListReport, Piece, Workspace
from wdsprep.remixing.inputs import InputShard
from wdsprep.remixing.request import EXACT, is_share
from wdsprep.remixing.setup import Setup
from wdsprep.storage import tar

_USUAL_SHARD_SAMPLES = 10_000
_USUAL_SHARD_BYTES = 500 * 10**6
_EXAMPLES = 10


def _even_shard_samples(count: int, total_bytes: int) -> int:
    shards = max(math.ceil(count / _USUAL_SHARD_SAMPLES), math.ceil(total_bytes / _USUAL_SHARD_BYTES))
    return math.ceil(count / shards)


class Decider:
    """Samples are known by their number among all of the inputs'."""

    def __init__(self, setup: Setup, workspace: Workspace, console: Console) -> None:
        self._setup, self._request, self._workspace, self._console = setup, setup.request, workspace, console
        self._count = sum(shard.entry.samples for shard in setup.shards)

    def choose(self) -> tuple[np.ndarray, DroppedSamples]:
        """Whether each sample stays, and what is to be said of the others."""
        is_kept, twins = self._selected(), None
        if self._request.dedup and is_kept.any():
            twins = self._twins(is_kept)
            is_kept &= twins == duplicates.NONE
        return is_kept, DroppedSamples(self._setup, self._surveys, twins)

    def decide(self) -> Decision:
        """Saves the pieces of the index, but not the decision itself."""
        is_kept, dropped = self.choose()
        if not is_kept.any():
            raise UsageError(f"every sample would be dropped: {dropped.describe()}. Check the lists and the conditions")
        lists, dropped_pieces = self._report_lists(), []
        if not is_kept.all():
            dropped_pieces = dropped.save(self._workspace)
        copies = self._copies_of_listed(is_kept)
        if copies and not self._request.anonymous:
            self._workspace.folder.write(COPIES, "".join(f"{name}\n" for name in copies).encode())

        members = self._sides(is_kept)
        rows = self._gather("rows")
        sides = {side: self._cut(rows, samples) for side, samples in members.items()}
        sides[self._request.sides[0]] += dropped_pieces
        return Decision(
            origin=self._setup.origin,
            sides=sides,
            dropped=dropped.counts,
            lists=lists,
            copies_of_listed=len(copies),
            examples_of_copies=copies[:_EXAMPLES],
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

    def _report_lists(self) -> list[ListReport]:
        reports, lines = [], []
        for number, names in enumerate(self._setup.selection.lists):
            found = np.concatenate([survey.found_in_list(number) for _, _, survey in self._surveys()])
            matches = names.matches_per_entry(found)
            unmatched = names.texts(matches == 0)
            lines += [f"{names.flag} {names.name}: {text}\n" for text in unmatched]
            counts = {"entries": names.entries, "unmatched": len(unmatched), "ambiguous": int((matches > 1).sum())}
            reports.append(ListReport(flag=names.flag, name=names.name, examples=unmatched[:_EXAMPLES], **counts))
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
                found = duplicates.equal_files(gather("file_hash"))
            else:
                file_hashes, phashes, contrasts, areas = map(gather, ("file_hash", "phash", "contrast", "area"))
                found = duplicates.similar_pictures(file_hashes, phashes, contrasts, areas, advance)
        has_twin = found != duplicates.NONE
        return samples[has_twin], samples[found[has_twin]]

    def _twins(self, is_selected: np.ndarray) -> np.ndarray:
        """Only selected samples take part, so the one that stays is never dropped for another reason."""
        twins, (copies, staying) = np.full(self._count, duplicates.NONE), self._search(is_selected)
        twins[copies] = staying
        return twins

    def _copies_of_listed(self, is_kept: np.ndarray) -> list[str]:
        """The names of the samples that stay, although they are duplicates of one that `--drop` names."""
        if not (self._request.drop and self._request.dedup):
            return []
        is_listed, is_a_copy = np.zeros((2, self._count), bool)
        for _, span, survey in self._surveys():
            is_listed[span][[row for row, (reason, _) in survey.verdicts().items() if reason == IN_DROP_LIST]] = True
        if not is_listed.any():
            return []
        copies, originals = self._search(is_listed, is_kept)
        is_a_copy[copies[is_listed[originals] & is_kept[copies]]] = True
        names = []
        for _, span, survey in self._surveys():
            names += [source_key or key for key, source_key in itertools.compress(survey.names(), is_a_copy[span])]
        return names

    def _sides(self, is_kept: np.ndarray) -> dict[str, np.ndarray]:
        """The samples of each, in the inputs' order."""
        kept, split = np.flatnonzero(is_kept), self._request.split
        if not split:
            return {"": kept}
        chosen = choose_sides(self._gather("identity", is_kept), split)
        sides = {side: kept[chosen == number] for number, side in enumerate(self._request.sides)}
        for side, samples in sides.items():
            if not len(samples):
                fix = "make the others smaller"
                if side in split:
                    fix = "give a larger share, or a count" if is_share(split[side]) else "give a larger count"
                raise UsageError(f"--split: none of the {len(kept):,} samples would go to {side}; {fix}")
        return sides

    def _cut(self, rows: np.ndarray, samples: np.ndarray) -> list[Piece]:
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
