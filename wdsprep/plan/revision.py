"""The end of a change by `add` or `drop`: from the plan that decides it to the last file in its place.

The new tars wait in `layout.ASIDE`, where readers look too. So the old version is whole until the manifest is replaced,
and the new one from then on. No step here needs a model or a source, and each can be repeated, so any later command
finishes a revision that was killed.
"""

import json
import posixpath
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from pydantic import BaseModel, Field

from wdsprep.dataset import layout
from wdsprep.dataset.foreign import remove_energon_index
from wdsprep.dataset.manifest import GroupName, Manifest, Shard
from wdsprep.errors import UsageError
from wdsprep.jobs.handover import Handover, Moves, clear_uploads
from wdsprep.jobs.ledger import Ledger
from wdsprep.jobs.receipts import Receipt
from wdsprep.plan.completion import write_summary
from wdsprep.plan.plan import load_plan
from wdsprep.storage import Folder

_THREADS = 16
_BaseName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]  # any other name might lead out of the dataset's folder


class Revision(BaseModel, frozen=True, defer_build=True):
    """All that is left to do once its plan is saved."""

    manifest: dict[str, Any]
    receipts: list[Receipt]  # those that differ from the stored ones
    emptied_shards: list[_BaseName]
    dropped_groups: list[GroupName]
    rewrites_shards: bool
    unused_files: list[_BaseName]  # in `layout.ASIDE`, from changes that were never committed
    workspaces: list[_BaseName]  # in `layout.REVISING`


def files_put_aside(shard: Shard) -> Iterator[list[str]]:
    """Where each of its tars and indexes would wait, and its own name."""
    for tar in shard.tars:
        for name in (tar.name, layout.index_name(tar.name)):
            yield [layout.aside(name, tar.sha256), name]


class _Finisher:
    def __init__(self, ledger: Ledger, name: str, revision: Revision) -> None:
        self._ledger, self._folder, self._name, self._revision = ledger, ledger.folder, name, revision
        self._manifest = Manifest.from_json(revision.manifest, ledger.folder.url)
        self._entries = {shard.name: shard for shard in self._manifest.shards}
        self._waiting = {f"{layout.ASIDE}/{name}" for name in self._folder.names(layout.ASIDE)}

    def _is_unfinished(self) -> bool:
        self._ledger.check_fence()
        return self._folder.exists(self._name)

    def _remove(self, name: str) -> None:
        self._ledger.remove_fenced(name, self._is_unfinished)

    def _place_unit(self, receipt: Receipt) -> None:
        def is_wanted() -> bool:
            return self._is_unfinished() and self._ledger.receipt(receipt.unit) != receipt

        shards = (self._entries[shard.name] for shard in receipt.shards)
        moves: Moves = [move for shard in shards for move in files_put_aside(shard) if move[0] in self._waiting]
        if is_wanted():
            handover = Handover(self._folder, self._ledger.generation, f"{receipt.unit:06d}", is_wanted)
            with self._folder.temporary(receipt.model_dump_json().encode()) as proof:
                handover.deliver({layout.receipt_name(receipt.unit): proof}, after=moves)

    def _place_empty_caption(self) -> None:
        if entry := self._manifest.empty_caption:
            self._folder.move(layout.aside(layout.EMPTY_CAPTION, entry.sha256), layout.EMPTY_CAPTION)
        else:
            self._remove(layout.EMPTY_CAPTION)

    def _remove_what_is_left_over(self) -> None:
        revision = self._revision
        for shard in revision.emptied_shards:
            for name in layout.files_of(shard, self._manifest.groups):
                self._remove(name)
        for name in revision.unused_files:
            self._remove(f"{layout.ASIDE}/{name}")
        folders = [f"{layout.REVISING}/{name}" for name in revision.workspaces]
        for group in revision.dropped_groups:
            folders += f"{layout.COLUMNS}/{group}", f"{layout.INDEX}/{layout.COLUMNS}/{group}"
        for folder in folders:
            if self._is_unfinished():
                self._folder.remove(folder)

    def finish(self) -> None:
        clear_uploads(self._folder, before=self._ledger.generation)
        write_summary(self._ledger, self._manifest)
        if self._revision.rewrites_shards and (note := remove_energon_index(self._folder)):
            self._folder.patience.warn(note)
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(self._place_unit, self._revision.receipts))
        self._place_empty_caption()
        self._remove_what_is_left_over()
        self._remove(self._name)


def unfinished_revision(folder: Folder) -> tuple[str, int] | None:
    """Its file, and the generation of its plan. It usually takes one listing to see that there is none."""
    files = [name for name in folder.names(layout.REVISING) if name.endswith(".json")]
    plan = load_plan(folder) if files else None
    if plan and posixpath.basename(plan.revision) in files:
        return f"{layout.REVISING}/{posixpath.basename(plan.revision)}", plan.generation
    return None


def finish_revision(folder: Folder) -> None:
    """Whatever is about to change a dataset calls this first."""
    if not (found := unfinished_revision(folder)):
        return
    (name, generation), ledger = found, Ledger(folder)
    ledger.follow(generation)
    with ledger.fenced():
        if not (data := folder.read(name)):
            return
        try:
            revision = Revision.model_validate(json.loads(data))
        except ValueError:
            raise UsageError(f"{folder.url}/{name} is damaged; restore the dataset from a copy") from None
        _Finisher(ledger, name, revision).finish()
