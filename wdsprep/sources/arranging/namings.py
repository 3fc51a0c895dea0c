"""What one table says of a source's files: which is each row's picture, and which are its views."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from wdsprep.dataset.fields import cell, field_in
from wdsprep.errors import Rejected, UsageError
from wdsprep.records import picture_name
from wdsprep.sources import fields, references
from wdsprep.sources.arranging import line_lists
from wdsprep.sources.arranging.files import Files, Way
from wdsprep.sources.arranging.pairing import SampleFiles, TableRow
from wdsprep.sources.arranging.tables import Misfit, PictureTable, text_in
from wdsprep.sources.base import Context
from wdsprep.sources.conventions import CAPTION_NAMES, split_in
from wdsprep.sources.names import is_media, spelling
from wdsprep.sources.roles import as_flags
from wdsprep.sources.span_doubts import SpanWatch
from wdsprep.sources.spec import SourceSpec
from wdsprep.sources.tables.table import Row
from wdsprep.sources.unread_videos import refuse_unexpected
from wdsprep.text import first_few

Place = int | tuple[str, str]  # a file's position, or why there is none: a skip's reason and detail


class Entry(NamedTuple):
    row: TableRow
    views: dict[str, Place]  # by `picture_name`


@dataclass
class Naming:
    table: str  # among the source's files, or the whole name of one beside it
    has_captions: bool
    columns: Sequence[str] = ()
    entries: dict[int, list[Entry]] = field(default_factory=lambda: defaultdict(list))  # by the main picture
    absent: list[SampleFiles] = field(default_factory=list)  # the rows whose pictures are not there
    others: set[int] = field(default_factory=set)  # the pictures that its other columns name
    further_lists: Sequence[str] = ()  # the files that give it columns; see line_lists.py
    doubt: UsageError | None = None  # to raise if the table is chosen

    @property
    def has_views(self) -> bool:
        return any(entry.views for entries in self.entries.values() for entry in entries)


def place_of(path: str, way: Way, reason: str) -> Place:
    try:
        at = way(path)
    except Rejected as rejected:
        return rejected.reason, rejected.detail
    return (reason, f"{path} is not there") if at is None else at


def _places(
    rows: Sequence[Row], reference: str, table: str, files: Files, reason: str, folder: str = ""
) -> list[Place | None]:
    """None for a row that gives no path."""
    paths = [references.path_of(reference, text_in(row)) for row in rows]
    way = files.way_for(list(filter(None, paths)), table, folder)
    return [place_of(path, way, reason) if path else None for path in paths]


def _table_row(cells: Row, spec: SourceSpec) -> TableRow:
    column = spec.caption or next(iter(fields.among(cells, CAPTION_NAMES)), None)
    caption = fields.first_text(cell(cells, column)) if column else None
    split = next((split_in(str(cells[name])) for name in fields.among(cells, ["split"])), None)
    return TableRow(fields.as_json(cells), caption, cell(cells, field_in(spec.label or "label")), split or "")


def _absent(row: TableRow, path: str, place: tuple[str, str] | None) -> SampleFiles:
    is_outside = place is not None and place[0] != "no_image"
    problem = place if is_outside else ("no_image", "only the metadata table names it")
    return SampleFiles(spelling(path), -1, problem=problem, row=row)


def read_naming(name: str, open: Callable[[], BinaryIO], files: Files, context: Context) -> Naming:
    with open() as handle:
        if line_lists.is_a_list_of_videos(name, context):
            table = PictureTable.of(line_lists.rows_of(name, files, context), files.whole_name(name), context)
        else:
            table = PictureTable.read(handle, files.whole_name(name), context)
        if not (main := table.main(context)):
            refuse_unexpected(table.first_texts(), context)
            raise UsageError(
                f"{table.name} has no column of pictures; it has {first_few(table.columns, 20)}. "
                "Call it file_name, or name it with --set source.image=COLUMN"
            )
        rows = list(table.rows())
    columns = list({column: None for row in rows for column in row}) if context.video and rows else table.columns
    naming, watch = Naming(name, table.has_captions(context), columns), SpanWatch(table.name, context)
    if line_lists.is_a_list_of_videos(name, context):
        naming.further_lists = list(line_lists.lists_beside(name, files.names, context).values())
    views = {file: _places(rows, file, name, files, "no_view") for file in context.view_files if table.has(file)}
    pattern = context.pattern(context.spec.image)
    for number, place in enumerate(_places(rows, main, name, files, "no_image", pattern.folder if pattern else "")):
        row = _table_row(rows[number], context.spec)
        if isinstance(place, int):
            own = {picture_name(file): x for file, places in views.items() if (x := places[number]) is not None}
            naming.entries[place].append(Entry(row, own))
            naming.doubt = naming.doubt or watch.doubt_at(files.names[place], rows[number])
        else:
            path = references.path_of(main, text_in(rows[number])) or ""
            naming.absent.append(_absent(row, posixpath.join(posixpath.dirname(name), path), place))
    if not naming.entries:  # a table of pictures may well say which video each was taken from
        refuse_unexpected(table.first_texts(), context)
    others = (_places(rows, column, name, files, "") for column in table.picture_columns if column != main)
    naming.others = {at for places in (*views.values(), *others) for at in places if isinstance(at, int)}
    return naming


def refuse_misfits(namings: Sequence[Naming], files: Files) -> None:
    """Raises UsageError if they have rows, and none of them names a file that is there."""
    absent = next((row for naming in namings for row in naming.absent), None)
    if not absent or any(naming.entries for naming in namings):
        return
    fix = "write the paths relative to the file that lists them"
    folder = os.path.normpath(os.path.join(files.folder, posixpath.dirname(absent.key)))
    if absent.problem and absent.problem[0] == "outside_source" and files.local and os.path.isdir(folder):
        fix = f"to let it name files elsewhere, add {as_flags([('source.folders', folder)])}"
    media = (name for name in files.names if is_media(name, files.takes_videos))
    table, example = files.whole_name(namings[0].table), next(media, "none")
    kind = Misfit if is_media(absent.key, files.takes_videos) else UsageError
    raise kind(f"{table} names none of its images ({absent.key} against {example}); {fix}")
