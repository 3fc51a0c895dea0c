"""The SQLite index of a joined table, which one rank builds and all workers share."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from wdsprep.dataset import layout
from wdsprep.dataset.fields import JOINED
from wdsprep.errors import SourceError
from wdsprep.sources import fields
from wdsprep.sources.base import Context
from wdsprep.sources.names import spelling, without_image_suffix
from wdsprep.sources.selection.join import JoinSpec, as_key
from wdsprep.sources.spec import SourceSpec
from wdsprep.sources.tables.table import Row, Table, read_table
from wdsprep.sources.template import template_fields
from wdsprep.storage import Folder
from wdsprep.storage.addresses import fingerprint, without_credentials
from wdsprep.storage.files import File
from wdsprep.storage.output.database import build_database
from wdsprep.text import Decoder, storable

INDEXES = f"{layout.STATE}/join"
# `path` and `name` are for a key that may be a file's path: that path, and its last part, both without a suffix.
_SCHEMA = "CREATE TABLE rows (key TEXT, caption TEXT, cells TEXT, path TEXT, name TEXT)"


def _wanted_fields(source: SourceSpec, named: Sequence[str]) -> list[str]:
    """Those that the captions are made from and that conditions name, if the table has them."""
    in_conditions = [name.removeprefix(JOINED) for name in named]
    return [*source.caption_names, *template_fields(source.caption_template), *in_conditions]


def _captions(row: Row, columns: Sequence[str], source: SourceSpec) -> str | None:
    """The first that is not blank. If several are wanted, all of that cell, as JSON."""
    for column in columns:
        text = fields.first_text(row, column, ())
        if text and text.strip():
            if isinstance(source.captions, int):
                return json.dumps(fields.as_texts(row[column]))
            return storable(text)
    return None


def _rows_of(
    table: Table, spec: JoinSpec, usual: Sequence[str], source: SourceSpec, named: Sequence[str]
) -> Iterator[tuple[Any, ...]]:
    key_column = table.column(spec.column, usual, "--set join.column=NAME") or ""
    captions = [table.column(name, (), "--join-caption") or "" for name in spec.caption]
    wanted = {name: column for name in _wanted_fields(source, named) if (column := table.column(name))}
    for row in table.rows(list({key_column, *captions, *wanted.values()})):
        key, cells, path, name = (as_key(row.get(key_column)) or "").strip(), None, None, None
        if wanted:
            cells = without_credentials(storable(fields.as_json({name: row.get(x) for name, x in wanted.items()})))
        if spec.on == "key":
            path = without_image_suffix(spelling(key))
            name = path.rpartition("/")[2]
        if key:
            yield key, _captions(row, captions, source), cells, path, name


def _rows(spec: JoinSpec, files: Sequence[File], context: Context, named: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    usual = [spec.on, spec.on.rpartition(".")[2], *{"url": fields.URL_NAMES, "key": fields.FILE_NAMES}.get(spec.on, ())]
    decoder = Decoder(context.spec.encoding)
    for file in files:
        try:
            with file.open() as handle:
                table = read_table(handle, file.name, [spec.column] if spec.column else usual, context.limits, decoder)
                yield from _rows_of(table, spec, usual, context.spec, named)
            file.check_unchanged()
        except SourceError as error:
            raise SourceError(f"{file.name}: {error}") from None


def index_name(spec: JoinSpec, source: SourceSpec, identity: str, named: Sequence[str] = ()) -> str:
    content = [_SCHEMA, spec.model_dump_json(), source.encoding, source.captions, source.caption_template, identity]
    return f"{INDEXES}/{fingerprint(json.dumps([*content, *named]))}.sqlite"


def build_index(
    spec: JoinSpec,
    files: Sequence[File],
    identity: str,
    context: Context,
    folder: Folder,
    warn: Callable[[str], None],
    named: Sequence[str] = (),
) -> None:
    """Unless it is there already. `named` are the fields that conditions name."""
    name = index_name(spec, context.spec, identity, named)
    indexes = ["CREATE INDEX by_key ON rows (key)", "CREATE INDEX by_name ON rows (name) WHERE name IS NOT NULL"]
    build_database(folder, name, _SCHEMA, _rows(spec, files, context, named), indexes)
