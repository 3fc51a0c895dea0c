"""A remote dataset's files, behind a bounded cache on the local disk."""

import contextlib
import logging
import os
import time
from collections.abc import Sequence

from wdsprep.dataset import checked
from wdsprep.dataset.files import DamagedFile, Mismatch, OpenFile
from wdsprep.dataset.manifest import TarRecord
from wdsprep.dataset.remote.files import RemoteFiles
from wdsprep.dataset.remote.folder import DOWNLOAD, CacheFolder
from wdsprep.dataset.remote.locks import is_at
from wdsprep.dataset.remote.parallel import in_parallel
from wdsprep.dataset.remote.quota import RequestQuota
from wdsprep.records import Span
from wdsprep.storage.retry import on_too_many_requests

_SWEEP_SECONDS = 5

_log = logging.getLogger(__name__)


class _OverQuota(Exception):
    """Ends the tries at a single sample."""


class CachedFiles(RemoteFiles):
    """Whole tars are fetched, checked and kept."""

    cache: CacheFolder

    def __init__(self, url: str, max_open: int, cache: CacheFolder) -> None:
        super().__init__(url, max_open, cache)
        self._last_sweep, self._has_announced = 0.0, False
        self.quota = RequestQuota(url, cache.path / "locks")

    def read(self, name: str, span: Span | None = None) -> bytes | None:
        with on_too_many_requests(self.quota.note_refusal):
            return super().read(name, span)

    def read_range(self, tar: TarRecord, start: int, stop: int) -> bytes | None:
        """None if the server has a quota, or does not give that range."""

        def give_up() -> None:
            self.quota.note_refusal()
            raise _OverQuota

        if self.quota.applies():
            return None
        with contextlib.suppress(_OverQuota, OSError), on_too_many_requests(give_up):
            data = super().read(tar.name, (start, stop))
            if data and len(data) == stop - start:
                return data
        return None

    def _disk_fault(self, fault: str) -> OSError:
        return OSError(f"the cache {self.cache} {fault}; choose a cache_dir on another disk")

    def _open_cached(self, tar: TarRecord) -> OpenFile | None:
        """This takes no lock and checks nothing, since each read is checked."""
        try:
            opened = OpenFile(os.open(self.cache.file(tar.sha256), os.O_RDONLY))
        except OSError:
            return None
        with contextlib.suppress(OSError):  # another user's file
            os.utime(opened.descriptor)
        return opened

    def _download_lock(self, tar: TarRecord) -> contextlib.AbstractContextManager[int]:
        activity = f"fetching {self.url}/{tar.name} into {self.cache}"
        return self.cache.working_on(self.cache.file(tar.sha256, DOWNLOAD), activity)

    def _fetch(self, tar: TarRecord, descriptor: int) -> OpenFile:
        """`descriptor` is the tar's locked download."""
        with self.cache.room_lock():
            os.ftruncate(descriptor, 0)  # a killed process may have left a part
            self.cache.make_room(tar.bytes)
            os.ftruncate(descriptor, tar.bytes)
        with on_too_many_requests(self.quota.note_refusal):
            self._download(tar, descriptor)
        with self.cache.room_lock():
            download = self.cache.file(tar.sha256, DOWNLOAD)
            if is_at(descriptor, download):  # or else this process stalled, and another has taken over
                download.replace(self.cache.file(tar.sha256))
        return OpenFile(os.dup(descriptor))

    def bring(self, tar: TarRecord) -> OpenFile:
        """From the cache if it is there, and else from the remote dataset. Any thread may call this."""
        opened = self._open_cached(tar)
        if opened:
            return opened
        with self._download_lock(tar) as descriptor:
            return self._open_cached(tar) or self._fetch(tar, descriptor)

    def _close_evicted(self, keep: str) -> None:
        """An evicted tar takes room for as long as it is open."""
        self._last_sweep = time.monotonic()
        for name, opened in list(self._open.items()):
            if name != keep and not os.fstat(opened.descriptor).st_nlink:
                del self._open[name]

    def _open_tar(self, tar: TarRecord) -> OpenFile:
        self._close_evicted(tar.name)
        return self.bring(tar)

    def opened(self, tar: TarRecord) -> OpenFile:
        if time.monotonic() - self._last_sweep > _SWEEP_SECONDS:
            self._close_evicted(tar.name)  # in a small cache, the one in use would be fetched again for each read
        return super().opened(tar)

    def _discard_copy(self, tar: TarRecord) -> None:
        """Another process may have mended the cache's copy already. A full check tells."""
        super()._discard_copy(tar)
        with self._download_lock(tar):
            try:
                if opened := self._open_cached(tar):
                    checked.check_digest(opened, tar.sha256)
            except (Mismatch, OSError):
                self.cache.file(tar.sha256).unlink(missing_ok=True)

    def is_cached(self, tar: TarRecord) -> bool:
        return tar.name in self._open or self.cache.file(tar.sha256).exists()

    def prefetch(self, tars: Sequence[TarRecord], threads: int) -> None:
        """Fetches several at once. It fills at most half the cache, or they might evict each other unread."""
        wanted: list[TarRecord] = []
        size = 0
        for tar in tars:
            if not self.is_cached(tar) and (not wanted or size + tar.bytes <= self.cache.size / 2):
                wanted.append(tar)
                size += tar.bytes
        if not wanted:
            return
        activity = f"fetching shards of {self.url} into {self.cache}"
        if not self._has_announced:
            self._has_announced = True
            _log.warning("wdsprep: %s: %d (%.1f MB) for the next batch", activity, len(wanted), size / 1e6)
        in_parallel(self._try_to_bring, wanted, threads, activity)

    def _try_to_bring(self, tar: TarRecord) -> None:
        """A tar that is not as recorded is left to its reader, which can tell a change from damage."""
        with contextlib.suppress(DamagedFile):
            self.bring(tar)
