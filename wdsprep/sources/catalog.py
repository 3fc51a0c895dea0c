"""What folders and zips share: sorted images, with captions and labels from the files around them."""

import dataclasses
import json
import posixpath
import unicodedata
from collections.abc import Callable, Collection, Mapping
from typing import Any, BinaryIO

from wdsprep.errors import UsageError
from wdsprep.limits import exceeds
from wdsprep.records import Sample, Skip
from wdsprep.sources import fields, members
from wdsprep.sources.packing import packed_units
from wdsprep.sources.spec import Context, Listing
from wdsprep.sources.tables import read_table
from wdsprep.text import decode_text, parse_json, storable

_TABLES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
_FILE_COLUMNS = ("file_name", "filename", "image_file_name", "file", "path", "image")
_LABELS = "dataset.json"
_NO_LABEL = ("", "na", "n/a", "#n/a", "nan", "null", "none")


def _spelling(path: str) -> str:
    """Tables written on Windows use backslashes, and macOS takes the accents in file names apart."""
    return unicodedata.normalize("NFC", posixpath.normpath(path.strip().replace("\\", "/")))


def _whole_number(value: Any) -> int | None:
    try:
        return int(float(value)) if float(value).is_integer() else None
    except (TypeError, ValueError, OverflowError):
        return None


@dataclasses.dataclass
class Catalog:
    source: str
    names: Collection[str]
    open: Callable[[str], BinaryIO]
    context: Context

    def _metadata(self, listing: Listing) -> dict[str, list[Any]]:
        """By image: its row as JSON text, its caption and its label."""
        spec, rows = self.context.spec, dict[str, list[Any]]()
        for name in sorted(name for name in self.names if name.rpartition("/")[2].lower() in _TABLES):
            with self.open(name) as handle:
                table = read_table(handle, f"{self.source}/{name}", _FILE_COLUMNS, self.context.limits)
                key = table.column(None, _FILE_COLUMNS, "the header file_name") or ""
                caption = table.column(spec.caption, fields.CAPTION_NAMES)
                label = table.column(spec.label, ["label"])
                listing.captions |= caption is not None
                for row in table.rows():
                    path = _spelling(posixpath.join(posixpath.dirname(name), str(row.get(key) or "")))
                    text = fields.first_text(row, caption, ()) if caption else None
                    rows.setdefault(path, [fields.as_json(row), text, row.get(label) if label else None])
        texts = {path: storable(str(entry[2]).strip()) for path, entry in rows.items()}
        values = {text for text in texts.values() if text.lower() not in _NO_LABEL}
        names = sorted(text for text in values if _whole_number(text) is None)
        if names and len(values) > 2 * len(names):  # ranking them all as names would renumber the rest
            raise UsageError(f"{self.source}: its metadata table has the label {names[0]} among numbers; make it one")
        listing.classes += sorted(values) if names else []
        for path, text in texts.items():
            rows[path][2] = None if text not in values else text if names else _whole_number(text)
        return rows

    def _listed_labels(self) -> dict[str, int]:
        if _LABELS not in self.names:
            return {}
        where, limits = f"{self.source}/{_LABELS}", self.context.limits
        with self.open(_LABELS) as handle:
            if len(data := handle.read(limits.member_bytes + 1)) > limits.member_bytes:
                raise UsageError(exceeds(where, limits, "member_bytes"))
        try:
            pairs = parse_json(decode_text(data), limits.json_depth)["labels"] or []
            labels = {_spelling(path): _whole_number(label) for path, label in pairs}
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
        groups = [
            group
            for group in members.pair(names, self.context.spec.image)
            if not group.problem or names[group.first].lower().endswith((".txt", ".caption")) or group.sidecars
        ]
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
        labelled = bool(labels) or any(row[2] is not None for row in rows.values())
        folders = sorted({name.partition("/")[0] if "/" in name else "" for name in images})
        by_folder = class_folders and not labelled and len(folders) > 1
        by_folder = by_folder and not any("cls" in group.sidecars for group in groups)
        if by_folder and "" in folders:
            listing.warn(f"{self.source} has images outside its class folders; they form class 0, with an empty name")
        listing.classes += map(storable, folders) if by_folder else []
        listing.labels |= labelled or by_folder or any("cls" in group.sidecars for group in groups)
        listing.captions |= not self.context.spec.caption and any(
            suffix in group.sidecars for group in groups for suffix in members.CAPTION_SUFFIXES
        )

        def row(number: int) -> tuple[Any, Any]:
            if number >= len(groups):
                return [absent[number - len(groups)], ["no_image", "only the metadata table names it"]], []
            group = groups[number]
            if group.problem:
                return [group.key, group.problem], []
            name = names[group.first]
            path = _spelling(name) if spelled else name
            meta, caption, label = rows.get(path) or (None, None, None)
            label = storable(name.partition("/")[0] if "/" in name else "") if by_folder else labels.get(path, label)
            used = {s: at for s, at in group.sidecars.items() if not members.is_image(names[at])}
            files = [describe(names[at]) for at in (group.first, *used.values())]
            content = [group.key, None, [file for file, _ in files], list(used), meta, caption, label]
            return content, [extra for _, extra in files]

        listing.units += packed_units(kind, self.source, len(groups) + len(absent), row, self.context.spec, access)


def to_sample(row: Any, read: Callable[[Any, Any], bytes], context: Context, progress: float) -> Sample | Skip:
    """`read` takes the two halves of what `describe` gave for a file."""
    (key, problem, *rest), extras = row
    if problem:
        return Skip(key, *problem)
    files, suffixes, meta, caption, label = rest
    group = members.Group(key, 0, {suffix: at for at, suffix in enumerate(suffixes, 1)})
    sample = members.to_sample(group, lambda at: read(files[at], extras[at]), context, progress)
    if isinstance(sample, Skip) or (meta is None and label is None):
        return sample
    merged = {**sample.fields, **json.loads(meta or "{}")}
    return dataclasses.replace(
        sample,
        caption=caption or sample.caption or caption,
        label=sample.label if label is None else label,
        url=sample.url or fields.first_text(merged, context.spec.url, fields.URL_NAMES) or "",
        meta=fields.as_json(merged) if meta else sample.meta,
        fields=merged,
    )
