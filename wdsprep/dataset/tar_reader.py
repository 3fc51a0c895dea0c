"""One tar of a dataset with its index: a shard itself, or that shard's part of a group of columns."""

import contextlib
import copy
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from wdsprep.dataset import checked, layout
from wdsprep.dataset.changing import is_changing
from wdsprep.dataset.columns import Column
from wdsprep.dataset.fields import columns_with_fields
from wdsprep.dataset.files import CHUNK, DamagedFile, DatasetChanged, Files, Mismatch, OpenFile, damaged
from wdsprep.dataset.index import FOOTER_BYTES, TarIndex, end_bytes, index_from_tar
from wdsprep.dataset.manifest import TarRecord
from wdsprep.errors import describe

if TYPE_CHECKING:
    from wdsprep.dataset.index_file import IndexFile

T = TypeVar("T")
FieldColumns = Mapping[str, Any]  # Arrow's arrays

_WHOLE = 2**31 - 1  # bytes from a file's end
_SAMPLES_IN_A_STEP = 1000

_log = logging.getLogger(__name__)


def stop_if_changed(files: Files, name: str, sha256: str) -> None:
    """For a file that is not as the manifest said when it was opened: a change may be the cause, and not damage."""
    if is_changing(files.exists) or sha256.encode() not in (files.read_optional(layout.MANIFEST) or b""):
        raise DatasetChanged(
            f"the dataset {files.url} has changed since it was opened, and {name} is no longer the same; "
            "open it again when the change is complete"
        ) from None


class TarReader:
    """`is_finished` says that the record comes from a manifest, which a change would replace."""

    def __init__(self, files: Files, record: TarRecord, columns: Sequence[Column], is_finished: bool) -> None:
        self._files, self.record, self.columns, self._is_finished = files, record, columns, is_finished
        self.name, self.bytes, self.index_name = record.name, record.bytes, layout.index_name(record.name)
        self.loaded_index: TarIndex | None = None

    def _stop_if_changed(self) -> None:
        if self._is_finished:
            stop_if_changed(self._files, self.name, self.record.sha256)

    def read(self, read: Callable[..., T], *arguments: Any) -> T:
        """Calls a function of checked.py with the open tar and the arguments."""
        try:
            return self._files.with_sound_copy(self.record, read, *arguments)
        except DamagedFile:
            self._stop_if_changed()
            raise

    def check_digest(self) -> None:
        self.read(checked.check_digest, self.record.sha256)

    def check_link(self, path: str | os.PathLike[str]) -> None:
        """Checks the file that a hard link leads to, which need not be the one that this reader has open."""
        try:
            checked.check_digest(OpenFile(os.open(path, os.O_RDONLY)), self.record.sha256)
        except Mismatch:
            self._stop_if_changed()
            raise damaged(self.name, "does not have its checksum") from None

    def chunks(self) -> Iterator[bytes]:
        """The whole file. It raises only at its end, so nothing may be published before that."""
        try:
            yield from self.read(checked.read_chunks, self.record.sha256)
        except Mismatch:
            self.check_digest()
            raise OSError(f"{self.name} gave other bytes when it was read again; check the disk") from None

    def _parse_index(self, file: "IndexFile") -> TarIndex:
        index = TarIndex.from_file(file, self.record.sha256, self.columns)
        if self.record.index_digest not in ("", index.digest) or len(index.keys) != self.record.samples:
            raise Mismatch
        return index

    def _parse_fields(self, file: "IndexFile") -> FieldColumns:
        from wdsprep.dataset.field_columns import IndexedColumns

        return IndexedColumns(file, self.record.sha256)

    def _from_file(self, name: str, parse: "Callable[[IndexFile], T]", guess: int) -> T | None:
        """None if there is no such file. Raises Mismatch. `guess` is how many of the file's last bytes it takes."""
        from wdsprep.dataset.index_file import IndexFile

        file = IndexFile.open(self._files.read_optional, name, guess)
        return parse(file) if file else None

    def _put_aside(self, parse: "Callable[[IndexFile], T]", guess: int = FOOTER_BYTES) -> T | None:
        if self.record.index_digest:
            with contextlib.suppress(Mismatch):
                return self._from_file(layout.aside(self.index_name, self.record.sha256), parse, guess)
        return None

    def _cached(self, parse: "Callable[[IndexFile], T]") -> T | None:
        from wdsprep.dataset.index_file import IndexFile

        if self._files.cache and (data := self._files.cache.read_index(self.record.sha256)):
            with contextlib.suppress(Mismatch):
                return parse(IndexFile(data))
        return None

    def _note_damage(self) -> None:
        if not self.record.index_digest and is_changing(self._files.exists):
            return  # it has no index, and the file is that of its successor
        self._stop_if_changed()
        _log.warning("wdsprep: %s/%s is damaged, so it is rebuilt from %s", self._files.url, self.index_name, self.name)

    def _found(self, parse: "Callable[[IndexFile], T]", guess: int) -> T | None:
        """From the first sound copy of the index's file."""
        found, is_damaged = self._cached(parse), False
        try:
            found = self._from_file(self.index_name, parse, guess) if found is None else found
        except Mismatch:
            is_damaged = True
        found = self._put_aside(parse, guess) if found is None else found
        if found is None and is_damaged:
            self._note_damage()
        return found

    def has_bad_index(self) -> bool:
        """Whether the index's file is damaged, or lost although the record names it."""

        def check(file: "IndexFile") -> bool:
            self._parse_index(file)
            dict(self._parse_fields(file))
            return True

        with contextlib.suppress(Mismatch):
            if self._from_file(self.index_name, check, _WHOLE) or not self.record.index_digest:
                return False
        return not self._put_aside(check, _WHOLE)

    def find_index(self) -> bool:
        """Loads the index if that takes no reading of the tar, and tells whether it is loaded now."""
        self.loaded_index = self.loaded_index or self._found(
            self._parse_index, end_bytes(self.record.samples, self.columns)
        )
        return self.loaded_index is not None

    def _scan(self, file: OpenFile, show_progress: Callable[[], None] = lambda: None) -> TarIndex:
        def pread(size: int, offset: int) -> bytes:
            if offset // CHUNK != (offset + size) // CHUNK:
                show_progress()
            return file.pread(size, offset)

        record = self.record
        try:
            index = index_from_tar(pread, self.columns)
        except Exception as error:  # damaged bytes can make a parser fail in any way
            checked.check_digest(file, record.sha256)
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            raise damaged(self.name, f"cannot be read ({describe(error)})") from None
        if index.tar_sha256 != record.sha256:
            raise Mismatch
        if len(index.keys) != record.samples:
            raise damaged(self.name, f"has {len(index.keys)} samples and should have {record.samples}")
        if record.index_digest not in ("", index.digest):
            raise damaged(self.name, "does not give the index that the manifest names")
        return index

    def _rebuilt_index(self) -> TarIndex:
        """This reads the whole tar. With a cache, one process does so once for all workers and epochs."""
        cache, sha256 = self._files.cache, self.record.sha256
        if not cache:
            return self.read(self._scan)
        with cache.making_index(sha256, f"indexing {self._files.url}/{self.name}") as show_progress:
            index = self._cached(self._parse_index)
            if not index:
                index = self.read(self._scan, show_progress)
                cache.save_index(sha256, index.to_parquet())
        return index

    @functools.cached_property
    def index(self) -> TarIndex:
        self.find_index()
        self.loaded_index = self.loaded_index or self._rebuilt_index()
        return self.loaded_index

    def _fields_of_members(self, show_progress: Callable[[], None] = lambda: None) -> FieldColumns:
        from wdsprep.dataset.field_columns import make_columns

        columns, samples = columns_with_fields(self.columns), list[list[bytes]]()
        places = [3 * self.columns.index(column) for column in columns]
        for row in self.index.table.tolist() if places else ():
            samples.append(self.read(checked.read_members, row, places, min(places), max(places)))
            if len(samples) % _SAMPLES_IN_A_STEP == 0:
                show_progress()
        return make_columns(list(zip(columns, zip(*samples, strict=True), strict=True)))

    def _rebuilt_fields(self) -> FieldColumns:
        """Like `_rebuilt_index`, but this reads only the small members."""
        cache, sha256, index = self._files.cache, self.record.sha256, self.index
        if not cache:
            return self._fields_of_members()
        with cache.making_index(sha256, f"indexing {self._files.url}/{self.name}") as show_progress:
            fields: FieldColumns | None = self._cached(lambda file: dict(self._parse_fields(file)))
            if fields is None:
                fields = self._fields_of_members(show_progress)
                cache.save_index(sha256, index.to_parquet(fields))
        return fields

    @functools.cached_property
    def _fields(self) -> FieldColumns:
        found = self._found(self._parse_fields, FOOTER_BYTES)
        return self._rebuilt_fields() if found is None else found

    @property
    def field_names(self) -> list[str]:
        """Those of the index's columns of fields. field_columns.py explains them."""
        return list(self._fields)

    def field(self, name: str) -> Any:
        """That column as an Arrow array, or None if this tar has none of that name."""
        try:
            return self._fields.get(name)
        except Mismatch:
            self._note_damage()
            self._fields = self._rebuilt_fields()
            return self._fields.get(name)

    def index_file(self) -> bytes:
        """As a writer of this tar would make it."""
        return self.index.to_parquet({name: self.field(name) for name in self.field_names})

    def load_index_in_a_thread(self) -> None:
        """Threads cannot share open files, so this opens the tar once more."""
        self.loaded_index = TarReader(copy.copy(self._files), self.record, self.columns, self._is_finished).index

    def read_by_range(self, row: list[int], places: Sequence[int]) -> list[bytes] | None:
        """Members straight from the server. None if it does not give them, or gives wrong bytes."""
        start, stop = checked.span_of(row, min(places), max(places))
        data = self._files.read_range(self.record, start, stop)
        if data is None:
            return None
        try:
            return checked.members_in(data, start, row, places)
        except Mismatch:
            if self._put_aside(self._parse_fields) is not None:  # and so is the tar
                return None
            self._stop_if_changed()
            _log.warning("wdsprep: the server sent a wrong part of %s/%s", self._files.url, self.name)
            return None
