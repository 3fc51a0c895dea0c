"""What folders and zips share: sorted images, with captions and labels from the files around them."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from wdsprep.errors import UsageError
from wdsprep.records import Sample, SampleFile, Skip, picture_name
from wdsprep.sources import classes
from wdsprep.sources.arranging import arrange, members
from wdsprep.sources.arranging.files import Files
from wdsprep.sources.arranging.pairing import SampleFiles, TableRow
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.finding import patterns
from wdsprep.sources.names import spelling
from wdsprep.sources.packing import packed_units
from wdsprep.sources.trees.beginnings import ROW_MARK
from wdsprep.sources.trees.cutting import Cutter
from wdsprep.sources.trees.labels import LABELS, read_labels, settle_labels
from wdsprep.text import Decoder

_AFTER_ALL_NAMES = "\U0010ffff"
_NO_ROW = TableRow("")
# For a file's name: what identifies its content, and what else is needed to read it.
Describe = Callable[[str], tuple[Any, Any]]


class Listed(NamedTuple):
    """All that identifies one sample's content. A unit's version is a digest of these, so their layout is fixed."""

    key: str
    problem: Sequence[str] | None
    files: Sequence[Any] = ()  # the image, then its sidecars
    suffixes: Sequence[str] = ()  # of the sidecars
    meta: str | None = None
    caption: str | None = None
    label: int | str | None = None


class _Rest(NamedTuple):
    """What else a worker needs to know of a sample. Most have none of it."""

    unversioned: dict[str, Any] = {}  # the files of views that are being added
    has_namesake: bool = False
    lacking: dict[str, Any] | None = None
    repeats: Any = None
    earlier_rows: int = 0  # that name the same picture


_NO_REST = _Rest()


class Catalog:
    def __init__(self, files: Files, context: Context, listing: Listing) -> None:
        files.takes_videos = context.takes_videos
        self._source, self._names, self._context, self._listing = files.source, files.names, context, listing
        arranged = arrange(files, context)
        # Pictures, and captions that lack one. Any other file is no sample.
        self._groups = [x for x in arranged.groups if not x.strays or self._is_a_lost_caption(x, arranged.tables)]
        if arranged.tables:  # they may have added files from outside
            self._groups.sort(key=lambda group: self._names[group.first])
        self._absent, self._images = arranged.absent, [self._names[x.first] for x in self._groups if not x.problem]
        if context.spec.image and not arranged.tables and all(group.strays for group in self._groups):
            raise UsageError(
                f"{self._source} holds no images that fit source.image, {context.spec.image}, and no table with such "
                f"a column; found {patterns.summarize(self._names)}"
            )
        self._rows = [group.row for group in self._groups if group.row] if arranged.tables else []
        if context.spec.classes not in ("always", "numbers"):
            settle_labels([*self._rows, *(x.row for x in self._absent if x.row)], self._source, listing)
        self._labels = self._listed_labels(files) if LABELS in files.names else None
        self._earlier_rows = list(_earlier_equals(group.key for group in self._groups)) if self._rows else []
        listing.captions |= bool(arranged.account.used["caption file"]) or any(row.caption for row in self._rows)
        listing.account = arranged.account

    def _is_a_lost_caption(self, group: SampleFiles, tables: Sequence[str]) -> bool:
        name = self._names[group.first]
        return name.lower().endswith((".txt", ".caption")) and name not in tables

    def _listed_labels(self, files: Files) -> dict[str, int] | None:
        if self._context.spec.label:
            return {}
        with files.open(LABELS) as handle:
            labels = read_labels(handle, self._source, self._context)
        paths = set(map(spelling, self._names if labels else ()))
        stray = [path for path in labels or () if path not in paths]
        if labels and len(stray) == len(labels):
            raise UsageError(
                f"{self._source}: {LABELS} names none of its images ({stray[0]} against "
                f"{next(iter(self._images), 'none')}); write the paths relative to the file that lists them"
            )
        if stray:
            where = f"{self._source}/{LABELS}"
            self._listing.warn(f"{where} labels {len(stray):,} images that are not there, such as {stray[0]}")
        return labels

    @property
    def has_list_of_labels(self) -> bool:
        return self._labels is not None

    def _origin_of_labels(self) -> str | None:
        """None if no file gives any."""
        suffix = self._context.spec.label or "cls"
        if self._labels:
            return LABELS
        if any(row.label is not None for row in self._rows):
            return "the metadata table"
        return f".{suffix} files" if any(suffix in group.sidecars for group in self._groups) else None

    def _settle_classes(self, class_folders: bool) -> classes.ClassOf | None:
        """The folders are the classes if nothing else gives labels, or if the recipe insists."""
        spec, listing, origin, class_of = self._context.spec, self._listing, self._origin_of_labels(), None
        is_by_folder = class_folders and not origin and not spec.label
        if spec.classes in ("always", "numbers") or is_by_folder:
            images = self._images if spec.samples == "pictures" else [x for x in self._images if x[:3] != "../"]
            class_of = classes.settle_classes(images, self._source, self._context, listing) if images else None
        if class_of:
            origin = "the folders' names"
        if origin:
            listing.labels, listing.origins["labels"] = True, origin
        return class_of

    def _row(self, number: int, describe: Describe, class_of: classes.ClassOf | None) -> tuple[Any, ...]:
        group = self._groups[number] if number < len(self._groups) else self._absent[number - len(self._groups)]
        if group.problem:
            return Listed(group.key, group.problem), []
        name, row, sidecars, unversioned = self._names[group.first], group.row or _NO_ROW, group.sidecars, {}
        label = row.label
        if class_of:
            label = None if name.startswith("../") else class_of(name)
        elif self._labels:
            label = self._labels.get(spelling(name), label)
        if sidecars:
            pictures = list(map(picture_name, self._context.view_files))
            sidecars = {
                x: at for x, at in sidecars.items() if x in pictures or not self._context.is_media(self._names[at])
            }
            new = [x for x in map(picture_name, self._listing.new_view_files) if x in sidecars]
            unversioned = {suffix: describe(self._names[sidecars.pop(suffix)]) for suffix in new}
        contents, places = zip(describe(name), *(describe(self._names[at]) for at in sidecars.values()), strict=True)
        entry = Listed(group.key, None, contents, list(sidecars), row.meta or None, row.caption, label)
        earlier_rows = self._earlier_rows[number] if self._rows else 0
        rest = unversioned, group.has_namesake, group.lacking, group.repeats, earlier_rows
        return (entry, places) if rest == _NO_REST else (entry, places, *rest)

    def add_units(self, kind: str, describe: Describe, access: Callable[[str], Any], class_folders: bool) -> None:
        """`access` makes a unit's access from its packed rows."""
        row = functools.partial(self._row, describe=describe, class_of=self._settle_classes(class_folders))
        names = [self._names[group.first] for group in self._groups]
        if self._rows:  # a unit begins at a name, so each row needs its own
            names = [
                f"{x}{ROW_MARK}{number:09d}" if number else x
                for x, number in zip(names, _earlier_equals(names), strict=True)
            ]
        names += [f"{_AFTER_ALL_NAMES}{number:09d}" for number in range(len(self._absent))]
        pieces = Cutter(names, row, self._context).pieces(self._source, self._listing)
        self._listing.units += packed_units(kind, self._source, pieces, row, access)


def _earlier_equals(names: Iterable[str]) -> Iterator[int]:
    seen = Counter[str]()
    for name in names:
        yield seen[name]
        seen[name] += 1


class UnitRows:
    """Makes samples of one unit's rows, in any order and from any thread."""

    def __init__(self, rows: list[Any], file: Callable[[Any, Any], SampleFile], find: Any, context: Context) -> None:
        """`file` takes the two halves of what `describe` gave for a file."""
        self.rows, self._file, self._find, self._context = rows, file, find, context
        self._decoder = Decoder(context.spec.encoding)
        self._in_earlier_units = {row[0][0]: _Rest(*row[2:]).earlier_rows for row in reversed(rows) if row[1]}

    def sample(self, number: int) -> Sample | Skip:
        row = self.rows[number]
        entry, places, rest = Listed(*row[0]), row[1], _Rest(*row[2:])
        if entry.problem:
            return Skip(entry.key, entry.problem[0], entry.problem[1])
        files = [*zip(entry.files, places, strict=True), *rest.unversioned.values()]
        sidecars = {suffix: at for at, suffix in enumerate([*entry.suffixes, *rest.unversioned], 1)}
        group = SampleFiles(entry.key, 0, sidecars, has_namesake=rest.has_namesake, lacking=rest.lacking)
        group.row, group.repeats = TableRow(entry.meta) if entry.meta else None, rest.repeats
        return members.to_sample(
            group,
            lambda at: self._file(*files[at]),
            self._context,
            self._decoder,
            progress=(number + 1) / len(self.rows),
            label=entry.label,
            occurrences=self._in_earlier_units[entry.key],
            find=self._find,
        )
