"""The tables that describe the images of a folder, a zip or a tar."""

import dataclasses
import json
import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from wdsprep.errors import UsageError
from wdsprep.records import Sample, as_captions
from wdsprep.sources import fields
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.names import spelling, without_image_suffix
from wdsprep.sources.tables.table import read_table
from wdsprep.text import Decoder, storable

TABLES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")  # the `datasets` library's names
# Other tools use these for other things too. So one is read only if there are no captions, and only if it fits.
LIKELY_TABLES = ("metadata.json", *(f"captions.{suffix}" for suffix in ("csv", "tsv", "jsonl", "json", "parquet")))


@dataclass(slots=True)
class Row:
    """What a table says of one image."""

    meta: str | None = None
    caption: str | None = None
    label: Any = None


def base_name(path: str) -> str:
    return path.rpartition("/")[2].lower()


def has_a_tables_name(path: str) -> bool:
    return base_name(path) in (*TABLES, *LIKELY_TABLES)


def _with_another_caption(row: Row, column: str, caption: str | None) -> Row:
    cells = json.loads(row.meta or "{}")
    earlier = cells[column] if isinstance(cells.get(column), list) else [cells.get(column)]
    return dataclasses.replace(row, meta=fields.as_json(cells | {column: [*earlier, caption]}))


def add_rows(
    rows: dict[str, Row], handle: BinaryIO, source: str, name: str, context: Context, listing: Listing
) -> None:
    """Adds the rows of the table `name`, by the paths of their images."""
    spec, repeated, decoder = context.spec, [], Decoder(context.spec.encoding)
    table = read_table(handle, f"{source}/{name}", fields.FILE_NAMES, context.limits, decoder)
    file_column = table.column(None, fields.FILE_NAMES, "the header file_name") or ""
    caption_column = table.column(spec.caption, fields.CAPTION_NAMES) or spec.caption
    label_column = table.column(spec.label, ["label"]) or spec.label or "label"
    has_captions = caption_column in table.columns
    for cells in table.rows():
        path = spelling(posixpath.join(posixpath.dirname(name), str(cells.get(file_column) or "")))
        caption = fields.first_text(cells, caption_column, fields.CAPTION_NAMES)
        has_captions |= caption is not None
        row = Row(fields.as_json(cells), caption, fields.lookup(cells, label_column))
        if rows.setdefault(path, row).meta == row.meta:
            continue
        if isinstance(spec.captions, int) and caption_column:  # such a table has a row for each caption
            rows[path] = _with_another_caption(rows[path], caption_column, caption)
        else:
            repeated.append(path)
    if has_captions:
        listing.captions, listing.origins["captions"] = True, f"the column {caption_column} of {name}"
    if repeated:
        listing.warn(
            f"{source}: its metadata table has several rows for {repeated[0]}; the first counts. "
            "To take several captions, add --set source.captions=N"
        )


def _ways_to_name(image: str, folders: Sequence[str], is_unique: Callable[[str], bool]) -> Iterator[str]:
    for path in (image, *(f"{folder}/{image}" for folder in folders)):
        yield from (path, without_image_suffix(path))
    name = image.rpartition("/")[2]
    yield from filter(is_unique, (name, without_image_suffix(name)))


def fitted(rows: dict[str, Row], images: Iterable[str], folders: Sequence[str] = ()) -> dict[str, Row]:
    """By the images' own paths, for a table that may leave out their suffix or folder, or add one of `folders`."""
    paths = list(map(spelling, images))
    names = [path.rpartition("/")[2] for path in paths]
    uses = Counter([*names, *map(without_image_suffix, names)])
    found = {}
    for path in paths:
        ways = _ways_to_name(path, folders, lambda name: uses[name] == 1)
        if way := next(filter(rows.__contains__, ways), None):
            found[path] = dataclasses.replace(rows[way])
    return found


def with_row(sample: Sample, row: Row, context: Context) -> Sample:
    """The table's caption and fields stand before those of the files beside the image."""
    if row.meta is None:
        return sample
    merged = {**sample.fields, **json.loads(row.meta)}
    if row.caption or not sample.caption():
        texts = sample.texts if context.spec.caption_names else {}
        sample = dataclasses.replace(sample, captions=as_captions(row.caption), texts=texts)
    url = sample.url or fields.first_text(merged, context.spec.url, fields.URL_NAMES) or ""
    return dataclasses.replace(sample, url=url, meta=fields.as_json(merged), fields=merged)


def pictures_named_by(row: Row, image: str, context: Context) -> Iterator[tuple[str, str]]:
    """For each view whose `file` is a column of the row: that `file`, and the path in the cell."""
    cells = json.loads(row.meta or "{}")
    own = spelling(fields.first_text(cells, None, fields.FILE_NAMES) or "")
    tables_folder = spelling(image).removesuffix(own) if spelling(image).endswith(own) else ""
    for file in context.view_files:
        for column in (file, f"{file}_file_name"):  # the `datasets` library's way to name a second image
            if path := fields.first_text(cells, fields.spelled_as_in(cells, column), ()):
                yield file, spelling(tables_folder + path)


def _label_text(value: Any) -> str | None:
    if value is None or str(value).strip().lower() in fields.GAPS:
        return None
    return storable(str(value).strip())


def settle_labels(rows: Collection[Row], source: str, listing: Listing) -> None:
    """Makes the labels all numbers, or all names of classes. `none` is a gap among numbers, and a class among names."""
    for row in rows:
        row.label = _label_text(row.label)
    values = {row.label for row in rows} - {None}
    present = {text for text in values if text.lower() != "none"}
    names = sorted(text for text in present if fields.whole_number(text) is None)
    if not names:
        for row in rows:
            row.label = fields.whole_number(row.label)
    elif len(present) > 2 * len(names):  # ranking them all as names would renumber the rest
        raise UsageError(f"{source}: its metadata table has the label {names[0]} among numbers; make it one")
    else:
        listing.classes += values
