"""Gives files their final names, without relying on a lock: an object store has none, and `flock` may stop at its host.

A job may freeze at any step, and a request may arrive long after it was sent. So a final name is never written to
directly:

1. The files are uploaded under names of their own, in a directory of the job's plan.
2. A conditional write decides whose uploads count.
3. Whoever finds that decision moves the winner's uploads into place, with the receipt last.

To stop a job that is past its last check, it is enough to delete its uploads: a late move then finds nothing to move.
A move cannot tell a deleted upload from one that another job has moved, so the receipt is always deleted first.
"""

import json
import posixpath
import uuid
from collections.abc import Callable, Mapping, Sequence

from wdsprep.dataset import layout
from wdsprep.errors import OutputError, Overtaken
from wdsprep.storage import Folder
from wdsprep.storage.output.temporary import Temporary

Moves = list[list[str]]  # pairs of a present and a final name. The last file vouches for the others.


def _directory(generation: int) -> str:
    return f"{layout.UPLOADS}/{generation:06d}"


def _upload_name(name: str) -> str:
    """A shard and its part of each group have the same base name."""
    folder, base = posixpath.split(name)
    return f"{posixpath.basename(folder)}-{base}" if layout.COLUMNS in folder.split("/") else base


class Handover:
    """The way of some files to their final names. `is_wanted` tells whether they are still missing there."""

    def __init__(self, folder: Folder, generation: int, subject: str, is_wanted: Callable[[], bool]) -> None:
        self._folder, self._directory, self._is_wanted = folder, _directory(generation), is_wanted
        self._decision = f"{self._directory}/{subject}.decision"

    def deliver(self, files: Mapping[str, Temporary], after: Sequence[list[str]] = ()) -> None:
        """`files` are by final name. They follow the moves in `after`, of files that are in the folder already."""
        token = uuid.uuid4().hex
        moves = [[f"{self._directory}/{token}/{_upload_name(name)}", name] for name in files]
        try:
            for upload, name in moves:
                self._folder.publish(files[name], upload)
            self.move([*after, *moves])
        except FileNotFoundError:  # a job that has finished the dataset has aborted the upload
            if self._is_wanted():
                raise
        except Overtaken:
            self._withdraw(moves)
            raise

    def _move_all(self, moves: Moves) -> None:
        for present, final in moves:
            self._folder.move(present, final)

    def move(self, moves: Moves) -> None:
        """Moves files that are in the folder already, unless another job's for the same subject are decided first."""
        proposal = json.dumps({"moves": moves, "token": uuid.uuid4().hex}).encode()
        while True:
            self._folder.create(self._decision, proposal)
            decision = self._folder.read(self._decision)
            if decision:
                self._carry_out(decision)
            if not self._is_wanted():
                break
            if decision == proposal:
                raise OutputError(f"another job has removed {self._folder.url}/{moves[-1][0]} before it was in place")
        if decision != proposal:
            self._withdraw(moves)

    def _carry_out(self, decision: bytes) -> None:
        moves = json.loads(decision)["moves"]
        try:
            if self._is_wanted():
                self._move_all(moves)
            else:
                self._withdraw(moves)
        except Overtaken:
            self._withdraw(moves)
            self._close(decision)
            raise
        self._close(decision)

    def _close(self, decision: bytes) -> None:
        self._folder.remove_if(self._decision, lambda: self._folder.read(self._decision) == decision)

    def _withdraw(self, moves: Moves) -> None:
        for present, _ in reversed(moves):
            if present.startswith(layout.UPLOADS):  # a staged unit is the ledger's to remove
                self._folder.remove(present)


def clear_uploads(folder: Folder, before: int) -> None:
    """Deletes the uploads of all plans before that generation, so that their jobs can no longer move them."""
    for generation in sorted(int(name) for name in folder.names(layout.UPLOADS) if name.isdigit()):
        if generation >= before:
            return
        directory = _directory(generation)
        for token in folder.names(directory):
            if token.endswith(".decision"):
                continue
            for name in folder.names(f"{directory}/{token}"):
                if name.endswith(".json"):
                    folder.remove(f"{directory}/{token}/{name}")
        folder.remove(directory)


def abort_unfinished_uploads(folder: Folder, before: int) -> None:
    """A kill leaves the parts of a large upload behind."""

    def is_abandoned(name: str) -> bool:
        if name.startswith(f"{layout.UPLOADS}/"):
            return name < _directory(before)
        return layout.is_output_name(name) or name.startswith(f"{layout.STAGED}/")

    folder.abort_uploads(is_abandoned)
