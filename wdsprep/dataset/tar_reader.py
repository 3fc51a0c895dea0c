"""One tar of a dataset with its index: a shard itself, or that shard's part of a group of columns."""

import copy
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from wdsprep.dataset import checked, layout
from wdsprep.dataset.changing import is_changing
from wdsprep.dataset.columns import Column
from wdsprep.dataset.files import CHUNK, DamagedFile, DatasetChanged, Files, Mismatch, OpenFile, damaged
from wdsprep.dataset.index import TarIndex, index_from_tar
from wdsprep.dataset.manifest import TarRecord
from wdsprep.errors import describe

T = TypeVar("T")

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

    def _parse_index(self, data: bytes | None) -> TarIndex | None:
        index = TarIndex.from_parquet(data, self.record.sha256, self.columns) if data else None
        if index and self.record.index_digest in ("", index.digest) and len(index.keys) == self.record.samples:
            return index
        return None

    def has_bad_index(self) -> bool:
        """Whether the index's file is damaged, or lost although the record names it."""
        data = self._files.read_optional(self.index_name)
        if data is None and not self.record.index_digest:
            return False
        return not (self._parse_index(data) or self._index_put_aside())

    def _index_put_aside(self) -> TarIndex | None:
        if not self.record.index_digest:
            return None
        return self._parse_index(self._files.read_optional(layout.aside(self.index_name, self.record.sha256)))

    def _cached_index(self) -> TarIndex | None:
        cache = self._files.cache
        return self._parse_index(cache.read_index(self.record.sha256)) if cache else None

    def _stored_index(self) -> TarIndex | None:
        data = self._files.read_optional(self.index_name)
        index = self._parse_index(data) or self._index_put_aside()
        if data is not None and not index:
            self._stop_if_changed()
            _log.warning(
                "wdsprep: %s/%s is damaged, so it is rebuilt from %s", self._files.url, self.index_name, self.name
            )
        return index

    def find_index(self) -> bool:
        """Loads the index if that takes no reading of the tar, and tells whether it is loaded now."""
        self.loaded_index = self.loaded_index or self._cached_index() or self._stored_index()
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
            index = self._cached_index()
            if not index:
                index = self.read(self._scan, show_progress)
                cache.save_index(sha256, index.to_parquet())
        return index

    @functools.cached_property
    def index(self) -> TarIndex:
        self.find_index()
        self.loaded_index = self.loaded_index or self._rebuilt_index()
        return self.loaded_index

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
            if self._index_put_aside():  # and so is the tar
                return None
            self._stop_if_changed()
            _log.warning("wdsprep: the server sent a wrong part of %s/%s", self._files.url, self.name)
            return None
