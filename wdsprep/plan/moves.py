"""Recognises a planned source under another name. It would be encoded twice otherwise.

Only a source that the call no longer names can have moved, and only to a name that the plan does not know.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path

from wdsprep.errors import SourceError, UsageError
from wdsprep.jobs.receipts import Receipt
from wdsprep.records import Basis, Unit
from wdsprep.sources import sketch_of
from wdsprep.sources.kinds import VOID
from wdsprep.storage.addresses import is_url
from wdsprep.storage.files import File


def is_gone(source: str) -> bool:
    """For a source that the call does not name. Of a command or a Hub file, that is the only sign."""
    if source.startswith(("pipe:", "hf://")):
        return True
    if not is_url(source):  # it may be a member of an archive
        return not (os.path.exists(source) or any(parent.is_file() for parent in Path(source).parents))
    try:
        File.at(source)
    except (SourceError, OSError) as error:
        return isinstance(error, FileNotFoundError) or getattr(error, "status", None) in (404, 410)
    return False


def _name(unit: Unit) -> str:
    return os.path.basename(unit.source)


def _extent(unit: Unit) -> Hashable:
    """What no move changes: a file's size, or a slice's number of samples."""
    return unit.kind, unit.version.text.partition(", ")[0]


def _is_same_file(old: Unit, new: Unit) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samefile(old.source, new.source)
    return False


def _sketch_in_its_old_place(unit: Unit) -> str:
    with contextlib.suppress(OSError):
        if unit.version.basis is Basis.LOCAL_TIME and (file := File.local(unit.source)).version == unit.version:
            return file.sketch()
    return ""


def _has_a_coarse_time(unit: Unit) -> bool:
    """Whole seconds, as archives and some servers keep them, are shared by many files."""
    return unit.version.text.endswith("000000000 ns")


class Moves:
    def __init__(self, planned: Sequence[Unit], listed: Sequence[Unit], receipts: Mapping[int, Receipt]) -> None:
        """`receipts` are those of the finished units."""
        planned = [unit for unit in planned if unit.kind != VOID]
        known, named = {unit.source for unit in planned}, {unit.source for unit in listed}
        self._unnamed = [unit for unit in planned if unit.source not in named]
        self._unknown = [unit for unit in listed if unit.source not in known]
        self._receipts = receipts
        self._begun = {unit.source for unit in self._unnamed if unit.index in receipts}
        self._sketches: dict[Unit, str] = {}
        self.planned_as: dict[str, str] = {}  # by the new name

    def find(self, updating: bool, warn: Callable[[str], None]) -> None:
        """The surest signs come first."""
        self._match(lambda unit: (unit.span, unit.version), lambda old, new: old.version.is_unique)
        extents = set(map(_extent, self._unnamed)) & set(map(_extent, self._unknown))

        def sketch(unit: Unit) -> str:
            return self._sketch(unit) if _extent(unit) in extents else ""

        self._match(lambda unit: sketch(unit) and (sketch(unit), _name(unit)), lambda old, new: True)
        self._match(sketch, lambda old, new: True)
        self._match(lambda unit: (_name(unit), unit.version), self._may_be_the_same_file)
        self._match(lambda unit: unit.version, self._was_renamed)
        self._match(lambda unit: (unit.kind, _name(unit)), self._takes_the_place_of)
        if not updating:  # or else the old name is dropped, and nothing counts twice
            self._match(lambda unit: unit.version, self._refuse_if_in_doubt)
        if self.planned_as:
            warn("{} is taken for {}, which the plan knows".format(*next(iter(self.planned_as.items()))))
        twins = {_name(unit): unit.source for unit in self._unnamed}
        for new in self._unknown:
            twin = twins.get(_name(new))
            if twin and not (updating and is_gone(twin)):
                warn(f"{new.source} is added as new data; if it is a copy of {twin}, it will count twice")
                break

    def _match(self, key: Callable[[Unit], Hashable], is_move: Callable[[Unit, Unit], bool]) -> None:
        """Pairs the sources that have units with equal keys, for which `is_move` holds. An empty key matches none."""
        candidates, taken = defaultdict(list), set[str]()
        for old in self._unnamed:
            if old.version and key(old):
                candidates[key(old)].append(old)
        for new in self._unknown:
            for old in candidates.get(key(new), ()):
                if new.source not in self.planned_as and old.source not in taken and is_move(old, new):
                    self.planned_as[new.source] = old.source
                    taken.add(old.source)
        self._unnamed = [unit for unit in self._unnamed if unit.source not in taken]
        self._unknown = [unit for unit in self._unknown if unit.source not in self.planned_as]

    def _sketch(self, unit: Unit) -> str:
        """Of a planned or a listed unit. Empty if it cannot be had."""
        if unit not in self._sketches:
            receipt = self._receipts.get(unit.index)
            self._sketches[unit] = (receipt and receipt.sketch) or sketch_of(unit) or _sketch_in_its_old_place(unit)
        return self._sketches[unit]

    def _can_be_compared(self, old: Unit, new: Unit) -> bool:
        return bool(self._sketch(old) and self._sketch(new))

    def _may_be_the_same_file(self, old: Unit, new: Unit) -> bool:
        """For two of one version, if no sketch tells them apart."""
        if self._can_be_compared(old, new):
            return False
        is_local = old.version.basis is Basis.LOCAL_TIME
        return not is_local or _is_same_file(old, new) or is_gone(old.source)

    def _was_renamed(self, old: Unit, new: Unit) -> bool:
        """A size and a time to the nanosecond are proof enough, unless another file has them too."""
        if old.version.basis is not Basis.LOCAL_TIME or not self._may_be_the_same_file(old, new):
            return False
        alike = {unit.source for unit in self._unnamed if unit.version == old.version}
        if not alike & self._begun:  # whichever it is, it has yet to be read
            return True
        return len(alike) == 1 and not _has_a_coarse_time(old)

    def _takes_the_place_of(self, old: Unit, new: Unit) -> bool:
        """A namesake with another version. If the old one was encoded, the new one then counts as changed."""
        if old.version.basis in (Basis.COMMAND, Basis.DIGEST) and old.source in self._begun:
            return False
        if old.source in self._begun and (_extent(old) != _extent(new) or self._can_be_compared(old, new)):
            return False
        return not old.source.startswith(("pipe:", "hf://")) and is_gone(old.source)

    def _refuse_if_in_doubt(self, old: Unit, new: Unit) -> bool:
        if old.version.basis is Basis.LOCAL_TIME and self._may_be_the_same_file(old, new):
            raise UsageError(
                f"{new.source} has the size and the time of {old.source}, which is gone, so it may be the same file. "
                "If so, give it its old name back. If not, `touch` it. Or add --update to replace the other by it"
            )
        return False
