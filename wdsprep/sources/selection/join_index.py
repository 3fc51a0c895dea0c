"""The SQLite index of a joined table, which one rank builds and all workers share."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from wdsprep.dataset import layout
from wdsprep.dataset.fields import JOINED, cell, field_in
from wdsprep.errors import SourceError
from wdsprep.sources import fields, references
from wdsprep.sources.base import Context
from wdsprep.sources.conventions import URL_NAMES, file_names
from wdsprep.sources.names import spelling, without_image_suffix
from wdsprep.sources.selection.join import JoinSpec, as_key
from wdsprep.sources.span_doubts import SpanWatch, time_fields
from wdsprep.sources.spec import SourceSpec
from wdsprep.sources.tables.table import Row, Table, read_table
from wdsprep.storage import Folder
from wdsprep.storage.addresses import fingerprint, without_credentials
from wdsprep.storage.files import File
from wdsprep.storage.output.database import build_database
from wdsprep.text import Decoder, storable

INDEXES = f"{layout.STATE}/join"
# `path` and `name` are for a key that may be a file's path: that path, and its last part, both without a suffix.
_SCHEMA = "CREATE TABLE rows (key TEXT, caption TEXT, cells TEXT, path TEXT, name TEXT)"


def _wanted_fields(source: SourceSpec, named: Sequence[str]) -> list[str]:
    """Those that the references and the conditions name, if the table has them."""
    own = references.fields_in([source.caption, *source.caption_names, source.label])
    return [*own, *references.template_fields(source.caption_template), *(x.removeprefix(JOINED) for x in named)]


def _captions(row: Row, chosen: Sequence[str], source: SourceSpec) -> str | None:
    """The first that is not blank. If several are wanted, all of that cell, as JSON."""
    for reference in chosen:
        text = references.filled(reference, lambda name: fields.as_text(cell(row, name), name))
        if text and text.strip():
            if isinstance(source.captions, int):
                return json.dumps(fields.as_texts(cell(row, field_in(reference))) or [text])
            return storable(text)
    return None


def _rows_of(
    table: Table, spec: JoinSpec, usual: Sequence[str], context: Context, named: Sequence[str]
) -> Iterator[tuple[Any, ...]]:
    source, watch = context.spec, SpanWatch(table.name, context)
    key_column = table.column(spec.column, usual, "--set join.column=NAME") or ""
    captions = [table.field(name, "--join-caption") or "" for name in spec.caption]
    wanted = list(filter(None, map(table.holding, _wanted_fields(source, named))))
    with_captions = list(filter(None, map(table.holding, references.fields_in(captions))))
    with_times = [name for names in time_fields(tuple(table.columns)) for name in names] if watch.is_on else []
    if context.video and context.video.span_references:  # a cell may have a caption for each span
        wanted += with_captions
    for row in table.rows(list({key_column, *with_captions, *with_times, *wanted})):
        key, cells, path, name = (as_key(row.get(key_column)) or "").strip(), None, None, None
        if wanted:
            cells = without_credentials(storable(fields.as_json({x: row.get(x) for x in wanted})))
        if spec.on == "key":
            path = without_image_suffix(spelling(key), context.takes_videos)
            name = path.rpartition("/")[2]
        if key:
            watch.see(key, row)
            yield key, _captions(row, captions, source), cells, path, name


def _rows(spec: JoinSpec, files: Sequence[File], context: Context, named: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    on = field_in(spec.on)
    usual = [on, on.rpartition(".")[2], *{"url": URL_NAMES, "key": file_names(context.takes_videos)}.get(on, ())]
    decoder = Decoder(context.spec.encoding)
    for file in files:
        try:
            with file.open() as handle:
                table = read_table(handle, file.name, [spec.column] if spec.column else usual, context.limits, decoder)
                yield from _rows_of(table, spec, usual, context, named)
            file.check_unchanged()
        except SourceError as error:
            raise SourceError(f"{file.name}: {error}") from None


def index_name(spec: JoinSpec, source: SourceSpec, identity: str, named: Sequence[str] = ()) -> str:
    content = [_SCHEMA, spec.model_dump_json(), source.encoding, source.captions, *_wanted_fields(source, ()), identity]
    return f"{INDEXES}/{fingerprint(json.dumps([*content, *named]))}.sqlite"


def build_index(
    spec: JoinSpec,
    files: Sequence[File],
    identity: str,
    context: Context,
    folder: Folder,
    named: Sequence[str] = (),
) -> None:
    """Unless it is there already. `named` are the fields that conditions name."""
    name = index_name(spec, context.spec, identity, named)
    indexes = ["CREATE INDEX by_key ON rows (key)", "CREATE INDEX by_name ON rows (name) WHERE name IS NOT NULL"]
    build_database(folder, name, _SCHEMA, _rows(spec, files, context, named), indexes)
