"""A remote dataset's files. Shards are fetched whole and checked before any sample is used."""

import contextlib
import errno
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence

from wdsprep.dataset.files import Files, OpenShard, Span, damaged
from wdsprep.dataset.manifest import ShardEntry
from wdsprep.dataset.remote.checksums import CHUNK, CheckedShard, DamagedCopy, block_checksums
from wdsprep.errors import NotDamage, SourceError, TransientError
from wdsprep.storage.addresses import is_http, scrub
from wdsprep.storage.files import File, read_remote
from wdsprep.storage.retry import retrying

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
    """Each open shard is a temporary file with no name, so not even a killed process leaves one behind."""

    def __init__(self, url: str, max_open: int) -> None:
        super().__init__(_address(url), max_open)
        self.url = scrub(url)

    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), _as_os_errors(f"{self.url}/{name}"):
            return read_remote(f"{self.root}/{name}", span)
        return None

    def _disk_fault(self, fault: str) -> OSError:
        return OSError(f"{tempfile.gettempdir()} {fault}; set TMPDIR to a folder on another disk")

    def _copy_chunks(self, shard: ShardEntry, descriptor: int) -> Iterator[bytes]:
        """One whole download, chunk by chunk as it is written. The stream mends a broken connection by itself."""
        remote = File(f"{self.root}/{shard.name}", shard.name, shard.bytes)
        with open(descriptor, "wb", closefd=False) as copy:
            copy.seek(0)
            # NotDamage says that the size or the stamp is not what it was, which the checksum then shows.
            # From an object store it is a refusal that the user must see.
            changes = [NotDamage] if is_http(self.root) else []
            with _as_os_errors(f"{self.url}/{shard.name}"), contextlib.suppress(*changes), remote.open() as source:
                while chunk := source.read(CHUNK):
                    copy.write(chunk)
                    yield chunk

    def _download(self, shard: ShardEntry, descriptor: int) -> bytes:
        """Writes the shard to `descriptor`, and returns the checksums of its blocks."""

        def attempt() -> bytes:
            checksums = block_checksums(shard, self._copy_chunks(shard, descriptor))
            if checksums is None:
                raise TransientError("does not have its checksum")
            return checksums

        try:
            return retrying(attempt, _TRIES_FOR_A_CHECKSUM)
        except FileNotFoundError:
            raise damaged(shard.name, "is missing") from None
        except TransientError as fault:
            raise damaged(shard.name, str(fault)) from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise self._disk_fault(f"has no room for the {shard.bytes:,} bytes of {shard.name}") from None
            raise

    def _open_shard(self, shard: ShardEntry) -> OpenShard:
        with tempfile.TemporaryFile() as file:
            checksums = self._download(shard, file.fileno())
            return CheckedShard(os.dup(file.fileno()), shard, checksums)

    def _distrust(self, shard: ShardEntry) -> None:
        """Makes sure that the next read does not use a damaged copy."""
        del self._open[shard.name]

    def pieces(self, shard: ShardEntry, spans: Sequence[Span], stray: bool = False) -> list[bytes]:
        for _ in range(_TRIES_FOR_A_CHECKSUM):
            try:
                return super().pieces(shard, spans)
            except DamagedCopy:
                _log.warning("wdsprep: the local copy of %s/%s is damaged, and will be replaced", self.url, shard.name)
                self._distrust(shard)
        raise self._disk_fault(f"keeps damaging the copy of {shard.name}")
