"""Writes a table that comes in pieces, whose columns and types may differ from piece to piece.

The pieces wait in a temporary file until all are known, so memory does not grow with the table.
"""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from wdsprep.dataset import arrow
from wdsprep.dataset.field_columns import EXACT_IN_A_FLOAT, as_values
from wdsprep.dataset.spreadsheets import marked
from wdsprep.dataset.table import META, Table
from wdsprep.storage.addresses import without_credentials
from wdsprep.text import first_few, storable

_MOST_COLUMNS = 1000  # metadata may have a key for every tag
_ADDRESSES = ("source", "source_key", "url", "detail", "kept_source_key")
_ROWS_IN_A_GROUP = 100_000
_NOT_A_FLOAT = pa.uint64()  # stands for whole numbers that a float would round


def _as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value and storable(value)
    return storable(json.dumps(value, ensure_ascii=False))


def _texts(values: pa.Array, change: Callable[[str], str] = str) -> pa.Array:
    return pa.array([text and change(text) for text in map(_as_text, as_values(values))], arrow.TEXT)


def _kinds_of(values: pa.Array) -> set[pa.DataType]:
    if values.null_count == len(values):
        return set()
    if values.type == pa.int64() and max(abs(x.as_py()) for x in pc.min_max(values).values()) > EXACT_IN_A_FLOAT:
        return {pa.int64(), _NOT_A_FLOAT}
    return {arrow.TEXT if values.type == arrow.BYTES else values.type}


def _common_type(kinds: set[pa.DataType]) -> pa.DataType:
    if kinds == {pa.int64(), pa.float64()}:
        return pa.float64()
    kinds = kinds - {_NOT_A_FLOAT}
    return kinds.pop() if len(kinds) == 1 else arrow.TEXT


def _converted(piece: pa.RecordBatch, field: pa.Field) -> pa.Array:
    values = piece[field.name] if field.name in piece.schema.names else None
    if values is None or values.null_count == len(values):
        return pa.nulls(len(piece), field.type)
    values = _texts(values) if field.type == arrow.TEXT != values.type else values.cast(field.type)
    if not (field.name in _ADDRESSES or field.name.partition(".")[0] == META):
        return values
    if field.type == arrow.TEXTS:
        return pa.array([own and list(map(without_credentials, own)) for own in values.to_pylist()], arrow.TEXTS)
    return _texts(values, without_credentials) if field.type == arrow.TEXT else values


def _write_parquet(pieces: Iterator[pa.Table], schema: pa.Schema, path: Path) -> None:
    """Without Arrow's own schema, readers give its wide types as the usual ones."""
    with pyarrow.parquet.ParquetWriter(path, schema, compression="zstd", store_schema=False) as writer:
        waiting, rows = list[pa.Table](), 0
        for piece in pieces:
            waiting.append(piece)
            if (rows := rows + len(piece)) >= _ROWS_IN_A_GROUP:
                writer.write_table(pa.concat_tables(waiting))
                waiting, rows = [], 0
        if rows:
            writer.write_table(pa.concat_tables(waiting))


def _write_csv(pieces: Iterator[pa.Table], schema: pa.Schema, path: Path) -> None:
    is_text = [field.type in (arrow.TEXT, arrow.TEXTS) for field in schema]
    flat = pa.schema([x.with_type(arrow.TEXT) if text else x for x, text in zip(schema, is_text, strict=True)])
    with open(path, "wb") as file:
        file.write(b"\xef\xbb\xbf")  # Excel takes a file without it for the system's own encoding
        with pyarrow.csv.CSVWriter(file, flat) as writer:
            for piece in pieces:
                columns = [_texts(x, marked) if text else x for x, text in zip(piece.columns, is_text, strict=True)]
                writer.write_table(pa.table(columns, schema=flat))


WRITERS = {".parquet": _write_parquet, ".csv": _write_csv}


def _waiting_pieces(spool: BinaryIO, sizes: list[int], schema: pa.Schema) -> Iterator[pa.Table]:
    spool.seek(0)
    for size in sizes:
        piece = pa.ipc.open_stream(spool.read(size)).read_next_batch()
        yield pa.table([_converted(piece, field) for field in schema], schema=schema)


def write_table(pieces: Iterable[Table], path: Path, warn: Callable[[str], None]) -> None:
    kinds: dict[str, set[pa.DataType]] = {}
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        sizes = []
        for piece in pieces:
            for name, values in piece.items():
                kinds.setdefault(name, set()).update(_kinds_of(values))
            batch, sink = pa.record_batch(piece), pa.BufferOutputStream()
            if len(batch):
                with pa.ipc.new_stream(
                    sink, batch.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
                ) as stream:
                    stream.write_batch(batch)
                sizes.append(spool.write(sink.getvalue()))
        names = sorted(kinds, key=lambda name: name.partition(".")[0] == META)
        if len(names) > _MOST_COLUMNS:
            warn(f"the table has room for {_MOST_COLUMNS:,} columns, and leaves out {first_few(names[_MOST_COLUMNS:])}")
        schema = pa.schema([(name, _common_type(kinds[name])) for name in names[:_MOST_COLUMNS]])
        WRITERS[path.suffix.lower()](_waiting_pieces(spool, sizes, schema), schema, path)
