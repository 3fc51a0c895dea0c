"""If a table names the pictures, its rows are the samples. Otherwise each picture is one."""

import contextlib
import dataclasses
import json
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence

from wdsprep.dataset.fields import cell, field_in, name_fields
from wdsprep.errors import Rejected
from wdsprep.records import picture_name
from wdsprep.sources import fields, references
from wdsprep.sources.arranging import companions
from wdsprep.sources.arranging.files import Files
from wdsprep.sources.arranging.namings import Entry, Place, place_of
from wdsprep.sources.arranging.pairing import SampleFiles, TableRow
from wdsprep.sources.arranging.table_choice import TableChoice
from wdsprep.sources.arranging.tables import base_name, text_in
from wdsprep.sources.base import Context
from wdsprep.sources.conventions import CAPTION_NAMES, METADATA_TABLES
from wdsprep.sources.spec import SourceSpec
from wdsprep.sources.tables.table import Row
from wdsprep.text import Decoder, parse_json


def _add_views(group: SampleFiles, views: dict[str, Place]) -> None:
    for name, place in views.items():
        if isinstance(place, int):
            group.sidecars[name] = place
        else:
            group.lacking = (group.lacking or {}) | {name: place}


def _with_another_caption(row: TableRow, other: TableRow, spec: SourceSpec) -> TableRow:
    cells, more = json.loads(row.meta), json.loads(other.meta)
    for column in fields.among(cells, [field_in(spec.caption)] if spec.caption else CAPTION_NAMES)[:1]:
        earlier = cells[column] if isinstance(cells[column], list) else [cells[column]]
        cells[column] = [*earlier, more.get(column)]
    return dataclasses.replace(row, meta=fields.as_json(cells))


def _one_for_each_sample(entries: Sequence[Entry], context: Context) -> Sequence[Entry]:
    """If a number of captions is wanted, a table may have a row for each of them."""
    spec, of_spans = context.spec, context.video.span_references.values() if context.video else ()
    if not isinstance(spec.captions, int):
        return entries[:1] if spec.samples == "pictures" and not of_spans else entries
    samples: dict[str, Entry] = {}
    for entry in entries:
        times = [cell(json.loads(entry.row.meta), name) for name in references.fields_in(of_spans)]
        first = samples.setdefault(key := repr((entry.views, times)), entry)
        if entry.row.meta != first.row.meta:
            samples[key] = first._replace(row=_with_another_caption(first.row, entry.row, spec))
    return list(samples.values())


def _samples_of(picture: SampleFiles, entries: Sequence[Entry], context: Context) -> Iterator[SampleFiles]:
    for row, views in _one_for_each_sample(entries, context):
        _add_views(group := dataclasses.replace(picture, row=row, sidecars=dict(picture.sidecars)), views)
        yield group


def _reach(table: str) -> str:
    """The folder whose pictures a table speaks for. Only the usual ones are a single folder's own."""
    is_a_folders_own = base_name(table) in METADATA_TABLES and not table.startswith("/") and "://" not in table
    return posixpath.join(posixpath.dirname(table), "") if is_a_folders_own else ""


def with_rows(groups: list[SampleFiles], choice: TableChoice, files: Files, context: Context) -> list[SampleFiles]:
    """`groups` are the files as their names pair them."""
    spec, entries = context.spec, defaultdict[int, list[Entry]](list)
    for naming in choice.namings:
        for at, own in naming.entries.items():
            entries[at] += own
    tables, takes_all = [naming.table for naming in choice.namings], spec.samples == "pictures"
    others = {at for naming in choice.namings for at in naming.others}
    if takes_all:
        others = {at for own in entries.values() for x in own for at in x.views.values() if isinstance(at, int)}
    if not entries.keys() <= {group.first for group in groups if not group.strays}:
        groups = companions.pair(files.names, context, only_if_it_fits=True, named=entries.keys())
    samples, reach, read = list[SampleFiles](), tuple(map(_reach, tables)), set(choice.files)
    for group in groups:
        name = files.names[group.first]
        if group.first in entries:
            samples += _samples_of(group, entries[group.first], context)
        elif not (group.first in others or name in read or choice.is_a_selection):
            if name.startswith(reach) and not (group.problem or takes_all or group.has_caption_file(spec)):
                group.problem = "not_in_table", f"no row of {tables[0]} names it"
            samples.append(group)
    return samples


def _fields_of(group: SampleFiles, files: Files, context: Context) -> Row:
    """Reading the sample reports a JSON file that is damaged."""
    own: Row = name_fields(group.key) | {"folder": group.folder or "."}
    if "json" in group.sidecars:
        name = files.names[group.sidecars["json"]]
        with contextlib.suppress(ValueError, TypeError, Rejected), files.open(name) as handle:
            text = Decoder(context.spec.encoding).decode(handle.read(context.limits.member_bytes), name)
            return own | parse_json(text, context.limits.json_depth)
    return own


def with_views_from_fields(groups: list[SampleFiles], files: Files, context: Context) -> list[SampleFiles]:
    """For the views that neither a pattern nor a table has found. Their files are then no samples."""
    found = {name for group in groups for name in (*group.sidecars, *(group.lacking or ()))}
    left = [file for file in context.view_files if picture_name(file) not in found]
    if not (left := [file for file in left if "/" not in file or not context.pattern(file)]):
        return groups
    taken, owners = set[Place](), set[int]()
    for group in (group for group in groups if not group.problem):
        text_of = text_in(_fields_of(group, files, context))
        for file, path in ((file, path) for file in left if (path := references.path_of(file, text_of))):
            taken.add(place := place_of(path, files.way_for([path], group.key), "no_view"))
            if place != group.first and (isinstance(place, int) or references.is_a_field(file)):
                _add_views(group, {picture_name(file): place})
                owners.add(group.first)
    return [group for group in groups if group.row or group.first in owners or group.first not in taken]
