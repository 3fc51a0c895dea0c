"""The index, which says where each sample of the result comes from, and the place where it is kept.

It is cut into pieces, one for each unit. A piece's name is a hash of its content, and the decision, which lists the
pieces, is written once. So jobs that decide at the same time cannot mix their answers.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel, ValidationError

from wdsprep.dataset import layout
from wdsprep.dataset.manifest import Remixed
from wdsprep.dataset.migrations import remixes
from wdsprep.dataset.shard_reader import ADDRESS
from wdsprep.dataset.view_sizes import SIDES
from wdsprep.errors import UsageError
from wdsprep.records import Unit
from wdsprep.remixing.inputs import InputShard
from wdsprep.sources.selection.join_index import INDEXES
from wdsprep.storage import Folder

# A sample's shard among all the inputs', its address there, its bucket, and the number of its new KEY or else 0.
ROW = np.dtype([("shard", "<u4"), *ADDRESS.descr, *((side, "<u4") for side in SIDES), ("key_number", "<u4")])

# The kinds of unit. A piece of the first holds rows, and one of the second the lines of a list of skipped samples.
COPIED, DROPPED = "copied", "dropped"

DECISION = f"{layout.STATE}/remix/decision.json"
UNMATCHED = f"{layout.STATE}/unmatched.txt"
_PIECES = f"{layout.STATE}/remix/pieces"
_SURVEYS = f"{layout.STATE}/remix/surveys"


class IndexPiece(BaseModel, frozen=True):
    kind: str
    digest: str
    samples: int
    bytes: int = 0  # that are to be read for it


class ListReport(BaseModel, frozen=True):
    flag: str
    name: str
    entries: int
    unmatched: int
    gone: int = 0  # entries that name only samples of the past
    examples: list[str]  # of the unmatched


class Decision(BaseModel, frozen=True):
    origin: Remixed
    sides: dict[str, list[IndexPiece]]
    dropped: dict[str, int]  # by reason
    lists: list[ListReport]
    copies: int = 0  # dropped with those that `--drop` names
    new_keys: int = 0
    unproved: int = 0  # samples that a split has placed by their names, unasked
    colorless: int = 0  # duplicates that were found by measures with no colours

    def kept(self, side: str) -> int:
        return sum(piece.samples for piece in self.sides[side] if piece.kind != DROPPED)


def rows_of(shard: InputShard) -> np.ndarray:
    reader, rows = shard.reader, np.zeros(shard.entry.samples, ROW)
    rows[list(ADDRESS.names or ())] = reader.addresses()
    rows["shard"], rows["width"], rows["height"], rows["frames"] = shard.number, *reader.sizes[:, 0].T
    return rows


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@dataclass(frozen=True)
class Workspace:
    """Lies in the first of a job's datasets, where all ranks and parts can reach it."""

    folder: Folder

    def _damaged(self, name: str) -> UsageError:
        return UsageError(f"{self.folder.url}/{name} is missing or damaged; restore it, or start anew in another --out")

    def decision(self) -> Decision | None:
        data = self.folder.read(DECISION)
        if data is None:
            return None
        try:
            return Decision.model_validate_json(data)
        except ValidationError:
            raise self._damaged(DECISION) from None

    def save_decision(self, decision: Decision) -> bool:
        """False if another job was first."""
        return self.folder.create(DECISION, json.dumps(decision.model_dump()).encode())

    def save_piece(self, kind: str, data: bytes, samples: int, size: int = 0) -> IndexPiece:
        self.folder.write(f"{_PIECES}/{_digest(data)}", data)
        return IndexPiece(kind=kind, digest=_digest(data), samples=samples, bytes=size)

    def piece(self, digest: str) -> bytes:
        data = self.folder.read(f"{_PIECES}/{digest}")
        if data is None or _digest(data) != digest:
            raise self._damaged(f"{_PIECES}/{digest}")
        return data

    def survey_name(self, job: str, shard: int) -> str:
        """`job` is a digest of the call."""
        return f"{_SURVEYS}/{job}/{shard:06d}.npz"

    def forget(self, is_private: Callable[[str], bool]) -> None:
        """For a dataset that has lost samples to a takedown: removes all that may name them."""
        self.clear_up()
        lines = (self.folder.read(UNMATCHED) or b"").decode().splitlines(keepends=True)
        if len(harmless := [x for x in lines if not is_private(x.rstrip("\n").partition(": ")[2])]) < len(lines):
            self.folder.write(UNMATCHED, "".join(harmless).encode())
        decision = self.decision()
        pieces = [piece for side in (decision.sides.values() if decision else ()) for piece in side]
        for digest in set(self.folder.names(_PIECES)) - {piece.digest for piece in pieces if piece.kind != DROPPED}:
            self.folder.remove(f"{_PIECES}/{digest}")
        if decision and any(report.examples for report in decision.lists):
            lists = [report.model_copy(update={"examples": []}) for report in decision.lists]
            self.folder.write(DECISION, decision.model_copy(update={"lists": lists}).model_dump_json().encode())

    def clear_up(self) -> None:
        """Removes what only the decision needed. The pieces stay, so that a damaged shard can be made again."""
        self.folder.remove(_SURVEYS)
        self.folder.remove(INDEXES)


class UnitRows:
    """Gives the rows of the index that a unit of the result copies."""

    def __init__(self, workspace: Workspace, shards: Sequence[InputShard]) -> None:
        self._workspace = workspace
        self._rows_of_shard = functools.cache(lambda number: rows_of(shards[number]))

    def of(self, unit: Unit) -> np.ndarray:
        if unit.kind == DROPPED:
            return np.empty(0, ROW)
        data = self._workspace.piece(unit.version.text)
        if remixes.renumbers(unit.kind):
            return remixes.upgraded_rows(data, self._rows_of_shard, ROW)
        return np.frombuffer(data, ROW)
