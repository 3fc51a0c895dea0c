"""The first pass: notes all that the decision needs to know of one shard's samples. A shuffle needs only its index."""

import io
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from wdsprep.dataset.codecs.members import decode_column
from wdsprep.dataset.columns import RECORD, Column, Role, with_role
from wdsprep.dataset.fields import StoredFields
from wdsprep.dataset.identity import Identity
from wdsprep.dataset.keys import first_number
from wdsprep.dataset.past import Line
from wdsprep.errors import UsageError
from wdsprep.remixing.decide.facts import Facts, main_column
from wdsprep.remixing.decide.selection import name_hashes
from wdsprep.remixing.index import rows_of
from wdsprep.remixing.inputs import InputShard
from wdsprep.remixing.request import EXACT, NEAR
from wdsprep.remixing.setup import HOW_TO_MEASURE, RemixSetup

PICTURE = np.dtype("S16")  # the digest of a proved identity, or else empty
_SAMPLES_AT_ONCE = 512


class Survey:
    """Of one shard, as it is stored. What the call does not need is left out."""

    def __init__(self, data: bytes) -> None:
        self._arrays: Mapping[str, np.ndarray] = np.load(io.BytesIO(data), allow_pickle=False)

    def array(self, name: str) -> np.ndarray:
        """`rows`, or one of those that `_Notes` makes. Each has a value for each sample."""
        return self._arrays[name]

    def found_in_list(self, number: int) -> np.ndarray:
        return self._arrays[f"found_{number}"]

    def lines(self) -> list[Line]:
        """What is told of each sample if it is dropped."""
        return json.loads(self._arrays["lines"].tobytes())

    def verdicts(self) -> dict[int, tuple[str, str]]:
        """By row: the reason and the detail of each sample that the selection drops."""
        return {row: (reason, detail) for row, reason, detail in json.loads(self._arrays["verdicts"].tobytes())}


Surveys = Callable[[], Iterator[tuple[InputShard, slice, Survey]]]  # each with its place among all samples


class _Notes:
    """What has been seen of one shard so far."""

    def __init__(self, shard: InputShard, setup: RemixSetup) -> None:
        self._shard, self._setup, self._request = shard, setup, setup.request
        self._columns, self._stored_fields = shard.dataset.manifest.columns, StoredFields(shard.dataset.manifest)
        self._arrays = defaultdict[str, list[np.ndarray]](list)
        self._lists: dict[str, list[Any]] = {"lines": [], "verdicts": []}
        self._count = 0

    def needed_columns(self) -> list[Column]:
        request = self._request
        if not (request.split or request.may_drop or self._setup.merges):
            return []
        columns = with_role(self._columns.values(), Role.MEASURES, Role.RECORD)
        if request.where or request.join:
            columns = list(self._stored_fields.columns)
        if request.similarity:
            columns.append(self._columns[request.similarity.column])
        return columns

    def _identity(self, facts: Facts, row: int) -> Identity:
        """A sample whose record tells nothing of its picture goes by the first member that shows it."""
        if facts.identity:
            return facts.identity
        shown = (main_column(self._columns.values(), role) for role in (Role.IMAGE, Role.LATENT, Role.PATCHES))
        names = [column.name for column in shown if column][:1] or list(self._columns)
        return Identity.guessed_from(b"".join(self._shard.reader.read(row, names)[1]))

    def _for_split(self, samples: Sequence[Facts]) -> dict[str, np.ndarray]:
        lots = b"".join(self._identity(facts, row).digest[:8] for row, facts in enumerate(samples, self._count))
        return {"lot": np.frombuffer(lots, ">u8").astype(np.uint64)}

    def _for_merge(self, samples: Sequence[Facts]) -> dict[str, np.ndarray]:
        keys = [facts.key for facts in samples]
        numbers = [first_number(facts.members[RECORD.member]) for facts in samples]
        return {"key": np.array(keys, bytes), "key_hash": name_hashes(keys), "key_number": np.array(numbers, np.uint32)}

    def _for_dedup(self, samples: Sequence[Facts]) -> dict[str, np.ndarray]:
        dedup = self._request.dedup
        arrays: dict[str, np.ndarray] = {"area": np.array([facts.area for facts in samples], np.int64)}
        if self._request.similarity:
            column = self._columns[self._request.similarity.column]
            vectors = decode_column(column.dtype, [facts.members[column.member] for facts in samples])
            arrays["embedding"] = vectors.reshape(len(samples), -1)
        if dedup == EXACT and not all(facts.proved_identity for facts in samples):
            raise UsageError(
                f"--dedup {dedup} needs the files' hashes, and {self._shard.name} lacks them; {HOW_TO_MEASURE}"
            )
        if dedup == NEAR:
            hashes = bytes.fromhex("".join(facts.measures["phash"] for facts in samples))
            arrays["phash"] = np.frombuffer(hashes, np.uint8).reshape(len(samples), -1)
            arrays["contrast"] = np.array([facts.measures["contrast"] for facts in samples], np.float32)
        return arrays

    def add(self, samples: Sequence[Facts]) -> None:
        request, arrays = self._request, {}
        if request.split or request.may_drop:
            proved = (facts.proved_identity for facts in samples)
            arrays["picture"] = np.array([identity.digest if identity else b"" for identity in proved], PICTURE)
        if request.split:
            arrays |= self._for_split(samples)
        if self._setup.merges:
            arrays |= self._for_merge(samples)
        if request.dedup:
            arrays |= self._for_dedup(samples)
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


def survey_shard(shard: InputShard, setup: RemixSetup) -> bytes:
    """Raises OSError if the shard is damaged or out of reach."""
    notes = _Notes(shard, setup)
    if columns := notes.needed_columns():
        members, stored = [column.member for column in columns], shard.reader.scan([column.name for column in columns])
        samples = (Facts(key, dict(zip(members, data, strict=True))) for key, data in stored)
        while some := list(itertools.islice(samples, _SAMPLES_AT_ONCE)):
            notes.add(some)
    return notes.as_bytes()
