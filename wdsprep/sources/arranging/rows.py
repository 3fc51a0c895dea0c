"""If a table names the pictures, its rows are the samples. Otherwise each picture is one."""

import contextlib
import dataclasses
import functools
import json
import posixpath
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from wdsprep.dataset.fields import cell, field_in
from wdsprep.errors import Rejected, SourceError, UsageError, describe
from wdsprep.records import picture_name
from wdsprep.sources import fields, references
from wdsprep.sources.arranging import companions
from wdsprep.sources.arranging.files import Files, Way
from wdsprep.sources.arranging.pairing import SampleFiles, TableRow
from wdsprep.sources.arranging.tables import PictureTable, base_name, may_be_a_table, text_in
from wdsprep.sources.base import Context
from wdsprep.sources.conventions import ABOUT_CAPTIONS, CAPTION_NAMES, CAPTION_TABLES, METADATA_TABLES
from wdsprep.sources.names import spelling
from wdsprep.sources.roles import Companions, as_flags
from wdsprep.sources.splits import choose_split, splits_of_files
from wdsprep.sources.tables.table import Row
from wdsprep.text import Decoder, first_few, parse_json

Place = int | tuple[str, str]  # a file's position, or why there is none: a skip's reason and detail
_MOST_TABLES_TO_TRY = 32


@dataclass
class _Naming:
    """What one table says."""

    table: str
    rows: dict[int, list[tuple[TableRow, dict[str, Place]]]]  # by the main picture's position, each with its views
    absent: list[SampleFiles]
    others: set[int]  # the pictures that its other columns name
    has_captions: bool


def _place(way: Way, path: str, reason: str) -> Place:
    try:
        at = way(path)
    except Rejected as rejected:
        return rejected.reason, rejected.detail
    return (reason, f"{path} is not there") if at is None else at


def _with_another_caption(row: TableRow, other: TableRow, context: Context) -> TableRow:
    cells, more = json.loads(row.meta), json.loads(other.meta)
    for column in fields.among(cells, [field_in(context.spec.caption)] if context.spec.caption else CAPTION_NAMES)[:1]:
        earlier = cells[column] if isinstance(cells[column], list) else [cells[column]]
        cells[column] = [*earlier, more.get(column)]
    return dataclasses.replace(row, meta=fields.as_json(cells))


class Rows:
    """`groups` has the samples. `unread` says, for an error, which table may hold the captions that are missing."""

    def __init__(self, files: Files, context: Context) -> None:
        self._files, self._context, self._spec = files, context, context.spec
        self._chosen = files.table or context.spec.table
        self.tables: list[str] = []
        self.absent: list[SampleFiles] = []
        self.unread = ""
        self.groups = companions.pair(files.names, context, only_if_it_fits=True)
        if namings := self._namings():
            self._apply(namings)
        if context.view_files:
            self._take_views_from_json()

    def _places(self, rows: Sequence[Row], reference: str, table: str, reason: str) -> list[Place | None]:
        paths = [references.path_of(reference, text_in(row)) for row in rows]
        way = self._files.way_for(list(filter(None, paths)), table)
        return [_place(way, path, reason) if path else None for path in paths]

    def _table_row(self, cells: Row) -> TableRow:
        spec = self._spec
        captions = (
            [cell(cells, spec.caption)] if spec.caption else [cells[x] for x in fields.among(cells, CAPTION_NAMES)]
        )
        label = cell(cells, field_in(spec.label or "label"))
        return TableRow(fields.as_json(cells), fields.first_text(next(iter(captions), None)), label)

    def _read(self, name: str, open: Callable[[], BinaryIO]) -> _Naming:
        with open() as handle:
            table = PictureTable.read(
                handle, name if "://" in name or name[0] == "/" else self._path(name), self._context
            )
            if not (main := table.main(self._context)):
                raise UsageError(
                    f"{table.name} has no column of pictures; it has {first_few(table.columns, 20)}. "
                    "Call it file_name, or name it with --set source.image=COLUMN"
                )
            rows = list(table.rows())
        views = [file for file in self._context.view_files if table.has(file)]
        places = {picture_name(file): self._places(rows, file, name, "no_view") for file in views}
        naming = _Naming(name, defaultdict(list), [], set(), table.has_captions(self._context))
        for number, place in enumerate(self._places(rows, main, name, "no_image")):
            if isinstance(place, int):
                own = {view: x for view, column in places.items() if (x := column[number]) is not None}
                naming.rows[place].append((self._table_row(rows[number]), own))
                continue
            path = spelling(
                posixpath.join(posixpath.dirname(name), references.path_of(main, text_in(rows[number])) or "")
            )
            is_outside = place and place[0] != "no_image"
            problem = place if is_outside else ("no_image", "only the metadata table names it")
            naming.absent.append(SampleFiles(path, -1, problem=problem, row=self._table_row(rows[number])))
        for column in {*table.picture_columns, *views} - {main}:
            naming.others.update(x for x in self._places(rows, column, name, "") if isinstance(x, int))
        return naming

    def _path(self, name: str) -> str:
        return self._files.source if name == self._files.table else f"{self._files.source}/{name}"

    def _inside(self, name: str) -> _Naming:
        return self._read(name, functools.partial(self._files.open, name))

    def _refuse_misfits(self, namings: Sequence[_Naming]) -> None:
        absent = [row for naming in namings for row in naming.absent]
        if any(naming.rows for naming in namings) or not absent:
            return
        example = next((self._files.names[x.first] for x in self.groups if not x.problem), "none")
        fix = "write the paths relative to the file that lists them"
        if absent[0].problem and absent[0].problem[0] == "outside_source":
            folder = shlex.quote(posixpath.dirname(absent[0].key))
            fix = f"to let it name files elsewhere, add --set source.folders={folder}"
        raise UsageError(
            f"{self._path(namings[0].table)} names none of its images ({absent[0].key} against {example}); {fix}"
        )

    def _of_the_chosen_split(self, tables: list[str]) -> list[str]:
        """Only their own names count here. Those of their folders do for the pictures."""
        splits = splits_of_files({base_name(name) for name in tables})
        is_wanted = choose_split(splits, self._files.source, self._context)
        self._leaves_out = not all(is_wanted(base_name(name)) for name in tables)
        return [name for name in tables if is_wanted(base_name(name))]

    def _namings(self) -> list[_Naming]:
        names, self._leaves_out = self._files.names, bool(self._chosen)
        if self._chosen:
            tables = [name for name in names if self._chosen in (name, name.rpartition("/")[2])]
            if not tables:
                raise UsageError(f"source.table is {self._chosen}, and {self._files.source} has no such file")
            tables = [self._chosen] if self._chosen in tables else tables
        else:
            strays = [names[at] for group in self.groups for at in group.strays]
            tables = [name for name in strays if base_name(name) in METADATA_TABLES]
            if not tables:
                return self._fitting_tables(list(filter(may_be_a_table, strays)))
        namings = list(map(self._inside, tables))
        self._refuse_misfits(namings)
        return namings

    def _tried(self, name: str, open: Callable[[], BinaryIO]) -> _Naming | None:
        """None for a table that is about something else."""
        try:
            naming = self._read(name, open)
            self._refuse_misfits([naming])
        except Companions:
            raise
        except (UsageError, SourceError, Rejected) as error:
            if ABOUT_CAPTIONS.search(base_name(name)) or "names none" in str(error) or "no header" in str(error):
                self.unread = self.unread or describe(error)
            return None
        gives_pictures = any(views for rows in naming.rows.values() for _, views in rows) or self._is_by_column
        is_needed = naming.has_captions or gives_pictures or base_name(name) in CAPTION_TABLES
        return naming if naming.rows and is_needed else None

    @functools.cached_property
    def _is_by_column(self) -> bool:
        """Whether `source.image` fits no file's name, so that only a table can give it."""
        pattern = references.picture_pattern(self._spec.image)
        return bool(self._spec.image) and not (pattern and any(map(pattern.stem, self._files.names)))

    def _fitting_tables(self, tables: list[str]) -> list[_Naming]:
        """Tables of other names are read only for what the pictures' own files do not give."""
        beside = {file.name: file.open for file in self._files.beside if not self._files.is_a_shard}
        if not (tables or beside) or self._context.is_joined:
            return []
        pictures = [group for group in self.groups if not group.problem]
        described = {group.first for group in pictures if group.has_caption_file(self._spec)}
        has_views = all(any(picture_name(x) in y.sidecars for y in pictures) for x in self._context.view_files)
        candidates = {name: functools.partial(self._files.open, name) for name in tables[:_MOST_TABLES_TO_TRY]} | beside
        if self._spec.samples == "pictures":
            usual = (*METADATA_TABLES, *CAPTION_TABLES)
            candidates = {name: open for name, open in candidates.items() if base_name(name) in usual and not described}
        elif len(described) == len(pictures) and has_views and not self._is_by_column:
            return []
        found = {name: naming for name, open in candidates.items() if (naming := self._tried(name, open))}
        namings = [found[name] for name in self._of_the_chosen_split(list(found))]
        for naming in namings:
            if naming.table in beside or self._spec.samples == "pictures":  # it may be that of several archives
                naming.absent = []
        if namings:
            self.unread = ""
        return self._unless_in_conflict(namings, described if has_views and not self._is_by_column else set())

    def _unless_in_conflict(self, namings: list[_Naming], described: set[int]) -> list[_Naming]:
        owners = dict.fromkeys(described, "caption files")
        for naming in namings if self._context.asks and self._spec.samples != "pictures" else ():
            for shared in filter(owners.__contains__, naming.rows):
                raise UsageError(
                    f"in {self._files.source}, both {owners[shared]} and {naming.table} describe "
                    f"{self._files.names[shared]}. To read it, add {as_flags([('source.table', naming.table)])}. "
                    f"To leave it out, add {as_flags([('source.ignore', naming.table)])}"
                )
            owners |= dict.fromkeys(naming.rows, naming.table)
        return namings

    def _samples_of(self, group: SampleFiles, rows: list[tuple[TableRow, dict[str, Place]]]) -> Iterable[SampleFiles]:
        kept: list[tuple[TableRow, dict[str, Place]]] = []
        for row, views in rows:
            at = next((at for at, (_, other) in enumerate(kept) if other == views), None)
            if isinstance(self._spec.captions, int) and at is not None:  # such a table has a row for each caption
                if row.meta != kept[at][0].meta:
                    kept[at] = _with_another_caption(kept[at][0], row, self._context), views
            elif not (kept and self._spec.samples == "pictures"):
                kept.append((row, views))
        for row, views in kept:
            yield _with_views(dataclasses.replace(group, row=row, sidecars=dict(group.sidecars)), views)

    def _apply(self, namings: Sequence[_Naming]) -> None:
        files, rows = self._files, defaultdict[int, list[tuple[TableRow, dict[str, Place]]]](list)
        for naming in namings:
            for at, own in naming.rows.items():
                rows[at] += own
        self.tables = [naming.table for naming in namings]
        absent = list({x.key: x for naming in namings for x in naming.absent}.values())
        self.absent = [] if files.is_a_shard and len(absent) > len(rows) else absent
        others = {at for naming in namings for at in naming.others}
        if self._spec.samples == "pictures":
            others = {at for own in rows.values() for _, views in own for at in views.values() if isinstance(at, int)}
        folders = tuple(posixpath.join(posixpath.dirname(x), "") if x in files.names else "" for x in self.tables)
        if not rows.keys() <= {group.first for group in self.groups if not group.strays}:
            self.groups = companions.pair(files.names, self._context, only_if_it_fits=True, named=rows.keys())
        groups: list[SampleFiles] = []
        for group in self.groups:
            name = files.names[group.first]
            if group.first in rows:
                groups += self._samples_of(group, rows[group.first])
            elif group.first in others or name in self.tables or self._leaves_out:
                continue
            elif group.problem or self._spec.samples == "pictures" or group.has_caption_file(self._spec):
                groups.append(group)
            elif name.startswith(folders) or self.tables[0].rpartition("/")[2] not in METADATA_TABLES:
                groups.append(
                    dataclasses.replace(group, problem=("not_in_table", f"no row of {self.tables[0]} names it"))
                )
            else:
                groups.append(group)
        self.groups = groups

    def _json_of(self, group: SampleFiles) -> Row:
        """Reading the sample reports one that is damaged."""
        name = self._files.names[group.sidecars["json"]]
        with contextlib.suppress(ValueError, Rejected), self._files.open(name) as handle:
            text = Decoder(self._spec.encoding).decode(handle.read(self._context.limits.member_bytes), name)
            if isinstance(parsed := parse_json(text, self._context.limits.json_depth), dict):
                return parsed
        return {}

    def _take_views_from_json(self) -> None:
        """For the views that neither a pattern nor a table has found. Their files are then no samples."""
        found = {name for group in self.groups for name in (*group.sidecars, *(group.lacking or ()))}
        files = [file for file in self._context.view_files if picture_name(file) not in found]
        by_fields = [file for file in files if "/" not in file or not references.picture_pattern(file)]
        taken: set[Place] = set()
        for group in (group for group in self.groups if by_fields and not group.problem):
            own = {"folder": group.folder or ".", "name": group.key.rpartition("/")[2]}
            own |= self._json_of(group) if "json" in group.sidecars else {}
            for file in by_fields:
                if path := references.path_of(file, text_in(own)):
                    way = self._files.way_for([path], group.key)
                    taken.add(place := _place(way, path, "no_view"))
                    if place != group.first and (isinstance(place, int) or references.is_a_field(file)):
                        _with_views(group, {picture_name(file): place})
        self.groups = [x for x in self.groups if x.first not in taken or x.row or any(map(_is_a_view, x.sidecars))]


def _is_a_view(sidecar: str) -> bool:
    return sidecar.startswith(picture_name(""))


def _with_views(group: SampleFiles, views: dict[str, Place]) -> SampleFiles:
    for name, place in views.items():
        if isinstance(place, int):
            group.sidecars[name] = place
        else:
            group.lacking = (group.lacking or {}) | {name: place}
    return group
