"""`--keep`, `--drop`, `--join` and `--where`: what can be decided from one sample alone."""

import dataclasses
import hashlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import xxhash

from wdsprep.dataset.fields import StoredFields
from wdsprep.dataset.identity import Identity
from wdsprep.dataset.past import Line
from wdsprep.errors import Rejected
from wdsprep.remixing.decide import lists
from wdsprep.remixing.decide.facts import Facts, names_in
from wdsprep.remixing.decide.joining import JoinedTable
from wdsprep.remixing.request import Request
from wdsprep.sources.selection.filters import FilterSpec
from wdsprep.sources.selection.join import JoinSpec
from wdsprep.storage import Folder

IN_DROP_LIST = "in_drop_list"
Verdict = tuple[str, str]  # why a sample is dropped: a reason and a detail


def name_hashes(names: Iterable[str]) -> np.ndarray:
    """They stand in for names, in 16 bytes each. That is too wide for two names ever to share one."""
    data = bytearray()
    for name in names:
        data += xxhash.xxh3_128_digest(name.encode("utf-8", "backslashreplace"))
    return np.frombuffer(data, "S16")


def _find(known: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Each name's place among the sorted hashes, or -1."""
    if not len(known):
        return np.full(len(names), -1)
    hashes = name_hashes(names)
    places = np.minimum(np.searchsorted(known, hashes), len(known) - 1)
    return np.where(known[places] == hashes, places, -1)


class NameList:
    """One list of `--keep` or `--drop`."""

    def __init__(self, flag: str, location: str) -> None:
        self.flag, self._files = flag, lists.files_of(location)
        self.name, self.entries = self._files[0].name, 0
        self._entry_of_name, self._is_spelled = array("q"), array("b")
        hashes = name_hashes(self._names())
        self._known, self._place_of_name = np.unique(hashes, return_inverse=True)
        is_spelled = np.zeros(len(self._known), bool)
        is_spelled[self._place_of_name[np.frombuffer(self._is_spelled, bool)]] = True
        self.digest = hashlib.sha256(self._known[is_spelled].tobytes()).hexdigest()[:16]

    def _names(self) -> Iterator[str]:
        """Each name's spellings. A file's hash also gives its identity, which is all that an anonymous sample has."""
        for entry in lists.read_entries(self._files):
            spelled = [text for name in entry for text in lists.spellings(name)]
            identities = [str(Identity.of_file(name)) for name in entry if lists.is_hash(name)]
            self._entry_of_name.extend([self.entries] * (len(spelled) + len(identities)))
            self._is_spelled.extend([True] * len(spelled) + [False] * len(identities))
            yield from spelled + identities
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


def find_in_lists(
    name_lists: Sequence[NameList], lines: Sequence[Line]
) -> Iterator[tuple[np.ndarray, list[str], np.ndarray]]:
    """For each list, its hits among the samples of these lines: their rows, the names, and their places in the list."""
    own = list(map(names_in, lines))
    rows, names = np.repeat(np.arange(len(own)), list(map(len, own))), [name for some in own for name in some]
    for name_list in name_lists:
        places = name_list.find(names)
        hits = np.flatnonzero(places >= 0)
        yield rows[hits], [names[at] for at in hits.tolist()], places[hits]


class Selector:
    def __init__(self, request: Request, folder: Folder, warn: Callable[[str], None]) -> None:
        """`folder` takes the index of a joined table."""
        self.filter = FilterSpec(where=tuple(request.where))
        self.drop_lists = [NameList("--drop", location) for location in request.drop]
        self.lists = self.drop_lists + [NameList("--keep", location) for location in request.keep]
        self._keeps_only_listed = bool(request.keep)
        self.table = None
        if request.join:
            spec = JoinSpec(table=request.join, on=request.join_on or "url")
            self.table = JoinedTable(spec, self.filter.named_fields, folder, warn)

    def _check_fields(self, facts: Facts, stored: StoredFields) -> Verdict | None:
        if not (self.table or self.filter.where):
            return None
        fields = stored.of(facts.key, facts.members)
        try:
            if self.table:
                fields = dataclasses.replace(fields, joined=self.table.cells(fields, facts.record.get("first_key", "")))
            self.filter.check(fields)
        except Rejected as rejected:
            return rejected.reason, rejected.detail
        return None

    def judge(self, samples: Sequence[Facts], stored: StoredFields) -> tuple[list[Verdict | None], list[np.ndarray]]:
        """Each sample's verdict, and for each list the places of the names that were found in it."""
        listed: dict[str, dict[int, str]] = {"--drop": {}, "--keep": {}}
        found, hits = [], find_in_lists(self.lists, [facts.line for facts in samples])
        for name_list, (rows, names, places) in zip(self.lists, hits, strict=False):
            found.append(places)
            for row, name in zip(rows.tolist(), names, strict=True):
                listed[name_list.flag].setdefault(row, name)

        verdicts: list[Verdict | None] = []
        for row, facts in enumerate(samples):
            if row in listed["--drop"]:
                verdicts.append((IN_DROP_LIST, f"listed as {listed['--drop'][row]}"))
            elif self._keeps_only_listed and row not in listed["--keep"]:
                verdicts.append(("not_in_keep_list", ""))
            else:
                verdicts.append(self._check_fields(facts, stored))
        return verdicts, found
