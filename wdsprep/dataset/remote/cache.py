"""A remote dataset's files, behind a bounded cache on the local disk.

A shard's files are named after its SHA-256:

    SHA.shard            the shard, byte for byte
    SHA.shard-checksums  the checksums of its blocks; if they are missing, the shard is checked in full to make them
    SHA.shard-download   a download in progress, which is also the lock that keeps others from repeating it
"""

import contextlib
import logging
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from wdsprep.dataset.files import OpenShard, Span, damaged
from wdsprep.dataset.manifest import ShardEntry
from wdsprep.dataset.remote.checksums import CHUNK, CheckedShard, block_checksums, checksums_size
from wdsprep.dataset.remote.files import RemoteFiles
from wdsprep.dataset.remote.locks import is_at, locked
from wdsprep.dataset.remote.parallel import in_parallel
from wdsprep.dataset.remote.quota import Quota
from wdsprep.storage.retry import on_too_many_requests

_SHARD, _CHECKSUMS, _DOWNLOAD = ".shard", ".shard-checksums", ".shard-download"
_ABANDONED_SECONDS = 3600

_log = logging.getLogger(__name__)


class _OverQuota(Exception):
    """Ends the tries at a single sample."""


class CachedFiles(RemoteFiles):
    """Whole shards are fetched, checked and kept. Processes on one machine share the cache."""

    cache_bytes: int

    def __init__(self, url: str, cache: str | os.PathLike[str] | None, cache_bytes: int, max_open: int) -> None:
        super().__init__(url, max_open)
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        self.cache, self.cache_bytes = Path(cache or Path(home, "wdsprep")), cache_bytes
        self._last_sweep, self._has_announced = 0.0, False
        self.quota = Quota(url, self.cache / "locks")

    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes | None:
        with on_too_many_requests(self.quota.note_refusal):
            return super().read(name, span)

    def read_single(self, shard: ShardEntry, start: int, stop: int) -> bytes | None:
        """One sample's bytes, straight from the server. None if it has a quota, or does not give that range."""

        def give_up() -> None:
            self.quota.note_refusal()
            raise _OverQuota

        if self.quota.applies():
            return None
        with contextlib.suppress(_OverQuota), on_too_many_requests(give_up):
            data = super().read(shard.name, (start, stop))
            if data and len(data) == stop - start:
                return data
        return None

    def _path(self, shard: ShardEntry, suffix: str = _SHARD) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", shard.sha256):
            raise damaged(shard.name, "has no checksum in the manifest")
        return self.cache / f"{shard.sha256}{suffix}"

    def _disk_fault(self, fault: str) -> OSError:
        return OSError(f"the cache {self.cache} {fault}; choose a cache_dir on another disk")

    def _room_lock(self) -> contextlib.AbstractContextManager[int]:
        """Held while the cache's files are counted, so that two downloads do not take the same room."""
        return locked(self.cache / "locks" / "room", f"making room in {self.cache}")

    def _make_room(self, needed: int) -> None:
        """The least recently used go first. A download in progress counts at its full size."""
        statuses = {}
        for path in self.cache.glob(f"*{_SHARD}*"):
            with contextlib.suppress(FileNotFoundError):
                statuses[path] = path.stat()
        excess = sum(status.st_size for status in statuses.values()) + needed - self.cache_bytes
        for path, status in sorted(statuses.items(), key=lambda entry: entry[1].st_mtime_ns):
            if excess <= 0:
                return
            victims = []
            if path.suffix == _SHARD:
                victims = [path, path.with_suffix(_CHECKSUMS)]
            elif status.st_mtime < time.time() - _ABANDONED_SECONDS:
                belongs_to_a_shard = path.suffix == _CHECKSUMS and path.with_suffix(_SHARD) in statuses
                if not belongs_to_a_shard:
                    victims = [path]
            for victim in statuses.keys() & victims:
                victim.unlink(missing_ok=True)
                excess -= statuses[victim].st_size

    def _open_cached(self, shard: ShardEntry) -> OpenShard | None:
        """None unless the cache has the shard and its checksums. This takes no lock."""
        try:
            checksums = self._path(shard, _CHECKSUMS).read_bytes()
            if len(checksums) != checksums_size(shard):
                return None
            opened = CheckedShard(os.open(self._path(shard), os.O_RDONLY), shard, checksums)
        except OSError:
            return None
        with contextlib.suppress(OSError):  # another user's file
            os.utime(opened.descriptor)
        return opened

    def _check_in_full(self, shard: ShardEntry, lock: int) -> OpenShard | None:
        """Makes the checksums of a sound shard that has none, and deletes a shard that is not sound."""

        def chunks(file: BinaryIO) -> Iterator[bytes]:
            while chunk := file.read(CHUNK):
                os.utime(lock)  # shows progress to those who wait
                yield chunk

        try:
            with open(self._path(shard), "rb") as file:
                checksums = block_checksums(shard, chunks(file))
                if checksums is not None:
                    self._save_checksums(shard, checksums)
                    os.utime(file.fileno())
                    return CheckedShard(os.dup(file.fileno()), shard, checksums)
        except FileNotFoundError:
            return None
        except OSError:  # what cannot be read is fetched again too
            pass
        self._path(shard).unlink(missing_ok=True)
        return None

    def _save_checksums(self, shard: ShardEntry, checksums: bytes) -> None:
        with contextlib.suppress(OSError):  # without them, the next reader checks the shard in full
            self._path(shard, _CHECKSUMS).write_bytes(checksums)

    def _fetch(self, shard: ShardEntry, descriptor: int) -> OpenShard:
        """`descriptor` is the shard's locked download."""
        with self._room_lock():
            os.ftruncate(descriptor, 0)  # a killed process may have left a part
            self._make_room(shard.bytes + checksums_size(shard))
            os.ftruncate(descriptor, shard.bytes + checksums_size(shard))
        with on_too_many_requests(self.quota.note_refusal):
            checksums = self._download(shard, descriptor)
        with self._room_lock():
            download = self._path(shard, _DOWNLOAD)
            if is_at(descriptor, download):  # or else this process stalled, and another has taken over
                os.ftruncate(descriptor, shard.bytes)
                self._save_checksums(shard, checksums)
                download.replace(self._path(shard))
        return CheckedShard(os.dup(descriptor), shard, checksums)

    def _obtain(self, shard: ShardEntry) -> OpenShard:
        """From the cache if it is there, and else from the remote dataset. Any thread may call this."""
        opened = self._open_cached(shard)
        if opened:
            return opened
        download = self._path(shard, _DOWNLOAD)
        with locked(download, f"fetching {self.url}/{shard.name} into {self.cache}") as descriptor:
            try:
                opened = self._open_cached(shard) or self._check_in_full(shard, descriptor)
                return opened or self._fetch(shard, descriptor)
            finally:
                if is_at(descriptor, download):
                    download.unlink(missing_ok=True)

    def _close_evicted(self) -> None:
        """An evicted shard takes room for as long as it is open."""
        self._last_sweep = time.monotonic()
        for name, opened in list(self._open.items()):
            if not os.fstat(opened.descriptor).st_nlink:
                del self._open[name]

    def _open_shard(self, shard: ShardEntry) -> OpenShard:
        self._close_evicted()
        return self._obtain(shard)

    def _distrust(self, shard: ShardEntry) -> None:
        """The fault may lie in the checksums, or another process may have mended it. A full check will tell."""
        super()._distrust(shard)
        self._path(shard, _CHECKSUMS).unlink(missing_ok=True)

    def is_cached(self, shard: ShardEntry) -> bool:
        return shard.name in self._open or (self._path(shard).exists() and self._path(shard, _CHECKSUMS).exists())

    def bring(self, shard: ShardEntry) -> None:
        """Puts the shard into the cache, and does not keep it open. Any thread may call this."""
        self._obtain(shard)

    def prefetch(self, shards: Sequence[ShardEntry], threads: int) -> None:
        """Fetches several at once. It fills at most half the cache, or they might evict each other unread."""
        wanted: list[ShardEntry] = []
        size = 0
        for shard in shards:
            if not self.is_cached(shard) and (not wanted or size + shard.bytes <= self.cache_bytes / 2):
                wanted.append(shard)
                size += shard.bytes
        if not wanted:
            return
        activity = f"fetching shards of {self.url} into {self.cache}"
        if all(self._path(shard).exists() for shard in wanted):
            activity = f"checking shards of {self.url} in {self.cache}"
        if not self._has_announced:
            self._has_announced = True
            _log.warning("wdsprep: %s: %d (%.1f MB) for the next batch", activity, len(wanted), size / 1e6)
        in_parallel(self.bring, wanted, threads, activity)

    def pieces(self, shard: ShardEntry, spans: Sequence[Span], stray: bool = False) -> list[bytes]:
        if stray and not self._path(shard).exists():
            start, stop = min(offset for offset, _ in spans), max(offset + size for offset, size in spans)
            if data := self.read_single(shard, start, stop):
                return [data[offset - start : offset - start + size] for offset, size in spans]
        pieces = super().pieces(shard, spans)
        if time.monotonic() - self._last_sweep > 5:
            current = self._open[shard.name]
            self._close_evicted()
            self._open[shard.name] = current  # in a small cache, it would otherwise be fetched again for the next read
        return pieces
