"""What folders and zips share: sorted images, with captions and labels from the files around them."""

import dataclasses
import json
import posixpath
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from wdsprep.errors import UsageError
from wdsprep.records import Sample, Skip
from wdsprep.sources import fields, members, patterns
from wdsprep.sources.packing import packed_units
from wdsprep.sources.spec import Context, Listing
from wdsprep.sources.tables import read_table
from wdsprep.storage.compression import read_whole
from wdsprep.text import decode_text, parse_json, storable

_TABLES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
_FILE_COLUMNS = ("file_name", "filename", "image_file_name", "file", "path", "image")
_LABELS = "dataset.json"
_GAPS = ("", "na", "n/a", "#n/a", "nan", "null")
_ABOUT_THE_DATA = (".md", ".json", ".yaml", ".yml", ".py", ".sh", ".txt", ".caption", ".parquet")


class Entry(NamedTuple):
    """All that identifies one sample's content."""

    key: str
    problem: Sequence[str] | None
    files: Sequence[Any] = ()  # the image, then its sidecars
    suffixes: Sequence[str] = ()  # of the sidecars
    meta: str | None = None
    caption: str | None = None
    label: int | str | None = None


@dataclasses.dataclass(slots=True)
class _Row:
    """Of a metadata table."""

    meta: str | None = None
    caption: str | None = None
    label: Any = None


def _spelling(path: str) -> str:
    """Tables written on Windows use backslashes, and macOS takes the accents in file names apart."""
    return unicodedata.normalize("NFC", posixpath.normpath(path.strip().replace("\\", "/")))


def _top_folder(name: str) -> str:
    return storable(name.partition("/")[0]) if "/" in name else ""


@dataclasses.dataclass
class Catalog:
    source: str
    names: Collection[str]
    open: Callable[[str], BinaryIO]
    context: Context

    def _metadata(self, listing: Listing) -> dict[str, _Row]:
        spec, rows, repeated = self.context.spec, dict[str, _Row](), []
        for name in sorted(name for name in self.names if name.rpartition("/")[2].lower() in _TABLES):
            with self.open(name) as handle:
                table = read_table(handle, f"{self.source}/{name}", _FILE_COLUMNS, self.context.limits)
                key = table.column(None, _FILE_COLUMNS, "the header file_name") or ""
                caption = table.column(spec.caption, fields.CAPTION_NAMES) or spec.caption
                label = table.column(spec.label, ["label"]) or spec.label or "label"
                listing.captions |= caption in table.columns
                for row in table.rows():
                    path = _spelling(posixpath.join(posixpath.dirname(name), str(row.get(key) or "")))
                    text = fields.first_text(row, caption, fields.CAPTION_NAMES)
                    listing.captions |= text is not None
                    new = _Row(fields.as_json(row), text, fields.lookup(row, label))
                    repeated += [path] if rows.setdefault(path, new).meta != new.meta else []
        if repeated:
            listing.warn(f"{self.source}: its metadata table has several rows for {repeated[0]}; the first counts")
        self._settle_labels(rows.values(), listing)
        return rows

    def _settle_labels(self, rows: Collection[_Row], listing: Listing) -> None:
        """They are all numbers, or all names of classes. `none` is a gap among numbers, and a class among names."""
        for row in rows:
            text = "" if row.label is None else storable(str(row.label).strip())
            row.label = None if text.lower() in _GAPS else text
        values = {row.label for row in rows} - {None}
        present = {text for text in values if text.lower() != "none"}
        names = sorted(text for text in present if fields.whole_number(text) is None)
        if names and len(present) > 2 * len(names):  # ranking them all as names would renumber the rest
            raise UsageError(f"{self.source}: its metadata table has the label {names[0]} among numbers; make it one")
        if names:
            listing.classes += values
        for row in () if names else rows:
            row.label = fields.whole_number(row.label)

    def _groups(self, names: Sequence[str], listing: Listing) -> list[members.Group]:
        """Images, and captions that lack one. Any other file is no sample."""
        groups, unused = [], []
        for group in members.pair(names, self.context.spec.image):
            name = names[group.first].rpartition("/")[2].lower()
            if not group.problem or name.endswith((".txt", ".caption")) or group.sidecars:
                groups.append(group)
            elif "." in name and name not in _TABLES and not name.endswith(_ABOUT_THE_DATA):
                unused.append(name)
        if unused and not self.context.spec.image:
            listing.warn(f"{self.source} also holds {patterns.summarize(unused)}, which are not read as images")
        return groups

    def _listed_labels(self) -> dict[str, int]:
        if _LABELS not in self.names or self.context.spec.label:
            return {}
        where, limits = f"{self.source}/{_LABELS}", self.context.limits
        with self.open(_LABELS) as handle:
            data = read_whole(handle, where, limits)
        try:
            pairs = parse_json(decode_text(data), limits.json_depth)["labels"] or []
            labels = {_spelling(path): fields.whole_number(label) for path, label in pairs}
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UsageError(f'{where} must hold {{"labels": [[path, number], ...]}} or null ({error!r})') from None
        if bad := next((path for path, label in labels.items() if label is None), None):
            raise UsageError(f"{where}: the label of {bad} is not a whole number")
        return labels  # type: ignore[return-value]

    def add_units(
        self,
        kind: str,
        describe: Callable[[str], tuple[Any, Any]],
        access: Mapping[str, Any],
        class_folders: bool,
        listing: Listing,
    ) -> None:
        """`describe(name)` gives what identifies a file's content, and what else is needed to read it."""
        names = sorted(self.names)
        groups = self._groups(names, listing)
        images = [names[group.first] for group in groups if not group.problem]
        rows, labels = self._metadata(listing), self._listed_labels()
        spelled = set(map(_spelling, images)) if rows or labels else set()
        for what, listed in (("its metadata table", rows), (_LABELS, labels)):
            if listed and spelled.isdisjoint(listed):
                raise UsageError(
                    f"{self.source}: {what} names none of its images ({next(iter(listed))} against "
                    f"{next(iter(images), 'none')}); write the paths relative to the file that lists them"
                )
        if stray := [path for path in labels if path not in spelled]:
            listing.warn(f"{self.source}/{_LABELS} labels {len(stray):,} images that are not there, such as {stray[0]}")
        absent = [path for path in rows if path not in spelled]
        labelled = bool(labels) or any(row.label is not None for row in rows.values())
        folders = sorted(set(map(_top_folder, images)))
        by_folder = class_folders and not labelled and not self.context.spec.label and len(folders) > 1
        by_folder = by_folder and not any("cls" in group.sidecars for group in groups)
        if by_folder and "" in folders:
            listing.warn(f"{self.source} has images outside its class folders; they form class 0, with an empty name")
        listing.classes += folders if by_folder else []
        listing.labels |= labelled or by_folder or any((self.context.spec.label or "cls") in g.sidecars for g in groups)
        listing.captions |= not self.context.spec.caption and any(
            suffix in group.sidecars for group in groups for suffix in members.CAPTION_SUFFIXES
        )

        def row(number: int) -> tuple[Any, Any]:
            if number >= len(groups):
                return Entry(absent[number - len(groups)], ["no_image", "only the metadata table names it"]), []
            group = groups[number]
            if group.problem:
                return Entry(group.key, group.problem), []
            name = names[group.first]
            path = _spelling(name) if spelled else name
            told = rows.get(path) or _Row()
            label = _top_folder(name) if by_folder else labels.get(path, told.label)
            used = {s: at for s, at in group.sidecars.items() if not members.is_image(names[at])}
            files = [describe(names[at]) for at in (group.first, *used.values())]
            content = Entry(group.key, None, [file for file, _ in files], list(used), told.meta, told.caption, label)
            return content, [extra for _, extra in files]

        listing.units += packed_units(kind, self.source, len(groups) + len(absent), row, self.context.spec, access)


def to_sample(row: Any, read: Callable[[Any, Any], bytes], context: Context, progress: float) -> Sample | Skip:
    """`read` takes the two halves of what `describe` gave for a file."""
    (key, problem, files, suffixes, meta, caption, label), extras = Entry(*row[0]), row[1]
    if problem:
        return Skip(key, *problem)
    group = members.Group(key, 0, {suffix: at for at, suffix in enumerate(suffixes, 1)})
    sample = members.to_sample(group, lambda at: read(files[at], extras[at]), context, progress, label)
    if isinstance(sample, Skip) or meta is None:
        return sample
    merged = {**sample.fields, **json.loads(meta)}
    return dataclasses.replace(
        sample,
        caption=caption or sample.caption or caption,
        url=sample.url or fields.first_text(merged, context.spec.url, fields.URL_NAMES) or "",
        meta=fields.as_json(merged),
        fields=merged,
    )
