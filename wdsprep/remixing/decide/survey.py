"""The first pass: reads a shard once, checks it, and notes all that the decision needs to know of its samples."""

import hashlib
import io
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from wdsprep.dataset.codecs.members import decode_column
from wdsprep.dataset.files import damaged
from wdsprep.dataset.shard import bucket_name
from wdsprep.errors import UsageError
from wdsprep.remixing.copy.packed import Packed, batches, checksum
from wdsprep.remixing.decide.facts import Facts, facts_of
from wdsprep.remixing.index import ROW
from wdsprep.remixing.inputs import InputShard
from wdsprep.remixing.request import NEAR
from wdsprep.remixing.setup import Setup
from wdsprep.storage import tar


class Survey:
    """Of one shard, as it is stored. What the call does not need is left out."""

    def __init__(self, data: bytes) -> None:
        self._arrays: Mapping[str, np.ndarray] = np.load(io.BytesIO(data), allow_pickle=False)

    def array(self, name: str) -> np.ndarray:
        """`rows`, `identity`, `area`, `file_hash`, `phash`, `contrast` or `embedding`: a value for each sample."""
        return self._arrays[name]

    def found_in_list(self, number: int) -> np.ndarray:
        return self._arrays[f"found_{number}"]

    def names(self) -> list[list[str]]:
        """Each sample's KEY and source key."""
        return json.loads(self._arrays["names"].tobytes())

    def verdicts(self) -> dict[int, tuple[str, str]]:
        """By row: the reason and the detail of each sample that the selection drops."""
        return {row: (reason, detail) for row, reason, detail in json.loads(self._arrays["verdicts"].tobytes())}


def _rows(shard: InputShard, table: np.ndarray) -> np.ndarray:
    """From the shard's table of offsets, which has no checksum. `Packed` holds them against the headers."""
    starts = table[:, 2] - tar.BLOCK
    lengths = np.diff(starts, append=shard.entry.bytes - len(tar.END))
    sizes = Counter(zip(table[:, 0].tolist(), table[:, 1].tolist(), strict=True))
    has_its_buckets = {bucket_name(size): count for size, count in sizes.items()} == shard.entry.buckets
    if starts[0] or (lengths <= 0).any() or (lengths % tar.BLOCK).any() or not has_its_buckets:
        raise damaged(shard.name, "does not match its table of offsets")
    rows = np.zeros(len(table), ROW)
    rows["shard"], rows["start"], rows["blocks"] = shard.number, starts // tar.BLOCK, lengths // tar.BLOCK
    rows["width"], rows["height"] = table[:, 0], table[:, 1]
    return rows


def _read(shard: InputShard, rows: np.ndarray) -> Iterator[tuple[slice, Packed]]:
    """Fills in the rows' checksums. A copy must not give damaged bytes a fresh checksum, so the shard's is checked."""
    digest, position, members = hashlib.sha256(), 0, shard.dataset.members
    lengths = rows["blocks"].astype(np.int64) * tar.BLOCK
    for run in batches(lengths):
        (data,) = shard.read([(position, int(lengths[run].sum()))])
        digest.update(data)
        position += len(data)
        packed, ends = Packed(data, lengths[run], members), np.cumsum(lengths[run]).tolist()
        spans = zip([0, *ends], ends, strict=False)
        rows["checksum"][run] = [checksum(packed.data[start:stop]) for start, stop in spans]
        yield run, packed
    digest.update(shard.read([(position, len(tar.END))])[0])
    if digest.hexdigest() != shard.entry.sha256:
        raise damaged(shard.name, "does not have its checksum")


def _identities(samples: Sequence[Facts], packed: Packed, seed: int) -> np.ndarray:
    """A random number for each image. A sample that tells nothing of its image goes by its own content."""
    names = [facts.identity.encode("utf-8", "backslashreplace") for facts in samples]
    for row, name in enumerate(names):
        if not name:
            names[row] = b"".join(packed.column(member, slice(row, row + 1))[0] for member in packed.members)
    return np.array([xxhash.xxh3_64_intdigest(name, seed) for name in names], np.uint64)


def _hexadecimal(samples: Sequence[Facts], measure: str, shard: InputShard) -> np.ndarray:
    if any(measure not in facts.measures for facts in samples):
        raise UsageError(f"the measures in {shard.name} have no {measure}; encode again with --set measure=true")
    data = bytes.fromhex("".join(facts.measures[measure] for facts in samples))
    return np.frombuffer(data, np.uint8).reshape(len(samples), -1)


def _for_dedup(samples: Sequence[Facts], packed: Packed, shard: InputShard, setup: Setup) -> dict[str, np.ndarray]:
    arrays = {"area": np.array([facts.area for facts in samples], np.int64)}
    if setup.request.similarity:
        column = shard.dataset.manifest.columns[setup.request.similarity.column]
        arrays["embedding"] = decode_column(column.dtype, packed.column(column.member)).reshape(len(samples), -1)
        return arrays
    arrays["file_hash"] = np.ascontiguousarray(_hexadecimal(samples, "sha256", shard)[:, :16]).view("S16")[:, 0]
    if setup.request.dedup == NEAR:
        arrays["phash"] = _hexadecimal(samples, "phash", shard)
        arrays["contrast"] = np.array([facts.measures["contrast"] for facts in samples], np.float32)
    return arrays


class _Notes:
    """What has been seen of one shard so far."""

    def __init__(self, shard: InputShard, setup: Setup) -> None:
        self._shard, self._setup = shard, setup
        self._arrays = defaultdict[str, list[np.ndarray]](list)
        self._lists: dict[str, list[Any]] = {"names": [], "verdicts": []}

    def add(self, first_row: int, packed: Packed) -> None:
        request, arrays = self._setup.request, {}
        samples = facts_of(packed, self._shard.dataset.manifest)
        if request.split:
            arrays["identity"] = _identities(samples, packed, request.shuffle or 0)
        if request.dedup:
            arrays |= _for_dedup(samples, packed, self._shard, self._setup)
        if request.may_drop:
            self._lists["names"] += [[facts.key, facts.record["source_key"]] for facts in samples]
        if request.selects:
            verdicts, found = self._setup.selection.judge(samples)
            self._lists["verdicts"] += [[row, *verdict] for row, verdict in enumerate(verdicts, first_row) if verdict]
            arrays |= {f"found_{number}": places for number, places in enumerate(found)}
        for name, values in arrays.items():
            self._arrays[name].append(values)

    def as_bytes(self, rows: np.ndarray) -> bytes:
        arrays = {name: np.concatenate(parts) for name, parts in self._arrays.items()}
        arrays |= {name: np.frombuffer(json.dumps(items).encode(), np.uint8) for name, items in self._lists.items()}
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, rows=rows, **arrays)
        return buffer.getvalue()


def survey_shard(shard: InputShard, setup: Setup) -> bytes:
    """Raises OSError if the shard is damaged or out of reach."""
    store, notes = shard.dataset.store, _Notes(shard, setup)
    rows = _rows(shard, store.table(shard.place))
    store.forget()
    try:
        for run, packed in _read(shard, rows):
            if setup.request.split or setup.request.may_drop:
                notes.add(run.start, packed)
    except (ValueError, KeyError, TypeError, SyntaxError, ZeroDivisionError) as error:
        raise damaged(shard.name, f"cannot be read ({error})") from None
    return notes.as_bytes(rows)
