"""What folders and zips share: sorted images, with captions and labels from the files around them."""

import dataclasses
import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, BinaryIO, NamedTuple

from wdsprep.errors import UsageError
from wdsprep.records import Sample, Skip, as_captions
from wdsprep.sources import fields, members
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.finding import patterns
from wdsprep.sources.packing import packed_units
from wdsprep.sources.trees import metadata
from wdsprep.sources.trees.cutting import Cutter
from wdsprep.text import storable

_ABOUT_THE_DATA = (".md", ".json", ".yaml", ".yml", ".py", ".sh", ".txt", ".caption", ".parquet")
_AFTER_ALL_NAMES = "\U0010ffff"
# For a file's name: what identifies its content, and what else is needed to read it.
Describe = Callable[[str], tuple[Any, Any]]


class Entry(NamedTuple):
    """All that identifies one sample's content. A unit's version is a digest of these, so their layout is fixed."""

    key: str
    problem: Sequence[str] | None
    files: Sequence[Any] = ()  # the image, then its sidecars
    suffixes: Sequence[str] = ()  # of the sidecars
    meta: str | None = None
    caption: str | None = None
    label: int | str | None = None


def _top_folder(name: str) -> str:
    folder, slash, _ = name.partition("/")
    return storable(folder) if slash else ""


class Catalog:
    def __init__(
        self, source: str, names: Collection[str], open: Callable[[str], BinaryIO], context: Context, listing: Listing
    ) -> None:
        self._source, self._names, self._context, self._listing = source, sorted(names), context, listing
        self._groups = self._pair_files()
        self._images = [self._names[group.first] for group in self._groups if not group.problem]

        self._rows: dict[str, metadata.Row] = {}
        for name in self._names:
            if name.rpartition("/")[2].lower() in metadata.TABLES:
                with open(name) as handle:
                    metadata.add_rows(self._rows, handle, source, name, context, listing)
        metadata.settle_labels(self._rows.values(), source, listing)
        self._labels: dict[str, int] = {}
        if metadata.LABELS in names and not context.spec.label:
            with open(metadata.LABELS) as handle:
                self._labels = metadata.read_labels(handle, source, context)

    def _pair_files(self) -> list[members.Group]:
        """Images, and captions that lack one. Any other file is no sample."""
        groups, unused = [], []
        for group in members.pair(self._names, self._context.spec.image):
            name = self._names[group.first].rpartition("/")[2].lower()
            if not group.problem or name.endswith((".txt", ".caption")) or group.sidecars:
                groups.append(group)
            elif "." in name and name not in metadata.TABLES and not name.endswith(_ABOUT_THE_DATA):
                unused.append(name)
        if unused and not self._context.spec.image:
            self._listing.warn(f"{self._source} also holds {patterns.summarize(unused)}, which are not read as images")
        return groups

    def _rows_without_image(self) -> list[str]:
        """Also refuses a table or a list of labels that matches no image at all."""
        if not (self._rows or self._labels):
            return []
        paths = set(map(metadata.spelling, self._images))
        for what, listed in (("its metadata table", self._rows), (metadata.LABELS, self._labels)):
            if listed and paths.isdisjoint(listed):
                raise UsageError(
                    f"{self._source}: {what} names none of its images ({next(iter(listed))} against "
                    f"{next(iter(self._images), 'none')}); write the paths relative to the file that lists them"
                )
        stray = [path for path in self._labels if path not in paths]
        if stray:
            where = f"{self._source}/{metadata.LABELS}"
            self._listing.warn(f"{where} labels {len(stray):,} images that are not there, such as {stray[0]}")
        return [path for path in self._rows if path not in paths]

    def _has_sidecars(self, *suffixes: str) -> bool:
        return any(suffix in group.sidecars for group in self._groups for suffix in suffixes)

    def _settle_classes(self, class_folders: bool) -> bool:
        """Whether the top-level folders are the classes. They are if nothing else gives labels."""
        spec, listing = self._context.spec, self._listing
        has_listed_labels = bool(self._labels) or any(row.label is not None for row in self._rows.values())
        has_labels = has_listed_labels or self._has_sidecars(spec.label or "cls")
        folders = sorted(set(map(_top_folder, self._images)))
        by_folder = class_folders and len(folders) > 1 and not has_labels and not spec.label
        listing.labels |= has_labels or by_folder
        if by_folder:
            listing.classes += folders
        if by_folder and "" in folders:
            listing.warn(f"{self._source} has images outside its class folders; they form class 0, with an empty name")
        return by_folder

    def _row(self, group: members.Group, describe: Describe, by_folder: bool) -> tuple[Entry, list[Any]]:
        if group.problem:
            return Entry(group.key, group.problem), []
        name = self._names[group.first]
        row, label = metadata.Row(), None
        if self._rows or self._labels:
            path = metadata.spelling(name)
            row = self._rows.get(path, row)
            label = self._labels.get(path, row.label)
        if by_folder:
            label = _top_folder(name)
        sidecars = {suffix: at for suffix, at in group.sidecars.items() if not members.is_image(self._names[at])}
        files = [describe(self._names[at]) for at in (group.first, *sidecars.values())]
        entry = Entry(group.key, None, [content for content, _ in files], list(sidecars), row.meta, row.caption, label)
        return entry, [place for _, place in files]

    def add_units(self, kind: str, describe: Describe, access: Callable[[str], Any], class_folders: bool) -> None:
        """`access` makes a unit's access from its packed rows."""
        groups, absent, spec = self._groups, self._rows_without_image(), self._context.spec
        by_folder = self._settle_classes(class_folders)
        self._listing.captions |= not spec.caption and self._has_sidecars(*members.CAPTION_SUFFIXES)

        def row(number: int) -> tuple[Entry, list[Any]]:
            if number < len(groups):
                return self._row(groups[number], describe, by_folder)
            return Entry(absent[number - len(groups)], ["no_image", "only the metadata table names it"]), []

        names = [self._names[group.first] for group in groups]
        names += [f"{_AFTER_ALL_NAMES}{number:09d}" for number in range(len(absent))]
        pieces = Cutter(names, row, self._context).pieces(self._source, self._listing)
        self._listing.units += packed_units(kind, self._source, pieces, row, access)


def to_sample(row: Any, read: Callable[[Any, Any], bytes], context: Context, progress: float) -> Sample | Skip:
    """`read` takes the two halves of what `describe` gave for a file."""
    entry, places = Entry(*row[0]), row[1]
    if entry.problem:
        return Skip(entry.key, *entry.problem)
    group = members.Group(entry.key, 0, {suffix: at for at, suffix in enumerate(entry.suffixes, 1)})
    sample = members.to_sample(group, lambda at: read(entry.files[at], places[at]), context, progress, entry.label)
    if isinstance(sample, Skip) or entry.meta is None:
        return sample
    merged = {**sample.fields, **json.loads(entry.meta)}
    captions = sample.captions
    if entry.caption or not sample.caption():
        captions = as_captions(entry.caption)
    return dataclasses.replace(
        sample,
        captions=captions,
        url=sample.url or fields.first_text(merged, context.spec.url, fields.URL_NAMES) or "",
        meta=fields.as_json(merged),
        fields=merged,
    )
