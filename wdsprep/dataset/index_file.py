"""The Parquet file of an index, of which only the parts that are asked for are read or downloaded.

Its first columns are the samples' fields, and its last ones say where the members lie. So one request for the file's
end gives all that a reader without conditions needs. Only the footer is checked here.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64_hexdigest

from wdsprep.dataset.files import Mismatch
from wdsprep.records import Span

Read = Callable[[Span | None], bytes | None]

_TRAILER = 8  # the footer's length, and the format's mark
_MARK = b"#xxh3:"  # before the footer's checksum. No column's name has it.
_BLANK = _MARK + b"0" * 16
_FAULTS = (pa.ArrowException, OSError, ValueError, LookupError, TypeError, MemoryError, OverflowError)


def _footer_bytes(end: bytes) -> int:
    return int.from_bytes(end[-_TRAILER:-4], "little") + _TRAILER


def _with_checksum(footer: bytes) -> bytes:
    """The footer with its own checksum filled in. pyarrow aborts the whole process on some damaged footers."""
    before, _, after = footer.rpartition(_MARK)
    after = after[len(_BLANK) - len(_MARK) :]
    return before + _MARK + xxh3_64_hexdigest(before + _BLANK + after).encode() + after


def write_index(fields: Mapping[str, pa.Array], places: Mapping[str, pa.Array], metadata: Mapping[str, str]) -> bytes:
    columns = {**fields, **places}
    schema = pa.schema([pa.field(name, values.type, nullable=name in fields) for name, values in columns.items()])
    packed = [name for name, values in places.items() if values.type == pa.uint64() and not name.endswith(".checksum")]
    leaves = [name + ".list.element" * pa.types.is_large_list(values.type) for name, values in fields.items()]
    options = {
        "compression": dict.fromkeys(leaves, "zstd"),
        "column_encoding": dict.fromkeys(packed, "DELTA_BINARY_PACKED"),
    }
    table, sink = pa.Table.from_arrays(list(columns.values()), schema=schema), pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink, schema, use_dictionary=False, write_statistics=False, store_schema=False, **options
    ) as writer:
        writer.write_table(table, row_group_size=max(1, len(table)))
        writer.add_key_value_metadata({**metadata, "footer_checksum": _BLANK})
    data = sink.getvalue().to_pybytes()
    return data[: -_footer_bytes(data)] + _with_checksum(data[-_footer_bytes(data) :])


def _span_of(footer: pq.FileMetaData, column: int) -> tuple[int, int]:
    chunk = footer.row_group(0).column(column)
    return chunk.data_page_offset, chunk.data_page_offset + chunk.total_compressed_size


class IndexFile:
    """Raises Mismatch wherever the file cannot be parsed. Any other error is one of reading."""

    def __init__(self, end: bytes, read: Read = lambda span: None) -> None:
        """`end` is the end of the file, or all of it. `read` gives other parts."""
        if len(end) < _footer_bytes(end):
            end = read((-_footer_bytes(end), None)) or b""
        if _with_checksum(stored := end[-_footer_bytes(end) :]) != stored:
            raise Mismatch
        try:
            footer = pq.read_metadata(pa.BufferReader(end))
            size = _span_of(footer, footer.num_columns - 1)[1] + _footer_bytes(end)
            self._unread = max(0, size - len(end))  # this many bytes, at the file's start
            self._bytes = np.zeros(self._unread + len(end), np.uint8)  # what is never written takes no memory
            self._bytes[self._unread :] = np.frombuffer(end, np.uint8)
            self._file = pq.ParquetFile(pa.BufferReader(pa.py_buffer(self._bytes)), metadata=footer, pre_buffer=False)
            self.metadata = {name.decode(): value.decode() for name, value in footer.metadata.items()}
            self.names: list[str] = self._file.schema_arrow.names
        except _FAULTS:
            raise Mismatch from None
        self._footer, self._read = footer, read

    @classmethod
    def open(cls, read: Callable[[str, Span | None], bytes | None], name: str, end_bytes: int) -> "IndexFile | None":
        """None if the file is not there. `end_bytes` is a guess at how much of its end will be needed."""
        end = read(name, (-end_bytes, None))
        return None if end is None else cls(end, functools.partial(read, name))

    def _bring(self, start: int, stop: int) -> None:
        data = self._read((start, stop))
        if not data:  # a server may give no ranges
            data, self._unread = (self._read(None) or b"")[: self._unread], 0
            start, stop = 0, len(data)
        if len(data) != stop - start:
            raise Mismatch
        self._bytes[start:stop] = np.frombuffer(data, np.uint8)

    def columns(self, names: Sequence[str]) -> pa.Table:
        """They should be neighbours, since all that lies between them is read too."""
        try:
            places = list(map(self.names.index, names))
            start, stop = _span_of(self._footer, min(places))[0], _span_of(self._footer, max(places))[1]
        except _FAULTS:
            raise Mismatch from None
        if 0 <= start < min(stop, self._unread):
            self._bring(start, min(stop, self._unread))
        try:
            return self._file.read(list(names), use_threads=False)
        except _FAULTS:
            raise Mismatch from None
