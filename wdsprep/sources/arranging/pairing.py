"""Pairs the files of a tar, a zip or a folder by their names. `companions.py` adds those that are named otherwise."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from wdsprep.sources.names import family, prefixes, split_suffix
from wdsprep.sources.spec import SourceSpec


@dataclass(slots=True)
class TableRow:
    meta: str  # its cells, as JSON
    caption: str | None = None  # this and the label are part of a unit's version
    label: Any = None
    split: str = ""  # that its column `split` names


@dataclass(slots=True)
class SampleFiles:
    """One sample's files, as positions in the list of names that it was made from."""

    key: str
    first: int  # the image, unless there is a problem
    sidecars: dict[str, int] = field(default_factory=dict)  # by suffix, or by `picture_name`
    problem: tuple[str, str] | None = None
    strays: tuple[int, ...] = ()  # with no image, all its files
    has_namesake: bool = False
    row: TableRow | None = None
    lacking: dict[str, tuple[str, str]] | None = None  # the views whose files its row names in vain, and why
    repeats: tuple[int, str] | None = None  # see repeats.py

    @property
    def folder(self) -> str:
        return self.key.rpartition("/")[0]

    def caption_file(self, spec: SourceSpec) -> int | None:
        """The position of the file beside the picture that may hold its caption."""
        if not self.sidecars:
            return None
        return next((self.sidecars[x] for x in (*spec.caption_files, "json") if x in self.sidecars), None)

    def has_caption_file(self, spec: SourceSpec) -> bool:
        return self.caption_file(spec) is not None


def _pair_family(names: Sequence[str], positions: list[int], mains: Container[int]) -> list[SampleFiles]:
    if len(positions) == 1 and positions[0] in mains:
        return [SampleFiles(names[positions[0]].rpartition(".")[0], positions[0])]
    images: list[SampleFiles] = []
    owners: dict[str, list[SampleFiles]] = defaultdict(list)
    others: dict[str, list[int]] = defaultdict(list)
    for position in positions:
        name = names[position]
        if position in mains:
            images.append(group := SampleFiles(name.rpartition(".")[0], position))
            owners[name].append(group)
            owners[group.key].append(group)
        else:
            others[name].append(position)

    def attach(groups: list[SampleFiles], suffix: str, copies: list[int]) -> None:
        # An archive can hold a name twice. Equal counts pair up in order; anything else would be a guess.
        repeats = len({names[group.first] for group in groups}) < len(groups)
        for number, group in enumerate(groups):
            if len(copies) == len(groups):
                group.sidecars.setdefault(suffix, copies[number])
            elif len(copies) == 1 and not repeats:
                group.sidecars.setdefault(suffix, copies[0])
            else:
                group.problem = "ambiguous_members", f"{len(groups)} images, {len(copies)} .{suffix}"

    unowned = []
    for name, copies in others.items():
        prefix = next(filter(owners.__contains__, prefixes(name)), None)
        if prefix:
            attach(owners[prefix], name[len(prefix) + 1 :].lower(), copies)
        else:
            unowned.append(name)
    if not unowned:
        return images
    heirs: dict[str, list[SampleFiles]] = defaultdict(list)  # `a.input.jpg` may have `a.txt`
    for group in images:
        for prefix in prefixes(group.key):
            heirs[prefix].append(group)
    orphans: dict[str, SampleFiles] = {}
    for name in sorted(unowned, key=len, reverse=True):
        stem, suffix = split_suffix(name)
        if stem in heirs:
            attach(heirs[stem], suffix.lower(), others[name])
        else:
            key = stem if images else family(name)
            orphan = orphans.setdefault(key, SampleFiles(key, others[name][0]))
            orphan.strays += tuple(others[name])
            if others[name][0] <= orphan.first:
                orphan.first, orphan.problem = others[name][0], ("no_image", name)
    return [*images, *orphans.values()]


def pair_by_name(names: Sequence[str], positions: Iterable[int], mains: Container[int]) -> list[SampleFiles]:
    """The samples that the files at these positions make. `mains` are those of the main pictures."""
    families: dict[str, list[int]] = defaultdict(list)
    for position in positions:
        families[family(names[position])].append(position)
    return [group for members in families.values() for group in _pair_family(names, members, mains)]
