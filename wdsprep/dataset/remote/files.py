"""A remote dataset's files. A tar is fetched whole, and its digest is checked as it comes."""

import contextlib
import errno
import hashlib
import logging
import os
import posixpath
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from wdsprep.dataset import layout
from wdsprep.dataset.files import CHUNK, Files, Mismatch, OpenFile, damaged
from wdsprep.dataset.manifest import TarRecord
from wdsprep.dataset.remote.folder import CacheFolder
from wdsprep.errors import NotDamage, SourceError, TransientError
from wdsprep.records import Span
from wdsprep.storage.addresses import is_http, scrub
from wdsprep.storage.files import File, read_remote
from wdsprep.storage.retry import retrying

T = TypeVar("T")

_TRIES_FOR_A_CHECKSUM = 3

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def _as_os_errors(what: str) -> Iterator[None]:
    """A trainer knows nothing of sources and units, so it gets Python's own errors."""
    try:
        yield
    except SourceError as error:
        status = getattr(error, "status", None)
        if status in (404, 410):
            raise FileNotFoundError(what) from None
        if status in (401, 403):
            raise PermissionError("the server refuses access to the dataset; check your credentials") from None
        raise OSError(f"cannot fetch {what}: {error}") from None


def _address(url: str) -> str:
    """On the Hub, a file's own URL takes one request. Through fsspec it takes an API call, and one for each block."""
    if not url.startswith("hf://datasets/"):
        return url
    from wdsprep.storage.http.hub import folder_url

    return folder_url(url)


class RemoteFiles(Files):
    """A subclass says where the copies of the tars lie."""

    is_remote = True

    def __init__(self, url: str, max_open: int, cache: CacheFolder | None = None) -> None:
        super().__init__(_address(url), max_open, cache)
        self.url = scrub(url)

    def read(self, name: str, span: Span | None = None) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), _as_os_errors(f"{self.url}/{name}"):
            return read_remote(f"{self.root}/{name}", span)
        return None

    def _disk_fault(self, fault: str) -> OSError:
        return OSError(f"{tempfile.gettempdir()} {fault}; set TMPDIR to a folder on another disk")

    def _copy_chunks(self, tar: TarRecord, place: str, descriptor: int) -> Iterator[bytes]:
        """One whole download, chunk by chunk as it is written. The stream mends a broken connection by itself."""
        # In a store, a file that ends early is another file, and no broken connection to wait for.
        remote = File(f"{self.root}/{place}", tar.name, tar.bytes if is_http(self.root) else None)
        with open(descriptor, "wb", closefd=False) as copy:
            copy.seek(0)
            # NotDamage says that the size or the stamp is not what it was, which the checksum then shows.
            # From an object store it is a refusal that the user must see.
            changes = [NotDamage] if is_http(self.root) else []
            with _as_os_errors(f"{self.url}/{tar.name}"), contextlib.suppress(*changes), remote.open() as source:
                while chunk := source.read(min(CHUNK, tar.bytes - copy.tell())):
                    copy.write(chunk)
                    yield chunk

    def _download(self, tar: TarRecord, descriptor: int) -> None:
        """Writes the tar to `descriptor`, and checks its digest."""

        def fetch(place: str) -> None:
            digest = hashlib.sha256()
            for chunk in self._copy_chunks(tar, place, descriptor):
                digest.update(chunk)
            if digest.hexdigest() != tar.sha256:
                raise TransientError("does not have its checksum")
            os.ftruncate(descriptor, tar.bytes)  # an earlier try may have brought more

        def attempt() -> None:
            try:
                fetch(tar.name)
            except (FileNotFoundError, TransientError) as fault:
                try:
                    fetch(layout.aside(tar.name, tar.sha256))
                except (FileNotFoundError, PermissionError):
                    raise fault from None

        try:
            retrying(attempt, _TRIES_FOR_A_CHECKSUM)
        except FileNotFoundError:
            raise damaged(tar.name, "is missing") from None
        except TransientError as fault:
            raise damaged(tar.name, str(fault)) from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise self._disk_fault(f"has no room for the {tar.bytes:,} bytes of {tar.name}") from None
            raise

    def _discard_copy(self, tar: TarRecord) -> None:
        self._open.pop(tar.name, None)

    def with_sound_copy(self, tar: TarRecord, read: Callable[..., T], *arguments: Any) -> T:
        """The copy had its digest when it came, so a fault in it is the local disk's."""
        for _ in range(_TRIES_FOR_A_CHECKSUM):
            opened = self.opened(tar)
            try:
                return read(opened, *arguments)
            except (Mismatch, OSError) as error:
                if isinstance(error, OSError) and error.errno not in (errno.EIO, errno.ESTALE):
                    raise
            _log.warning("wdsprep: the local copy of %s/%s is damaged, and will be replaced", self.url, tar.name)
            self._discard_copy(tar)
        raise self._disk_fault(f"keeps damaging the copy of {tar.name}")


class TemporaryCopies(RemoteFiles):
    """Each open tar is a temporary file with no name, so not even a killed process leaves one behind."""

    def _has_room_for(self, tar: TarRecord) -> bool:
        """A shard counts as one with its groups, since they are read in turns."""
        return len({posixpath.basename(name) for name in (*self._open, tar.name)}) <= self._max_open

    def _open_tar(self, tar: TarRecord) -> OpenFile:
        with tempfile.TemporaryFile() as file:
            self._download(tar, file.fileno())
            return OpenFile(os.dup(file.fileno()))
