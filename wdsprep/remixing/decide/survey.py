"""The first pass: notes all that the decision needs to know of one shard's samples. A shuffle needs only its index."""

import contextlib
import io
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from wdsprep.dataset.codecs.arrays import to_npy
from wdsprep.dataset.codecs.members import decode_values
from wdsprep.dataset.codecs.state_types import stored_dtype, stored_shape
from wdsprep.dataset.columns import RECORD, Column, Role, with_role
from wdsprep.dataset.fields import StoredFields
from wdsprep.dataset.identity import Identity
from wdsprep.dataset.keys import first_number
from wdsprep.dataset.past import Line
from wdsprep.errors import Rejected, UsageError
from wdsprep.media.images.likeness import ends_of, likeness_of
from wdsprep.remixing.decide.facts import PICTURE, Facts, main_column, pictures_in
from wdsprep.remixing.decide.from_index import indexed_facts
from wdsprep.remixing.decide.lists import as_text
from wdsprep.remixing.decide.selection import name_hashes
from wdsprep.remixing.index import rows_of
from wdsprep.remixing.inputs import InputShard
from wdsprep.remixing.request import EXACT, NEAR
from wdsprep.remixing.setup import OR_TRUST_NAMES, RemixSetup, how_to_measure

_SAMPLES_AT_ONCE = 512


class Survey:
    """Of one shard, as it is stored. What the call does not need is left out."""

    def __init__(self, data: bytes) -> None:
        self._arrays: Mapping[str, np.ndarray] = np.load(io.BytesIO(data), allow_pickle=False)

    def array(self, name: str) -> np.ndarray:
        """`rows`, or one of those that `_Notes` makes. All but a list's `found_N` have a row for each sample."""
        return self._arrays[name]

    def field_names(self) -> list[str]:
        """Of its first sample, for an error."""
        return json.loads(self._arrays["field_names"].tobytes())

    def lines(self) -> list[Line]:
        """What is told of each sample if it is dropped."""
        return json.loads(self._arrays["lines"].tobytes())

    def verdicts(self) -> dict[int, tuple[str, str]]:
        """By row: the reason and the detail of each sample that the selection drops."""
        return {row: (reason, detail) for row, reason, detail in json.loads(self._arrays["verdicts"].tobytes())}


def _lots(digests: np.ndarray) -> np.ndarray:
    """The first half of each, as a number. That is 0 for an empty one."""
    return digests.view(">u8")[..., ::2].astype(np.uint64)


class _Notes:
    """What has been seen of one shard so far."""

    def __init__(self, shard: InputShard, setup: RemixSetup) -> None:
        self._shard, self._setup, self._request = shard, setup, setup.request
        self._views = setup.views
        self._columns, self._stored_fields = shard.dataset.manifest.columns, StoredFields(shard.dataset.manifest)
        self._arrays = defaultdict[str, list[np.ndarray]](list)
        self._lists: dict[str, list[Any]] = {"lines": [], "verdicts": [], "field_names": []}
        self._count = 0

    def needed_columns(self) -> list[Column]:
        request = self._request
        if not (request.split or request.may_drop or self._setup.merges):
            return []
        columns = with_role(self._columns.values(), Role.MEASURES, Role.RECORD)
        if request.where or request.join or self._setup.groups_by_field:
            columns = list(self._stored_fields.columns)
        if request.similarity:
            columns.append(self._columns[request.similarity.column])
        return columns

    def _refusal(self, flag: str, lacking: str, other_way: str = "") -> UsageError:
        dataset = self._shard.dataset
        fix = how_to_measure(dataset, self._request.in_place) + other_way
        return UsageError(f"{flag} needs {lacking}, and {dataset.name} lacks them; {fix}")

    def _guessed(self, row: int, columns: Iterable[Column]) -> bytes:
        """For a file of which the record tells nothing: a digest of the members that show it, if any does."""
        members = b"".join(self._shard.reader.read(row, [column.name for column in columns])[1])
        return members and Identity.guessed_from(members).digest

    def _main_digest(self, facts: Facts, row: int) -> bytes:
        if facts.identity:
            return facts.identity.digest
        shown = (main_column(self._columns.values(), role) for role in (Role.IMAGE, Role.LATENT, Role.PATCHES))
        return self._guessed(row, [column for column in shown if column][:1] or self._columns.values())

    def _view_digest(self, facts: Facts, row: int, view: str) -> bytes:
        """Format 1 and `add` store no hash of a view's file. Equal members prove a duplicate, and others nothing."""
        if view in facts.view_identities:
            return Identity.parse(facts.view_identities[view]).digest
        request, guess = self._request, self._guessed(row, (x for x in self._columns.values() if x.view == view))
        if guess and view in self._views.pictures and (request.split or request.drop) and not request.trust_names:
            flag = "--split" if request.split else request.drop_flag
            raise self._refusal(flag, f"the hashes of the files of views.{view}", f". {OR_TRUST_NAMES}")
        return guess

    def _view_digests(self, samples: Sequence[Facts], views: Sequence[str]) -> np.ndarray:
        rows = enumerate(samples, self._count)
        return np.array([[self._view_digest(facts, row, view) for view in views] for row, facts in rows], PICTURE)

    def _group(self, facts: Facts) -> bytes:
        """A digest of the sample's value in the field of `--split-by`. Empty if it has none."""
        with contextlib.suppress(Rejected):  # the join drops it
            fields = self._setup.selection.fields_of(facts, self._stored_fields)
            self._lists["field_names"] = self._lists["field_names"] or fields.names()
            if value := as_text(fields.value(self._request.split_by or "")):
                return Identity.guessed_from(value.encode()).digest
        return b""

    def _for_split(self, samples: Sequence[Facts], pictures: np.ndarray) -> dict[str, np.ndarray]:
        digests = pictures.copy()
        digests[:, 0] = [self._main_digest(facts, row) for row, facts in enumerate(samples, self._count)]
        if self._setup.groups_by_field:
            return {"lot": _lots(digests), "group": _lots(np.array(list(map(self._group, samples)), PICTURE))}
        return {"lot": _lots(digests)}

    def _for_merge(self, samples: Sequence[Facts]) -> dict[str, np.ndarray]:
        keys = [facts.key for facts in samples]
        numbers = [first_number(facts.members[RECORD.member]) for facts in samples]
        return {"key": np.array(keys, bytes), "key_hash": name_hashes(keys), "key_number": np.array(numbers, np.uint32)}

    def _for_looks(self, samples: Sequence[Facts]) -> dict[str, np.ndarray]:
        found = [likeness_of(facts.measures, view) for facts in samples for view in self._views.pictures]
        phashes, contrasts, colors, has_colors = zip(*found, strict=True)
        shape = len(samples), len(self._views.pictures)
        return {
            "phash": np.frombuffer(b"".join(phashes), np.uint8).reshape(*shape, -1),
            "contrast": np.array(contrasts, np.float32).reshape(shape),
            "colors": np.frombuffer(b"".join(colors), np.uint8).reshape(*shape, 2, -1),
            "has_colors": np.array(has_colors).reshape(shape),
        }

    def _for_dedup(self, samples: Sequence[Facts], pictures: np.ndarray) -> dict[str, np.ndarray]:
        if self._request.dedup == EXACT and (pictures[:, 0] == b"").any():
            raise self._refusal(f"--dedup {EXACT}", "the files' hashes")
        arrays = {"mask": self._view_digests(samples, self._views.masks)}
        if self._request.similarity:
            column = self._columns[self._request.similarity.column]
            zeros = np.zeros([side or 1 for side in stored_shape(column)], stored_dtype(column))
            close_to_nothing = to_npy(zeros)  # for a missing value
            vectors = decode_values(column, [facts.members[column.member] or close_to_nothing for facts in samples])
            arrays["embedding"] = vectors.reshape(len(samples), -1)
        return arrays

    def _for_clips(self, samples: Sequence[Facts], pictures: np.ndarray) -> dict[str, np.ndarray]:
        """`shown` is like `picture`, but it differs between the clips of a file."""
        shown = [
            [Identity.guessed_from(x + facts.stretch).digest if x and facts.stretch else x for x in digests]
            for facts, digests in zip(samples, pictures.tolist(), strict=True)
        ]
        ends = np.frombuffer(b"".join(ends_of(facts.measures) for facts in samples), np.uint8)
        return {"shown": np.array(shown, PICTURE), "ends": ends.reshape(len(samples), 2, -1)}

    def add(self, samples: Sequence[Facts]) -> None:
        request, arrays = self._request, {}
        if request.split or request.may_drop:
            arrays["area"] = np.array([facts.area for facts in samples], np.int64)
            arrays["picture"] = pictures_in([facts.pictures for facts in samples], self._views)
            arrays["picture"][:, 1:] = self._view_digests(samples, self._views.pictures[1:])
        if request.split:
            arrays |= self._for_split(samples, arrays["picture"])
        if self._setup.merges:
            arrays |= self._for_merge(samples)
        if request.dedup:
            arrays |= self._for_dedup(samples, arrays["picture"])
        if request.dedup and self._setup.schema.recipe.video:
            arrays |= self._for_clips(samples, arrays["picture"])
        if request.dedup == NEAR or self._setup.splits_by_looks:
            arrays |= self._for_looks(samples)
        if request.may_drop:
            self._lists["lines"] += [facts.line for facts in samples]
        if request.selects:
            verdicts, found = self._setup.selection.judge(samples, self._stored_fields)
            self._lists["verdicts"] += [[row, *verdict] for row, verdict in enumerate(verdicts, self._count) if verdict]
            arrays |= {f"found_{number}": places for number, places in enumerate(found)}
        for name, values in arrays.items():
            self._arrays[name].append(values)
        self._count += len(samples)

    def as_bytes(self) -> bytes:
        arrays = {name: np.concatenate(parts) for name, parts in self._arrays.items()}
        arrays |= {name: np.frombuffer(json.dumps(items).encode(), np.uint8) for name, items in self._lists.items()}
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, rows=rows_of(self._shard), **arrays)
        return buffer.getvalue()


def _facts_of(shard: InputShard, columns: Sequence[Column], setup: RemixSetup) -> Iterator[Facts]:
    views = setup.views.pictures[1:]
    if setup.request.in_place and not views:
        return indexed_facts(shard.reader)
    members, stored = [column.member for column in columns], shard.reader.scan([column.name for column in columns])
    return (Facts(key, dict(zip(members, data, strict=True)), views) for key, data in stored)


def survey_shard(shard: InputShard, setup: RemixSetup) -> bytes:
    """Raises OSError if the shard is damaged or out of reach."""
    shard = shard.on_its_own()
    notes = _Notes(shard, setup)
    if columns := notes.needed_columns():
        samples = _facts_of(shard, columns, setup)
        while some := list(itertools.islice(samples, _SAMPLES_AT_ONCE)):
            notes.add(some)
    return notes.as_bytes()


class Surveys:
    """Those of all shards. Only one at a time is in memory."""

    def __init__(self, setup: RemixSetup) -> None:
        self._setup, self.count = setup, sum(shard.entry.samples for shard in setup.shards)

    def __iter__(self) -> Iterator[tuple[InputShard, slice, Survey]]:
        """Each with its place among all samples."""
        setup, start = self._setup, 0
        for shard in setup.shards:
            data = setup.workspace.folder.read(setup.workspace.survey_name(setup.digest, shard.number))
            # It is missing if its rank has died, or if another job has finished and cleared up.
            yield shard, slice(start, start + shard.entry.samples), Survey(data or survey_shard(shard, setup))
            start += shard.entry.samples

    def gather(self, name: str, is_wanted: np.ndarray | None = None) -> np.ndarray:
        """One of the arrays, for all samples or where a mask is true. No second copy is ever held."""
        count = self.count if is_wanted is None else int(is_wanted.sum())
        whole, filled = None, 0
        for _, span, survey in self:
            values = survey.array(name)
            if is_wanted is not None:
                values = values[is_wanted[span]]
            if whole is None:
                whole = np.empty((count, *values.shape[1:]), values.dtype)
            whole[filled : filled + len(values)] = values
            filled += len(values)
        assert whole is not None and filled == count
        return whole

    def with_verdict(self, reason: str | None = None) -> np.ndarray:
        """A mask of the samples that the selection drops, for any reason or for this one."""
        has_verdict = np.zeros(self.count, bool)
        for _, span, survey in self if self._setup.request.selects else ():
            has_verdict[span][[row for row, (own, _) in survey.verdicts().items() if reason in (None, own)]] = True
        return has_verdict
