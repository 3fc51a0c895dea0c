"""Puts a batch together again that came in parts, since its samples differed in what could be reused."""

import dataclasses
from collections import Counter

from wdsprep.dataset.codecs.arrays import as_members
from wdsprep.encoders.base import Arrays
from wdsprep.records import Batch


def _joined(parts: list[Batch]) -> Batch:
    filled = [part for part in parts if part.keys]
    places = [(part, row) for part in filled for row in range(len(part.keys))]
    places.sort(key=lambda place: place[0].part.positions[place[1]])
    names = {name for part in filled for name in part.members}
    shared = [name for name in names if all(name in part.members for part in filled)]
    return dataclasses.replace(
        parts[-1],
        size=(filled or parts)[0].size,
        keys=[part.keys[row] for part, row in places],
        members={name: [part.members[name][row] for part, row in places] for name in shared},
        skips=[skip for part in parts for skip in part.skips],
        notes=sum((Counter(part.notes) for part in parts), Counter[str]()),
    )


class Parts:
    """Takes one unit's batches in their order."""

    def __init__(self) -> None:
        self._waiting: list[Batch] = []

    def whole(self, batch: Batch, arrays: Arrays) -> tuple[Batch, Arrays] | None:
        """None until the last part has come. A reused member stands, even if its model has given it once more."""
        if not (self._waiting or batch.part.is_continued or batch.part.spared):
            return batch, arrays
        self._waiting.append(dataclasses.replace(batch, members=as_members(arrays) | batch.members))
        if batch.part.is_continued:
            return None
        parts, self._waiting = self._waiting, []
        return _joined(parts), {}
