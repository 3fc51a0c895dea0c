"""`--keep`, `--drop`, `--join` and `--where`: what can be decided from one sample alone."""

import dataclasses
import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from wdsprep.dataset.fields import Fields, StoredFields, parse_metadata
from wdsprep.dataset.identity import IDENTITY_FIELD, VIEW_IDENTITIES, Identity
from wdsprep.dataset.keys import name_of_url
from wdsprep.dataset.past import Line
from wdsprep.dataset.takedowns import IN_DROP_LIST, KNOWN_AS, Takedowns, any_file_named, name_digest
from wdsprep.errors import Rejected
from wdsprep.media.video.spec import VideoSpec
from wdsprep.remixing.decide import lists
from wdsprep.remixing.decide.facts import PICTURE, Facts, names_in, pictures_of
from wdsprep.remixing.decide.joining import JoinedTable
from wdsprep.remixing.request import Request
from wdsprep.sources.selection.filters import FilterSpec
from wdsprep.sources.selection.join import JoinSpec
from wdsprep.storage import Folder
from wdsprep.storage.addresses import is_url

Verdict = tuple[str, str]  # why a sample is dropped: a reason and a detail
TAKEN_DOWN = IN_DROP_LIST, "it was dropped from another dataset of the merge"
NO_HITS = np.empty((0, 2), np.int64)


def name_hashes(names: Iterable[str]) -> np.ndarray:
    """The `name_digest` of each."""
    data = bytearray()
    for name in names:
        data += name_digest(name)
    return np.frombuffer(data, "S16")


def places_among(known: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each value's place among the known ones, which are sorted, or -1."""
    if not len(known):
        return np.full(values.shape, -1)
    places = np.minimum(np.searchsorted(known, values), len(known) - 1)
    return np.where(known[places] == values, places, -1)


class NameList:
    """One list of samples to keep or to drop."""

    def __init__(self, flag: str, location: str) -> None:
        self.flag, self._files, self.drops = flag, lists.files_of(location), flag != "--keep"
        self.name, self.entries = self._files[0].name, 0
        self._entry_of_name, self._is_spelled = array("q"), array("b")
        digests = bytearray()
        hashes = name_hashes(self._names(digests))
        self.pictures = np.frombuffer(digests, PICTURE)  # those that it names by their files' hashes
        self._known, self._place_of_name = np.unique(hashes, return_inverse=True)
        is_spelled = np.zeros(len(self._known), bool)
        is_spelled[self._place_of_name[np.frombuffer(self._is_spelled, bool)]] = True
        self.digest = hashlib.sha256(self._known[is_spelled].tobytes()).hexdigest()[:16]

    def _names(self, digests: bytearray) -> Iterator[str]:
        """Each name's spellings.

        A file's hash also gives its identity, which is all that an anonymous sample has. A URL also gives its row's
        name, which is all that a list of skips has.
        """
        for entry in lists.read_entries(self._files):
            spelled = [text for name in entry for text in lists.spellings(name)]
            identities = [Identity.of_file(name) for name in entry if lists.is_hash(name)]
            digests += b"".join(identity.digest for identity in identities)
            derived = [*map(str, identities), *(name_of_url(name) for name in entry if is_url(name))]
            self._entry_of_name.extend([self.entries] * (len(spelled) + len(derived)))
            self._is_spelled.extend([True] * len(spelled) + [False] * len(derived))
            yield from (*spelled, *derived)
            self.entries += 1

    def find(self, hashes: np.ndarray) -> np.ndarray:
        return places_among(self._known, hashes)

    def entries_at(self, places: np.ndarray) -> np.ndarray:
        """A mask of the entries that have a name at one of these places, as `find` gives them."""
        is_there = np.zeros(self.entries, bool)
        is_there[np.frombuffer(self._entry_of_name, np.int64)[np.isin(self._place_of_name, places)]] = True
        return is_there

    def texts(self, chosen: np.ndarray) -> list[str]:
        """Of the entries that the mask marks. It reads the list again."""
        if not chosen.any():
            return []
        entries = zip(lists.read_entries(self._files), chosen, strict=True)
        return [" ".join(entry) for entry, is_chosen in entries if is_chosen]


class Hits(NamedTuple):
    """What one list names of some samples."""

    rows: np.ndarray  # of the samples that it names
    names: list[str]  # by which it does
    # A row for each match, with views' pictures too: the name's place in the list, and a number for the picture that it
    # has met. That is 0 if the name can mean only one picture, or if the picture is not known.
    found: np.ndarray


def _picture_met(name: str, line: Line) -> int:
    picture = line.get(IDENTITY_FIELD)
    if not picture and "reason" not in line:  # a sample with no hash goes by its other names
        picture = str(line["names"] or line["key"])
    if not picture or name == picture or lists.is_hash(name) or is_url(name):
        return 0
    if name in map(name_of_url, filter(is_url, line.get("names", ()))):
        return 0
    return xxhash.xxh3_64_intdigest(picture.encode("utf-8", "backslashreplace")) >> 1


def find_in_lists(name_lists: Sequence[NameList], lines: Sequence[Line]) -> Iterator[Hits]:
    """For each list, its hits among the samples of these lines. Only a takedown looks at the pictures of views."""
    own = list(map(names_in, lines))
    hidden = [(row, digest) for row, line in enumerate(lines) for digest in line.get(KNOWN_AS, ())]
    names = [name for some in own for name in some]
    hashes = np.concatenate([name_hashes(names), np.frombuffer(bytes.fromhex("".join(x for _, x in hidden)), "S16")])
    rows = np.append(np.repeat(np.arange(len(own)), list(map(len, own))), np.array([row for row, _ in hidden], int))
    names += [""] * len(hidden)
    of_views = name_hashes(picture for line in lines for picture in line.get(VIEW_IDENTITIES, {}).values())
    for name_list in name_lists:
        places = name_list.find(hashes)
        hits = np.flatnonzero(places >= 0).tolist()
        found = [(places[at], _picture_met(names[at], lines[rows[at]])) for at in hits]
        if name_list.drops:
            found += [(place, 0) for place in name_list.find(of_views).tolist() if place >= 0]
        yield Hits(rows[hits], [names[at] for at in hits], np.array(found, np.int64).reshape(-1, 2))


class Selector:
    def __init__(self, request: Request, folder: Folder, takedowns: Takedowns, video: VideoSpec | None) -> None:
        """`folder` takes the index of a joined table. `takedowns` are what a merge must not bring back."""
        self._takedowns = takedowns
        self.filter = FilterSpec(where=tuple(request.where))
        self.drop_lists = [NameList(request.drop_flag, location) for location in request.drop]
        self.lists = self.drop_lists + [NameList("--keep", location) for location in request.keep]
        self._keeps_only_listed = bool(request.keep)
        self.table = None
        if request.join:
            spec = JoinSpec(table=request.join, on=request.join_on or "url")
            self.table = JoinedTable(
                spec, [*self.filter.named_fields, *filter(None, [request.split_by])], folder, video
            )

    def fields_of(self, facts: Facts, stored: StoredFields) -> Fields:
        """Raises Rejected if the joined table has no row for the sample."""
        fields = stored.of(facts.key, facts.members)
        if self.table:
            return dataclasses.replace(fields, joined=self.table.cells(fields, facts.record.get("first_key", "")))
        return fields

    def _check_fields(self, facts: Facts, stored: StoredFields) -> Verdict | None:
        if not (self.table or self.filter.where):
            return None
        try:
            self.filter.check(self.fields_of(facts, stored))
        except Rejected as rejected:
            return rejected.reason, rejected.detail
        return None

    def _is_taken_down(self, facts: Facts) -> bool:
        record, takedowns = facts.record, self._takedowns
        names = [*pictures_of(facts.line), any_file_named("{source}/{source_key}".format(**record))]
        return any(map(takedowns.has, names)) or takedowns.has_row(record["url"], parse_metadata(record))

    def judge(self, samples: Sequence[Facts], stored: StoredFields) -> tuple[list[Verdict | None], list[np.ndarray]]:
        """Each sample's verdict, and the `found` of each list's hits."""
        to_drop, to_keep = dict[int, str](), dict[int, str]()
        all_hits = list(find_in_lists(self.lists, [facts.line for facts in samples]))
        for name_list, hits in zip(self.lists, all_hits, strict=True):
            for row, name in zip(hits.rows.tolist(), hits.names, strict=True):
                (to_drop if name_list.drops else to_keep).setdefault(row, name)

        verdicts: list[Verdict | None] = []
        for row, facts in enumerate(samples):
            if self._takedowns and self._is_taken_down(facts):
                verdicts.append(TAKEN_DOWN)
            elif row in to_drop:
                verdicts.append((IN_DROP_LIST, f"listed as {to_drop[row]}"))
            elif self._keeps_only_listed and row not in to_keep:
                verdicts.append(("not_in_keep_list", ""))
            else:
                verdicts.append(self._check_fields(facts, stored))
        return verdicts, [hits.found for hits in all_hits]
