"""`--keep`, `--drop`, `--join` and `--where`: what can be decided from one sample alone."""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from wdsprep.errors import Rejected
from wdsprep.remixing.decide import lists
from wdsprep.remixing.decide.facts import Facts
from wdsprep.remixing.decide.joining import JOINED, JoinedTable
from wdsprep.remixing.request import Request
from wdsprep.sources.names import spelling
from wdsprep.sources.selection.filters import FilterSpec, parse_condition
from wdsprep.sources.selection.join import JoinSpec
from wdsprep.storage import Folder

IN_DROP_LIST = "in_drop_list"
Verdict = tuple[str, str]  # why a sample is dropped: a reason and a detail


def _hashes(names: Iterable[str]) -> np.ndarray:
    """They stand in for names, in 16 bytes each. That is too wide for two names ever to share one."""
    data = bytearray()
    for name in names:
        data += xxhash.xxh3_128_digest(name.encode("utf-8", "backslashreplace"))
    return np.frombuffer(data, "S16")


def _find(known: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Each name's place among the sorted hashes, or -1."""
    if not len(known):
        return np.full(len(names), -1)
    hashes = _hashes(names)
    places = np.minimum(np.searchsorted(known, hashes), len(known) - 1)
    return np.where(known[places] == hashes, places, -1)


class NameList:
    """One list of `--keep` or `--drop`."""

    def __init__(self, flag: str, location: str) -> None:
        self.flag, self._files = flag, lists.files_of(location)
        self.name, self.entries = self._files[0].name, 0
        self._entry_of_name = array("q")
        self._known, self._place_of_name = np.unique(_hashes(self._names()), return_inverse=True)
        self.digest = hashlib.sha256(self._known.tobytes()).hexdigest()[:16]

    def _names(self) -> Iterator[str]:
        for entry in lists.read_entries(self._files):
            for name in entry:
                for spelled in lists.spellings(name):
                    self._entry_of_name.append(self.entries)
                    yield spelled
            self.entries += 1

    def find(self, names: Sequence[str]) -> np.ndarray:
        return _find(self._known, names)

    def matches_per_entry(self, found: np.ndarray) -> np.ndarray:
        """`found` holds every place that `find` gave, for all samples."""
        per_name = np.bincount(found, minlength=len(self._known))[self._place_of_name]
        matches = np.zeros(self.entries, np.int64)
        np.maximum.at(matches, np.frombuffer(self._entry_of_name, np.int64), per_name)
        return matches

    def texts(self, chosen: np.ndarray) -> list[str]:
        """Of the entries that the mask marks. It reads the list again."""
        if not chosen.any():
            return []
        entries = zip(lists.read_entries(self._files), chosen, strict=True)
        return [" ".join(entry) for entry, is_chosen in entries if is_chosen]


def _list_names(facts: Facts, fields: dict[str, Any]) -> list[str]:
    """All by which a list may name the sample. img2dataset keeps the downloaded file's hash in the metadata."""
    hashes = facts.measures.get("sha256"), fields["meta"].get("sha256"), fields["meta"].get("md5")
    values, source_key = [facts.key, fields["url"], *hashes], facts.record["source_key"]
    if source_key:
        values += source_key, spelling(source_key), f"{facts.record['source']}/{source_key}"
    return list(dict.fromkeys(filter(None, map(lists.as_text, values))))


class Selection:
    def __init__(self, request: Request, folder: Folder, warn: Callable[[str], None]) -> None:
        """`folder` takes the index of a joined table."""
        self._filter = FilterSpec(where=tuple(request.where))
        self.lists = [NameList("--drop", location) for location in request.drop]
        self.lists += [NameList("--keep", location) for location in request.keep]
        self._keeps_only_listed = bool(request.keep)
        self.table = None
        if request.join:
            spec = JoinSpec(table=request.join, on=request.join_on or "url")
            self.table = JoinedTable(spec, [parse_condition(text).field for text in request.where], folder, warn)

    def _check_fields(self, facts: Facts, fields: dict[str, Any]) -> Verdict | None:
        try:
            if self.table:
                cells = self.table.cells(facts, fields)
                fields = facts.fields(cells) | {JOINED: cells}
            self._filter.check_fields(fields)
        except Rejected as rejected:
            return rejected.reason, rejected.detail
        return None

    def judge(self, samples: Sequence[Facts]) -> tuple[list[Verdict | None], list[np.ndarray]]:
        """Each sample's verdict, and for each list the places of the names that were found in it."""
        all_fields = [facts.fields() for facts in samples]
        owners, names = list[int](), list[str]()
        if self.lists:
            for row, (facts, fields) in enumerate(zip(samples, all_fields, strict=True)):
                own = _list_names(facts, fields)
                owners += [row] * len(own)
                names += own
        listed: dict[str, dict[int, str]] = {"--drop": {}, "--keep": {}}
        found = []
        for name_list in self.lists:
            places = name_list.find(names)
            found.append(places[places >= 0])
            for at in np.flatnonzero(places >= 0).tolist():
                listed[name_list.flag].setdefault(owners[at], names[at])

        verdicts: list[Verdict | None] = []
        for row, fields in enumerate(all_fields):
            if row in listed["--drop"]:
                verdicts.append((IN_DROP_LIST, f"listed as {listed['--drop'][row]}"))
            elif self._keeps_only_listed and row not in listed["--keep"]:
                verdicts.append(("not_in_keep_list", ""))
            else:
                verdicts.append(self._check_fields(samples[row], fields))
        return verdicts, found
