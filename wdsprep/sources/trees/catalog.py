"""What folders and zips share: sorted images, with captions and labels from the files around them."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, BinaryIO, NamedTuple

from wdsprep.errors import UsageError
from wdsprep.records import Sample, Skip, picture_name
from wdsprep.sources import classes, members
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.finding import patterns
from wdsprep.sources.names import CAPTION_SUFFIXES, is_image, spelling
from wdsprep.sources.packing import packed_units
from wdsprep.sources.pairing import SampleFiles
from wdsprep.sources.remarks import MASKS, describe_remark
from wdsprep.sources.tables import metadata
from wdsprep.sources.tables.described import Described
from wdsprep.sources.trees.cutting import Cutter
from wdsprep.sources.trees.labels import LABELS, read_labels
from wdsprep.text import Decoder

_ABOUT_THE_DATA = (".md", ".json", ".yaml", ".yml", ".py", ".sh", ".txt", ".caption", ".parquet")
_TEXT_TABLES = (".csv", ".tsv", ".jsonl")
_MAY_HOLD_CAPTIONS = re.compile(r"(?!dataset(_infos?)?\.|state\.|\d+(_stats)?\.).*\.(json|parquet|xlsx)|captions\.txt")
_MOST_TABLES_TO_NAME = 3
_AFTER_ALL_NAMES = "\U0010ffff"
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


class Catalog:
    def __init__(
        self,
        source: str,
        names: Collection[str],
        open: Callable[[str], BinaryIO],
        context: Context,
        listing: Listing,
        folders: Sequence[str] = (),
    ) -> None:
        """`folders` are those that a table beside a zip may put before the paths inside it."""
        self._source, self._names, self._context, self._listing = source, sorted(names), context, listing
        self._described = Described(source, self._names, open, context, listing, folders)
        self._images, self._rows = self._described.images, self._described.rows
        metadata.settle_labels(self._rows.values(), source, listing)
        self._labels: dict[str, int] = {}
        self.has_list_of_labels = LABELS in names
        if self.has_list_of_labels and not context.spec.label:
            self._read_labels(open)
        if not context.spec.caption and self._described.has_sidecars(*CAPTION_SUFFIXES):
            listing.captions = True
        self._groups = self._without_other_files()

    def _read_labels(self, open: Callable[[str], BinaryIO]) -> None:
        with open(LABELS) as handle:
            labels = read_labels(handle, self._source, self._context)
        self._labels, self.has_list_of_labels = labels or {}, labels is not None
        if labels is None:
            self._described.unread(f"{self._source}/{LABELS}", 'it has no "labels": [[path, number], ...]')

    def _warn_of_unread_tables(self, others: Sequence[str]) -> None:
        has_captions = self._listing.captions or self._described.has_sidecars("json")
        tables = [name for name in others if name.lower().endswith(_TEXT_TABLES)]
        if not has_captions:
            tables += [name for name in others if _MAY_HOLD_CAPTIONS.fullmatch(metadata.base_name(name))]
        for name in tables[:_MOST_TABLES_TO_NAME]:
            self._described.unread(f"{self._source}/{name}")

    def _without_other_files(self) -> list[SampleFiles]:
        """Images, and captions that lack one. Any other file is no sample."""
        groups, others = [], []
        for group in self._described.groups:
            name = self._names[group.first]
            if not group.strays or name.lower().endswith((".txt", ".caption")):
                groups.append(group)
            if group.strays and not metadata.has_a_tables_name(name):
                others.append(name)
        self._warn_of_unread_tables(others)
        unused = [
            x for x in map(metadata.base_name, others) if "." in x and not x.endswith(_ABOUT_THE_DATA + _TEXT_TABLES)
        ]
        if unused and not self._context.spec.image:
            self._listing.warn(f"{self._source} also holds {patterns.summarize(unused)}, which are not read as images")
        if masks := [group.remarks[MASKS] for group in groups if group.remarks and MASKS in group.remarks]:
            self._listing.warn(describe_remark(MASKS, len(masks), f"{self._source}/{masks[0]}"))
        return groups

    def _rows_without_image(self) -> list[str]:
        """Also refuses a table or a list of labels that matches no image at all."""
        if not (self._rows or self._labels):
            return []
        paths = set(map(spelling, self._images))
        for what, listed in (("its metadata table", self._rows), (LABELS, self._labels)):
            if listed and paths.isdisjoint(listed):
                raise UsageError(
                    f"{self._source}: {what} names none of its images ({next(iter(listed))} against "
                    f"{next(iter(self._images), 'none')}); write the paths relative to the file that lists them"
                )
        stray = [path for path in self._labels if path not in paths]
        if stray:
            where = f"{self._source}/{LABELS}"
            self._listing.warn(f"{where} labels {len(stray):,} images that are not there, such as {stray[0]}")
        return [path for path in self._rows if path not in paths]

    def _origin_of_labels(self) -> str | None:
        """None if no file gives any."""
        suffix = self._context.spec.label or "cls"
        if self._labels:
            return LABELS
        if any(row.label is not None for row in self._rows.values()):
            return "the metadata table"
        return f".{suffix} files" if self._described.has_sidecars(suffix) else None

    def _settle_classes(self, class_folders: bool) -> classes.ClassOf | None:
        """The folders are the classes if nothing else gives labels, or if the recipe insists."""
        spec, listing, origin = self._context.spec, self._listing, self._origin_of_labels()
        has_splits, class_of = classes.are_splits(self._images, self._source, listing), None
        if spec.class_folders in ("always", "numbers"):
            listing.classes = []
        if spec.class_folders in ("always", "numbers") or (class_folders and not origin and not spec.label):
            class_of = classes.settle_classes(self._images, self._source, has_splits, self._context, listing)
        if class_of:
            origin = "the folders' names"
        if origin:
            listing.labels, listing.origins["labels"] = True, origin
        return class_of

    def _row(self, group: SampleFiles, describe: Describe, class_of: classes.ClassOf | None) -> tuple[Any, ...]:
        if group.problem:
            return Listed(group.key, group.problem), []
        name, row = self._names[group.first], self._described.row(group)
        label = row.label
        if class_of:
            label = class_of(name)
        elif self._labels:
            label = self._labels.get(spelling(name), label)
        pictures = list(map(picture_name, self._context.view_files))
        sidecars = {x: at for x, at in group.sidecars.items() if x in pictures or not is_image(self._names[at])}
        new = [x for x in map(picture_name, self._context.new_view_files) if x in sidecars]
        unversioned = {suffix: describe(self._names[sidecars.pop(suffix)]) for suffix in new}
        files = [describe(self._names[at]) for at in (group.first, *sidecars.values())]
        entry = Listed(group.key, None, [content for content, _ in files], list(sidecars), row.meta, row.caption, label)
        return entry, [place for _, place in files], group.has_namesake, unversioned

    def add_units(self, kind: str, describe: Describe, access: Callable[[str], Any], class_folders: bool) -> None:
        """`access` makes a unit's access from its packed rows."""
        groups, absent = self._groups, self._rows_without_image()
        class_of = self._settle_classes(class_folders)

        def row(number: int) -> tuple[Any, ...]:
            if number < len(groups):
                return self._row(groups[number], describe, class_of)
            return Listed(absent[number - len(groups)], ["no_image", "only the metadata table names it"]), []

        names = [self._names[group.first] for group in groups]
        names += [f"{_AFTER_ALL_NAMES}{number:09d}" for number in range(len(absent))]
        pieces = Cutter(names, row, self._context).pieces(self._source, self._listing)
        self._listing.units += packed_units(kind, self._source, pieces, row, access)


def to_sample(
    row: Any, read: Callable[[Any, Any], bytes], context: Context, decoder: Decoder, progress: float
) -> Sample | Skip:
    """`read` takes the two halves of what `describe` gave for a file."""
    entry, places = Listed(*row[0]), row[1]
    if entry.problem:
        reason, detail = entry.problem
        return Skip(entry.key, reason, detail)
    has_namesake, unversioned = row[2:]
    files, suffixes = [*zip(entry.files, places, strict=True), *unversioned.values()], [*entry.suffixes, *unversioned]
    group = SampleFiles(entry.key, 0, {suffix: at for at, suffix in enumerate(suffixes, 1)}, has_namesake=has_namesake)
    sample = members.to_sample(group, lambda at: read(*files[at]), context, decoder, progress, entry.label)
    if isinstance(sample, Skip):
        return sample
    return metadata.with_row(sample, metadata.Row(entry.meta, entry.caption), context)
