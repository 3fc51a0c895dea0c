"""Object stores, and whatever else fsspec speaks, as a source and as the output folder."""

import contextlib
import errno
import functools
import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import fsspec

from wdsprep.errors import NotDamage, SourceError, TransientError, UsageError, describe, missing_extra
from wdsprep.format import layout
from wdsprep.records import Basis, Version
from wdsprep.storage.addresses import fingerprint, scrub, scrub_text
from wdsprep.storage.folder import Folder, Temporary

_EXTRAS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gs"), "gcs": ("gcsfs", "gs")}
_WHOLE_OR_NOTHING = ("s3", "s3a", "gs", "gcs", "az", "abfs", "oss")  # an upload appears only when complete
_VERSION_FIELDS = ("ETag", "etag", "md5Hash", "generation", "mtime", "LastModified", "last_modified", "created")


@functools.cache
def _filesystem(root: str, process: int) -> Any:
    """One per process, since they break in a fork. No listings cache: it would hide other nodes' writes."""
    protocol = root.partition("://")[0]
    try:
        return fsspec.core.url_to_fs(root, use_listings_cache=False, skip_instance_cache=True)[0]
    except ImportError as error:
        if protocol in _EXTRAS:
            raise missing_extra(f"{protocol}://", *_EXTRAS[protocol]) from error
        raise UsageError(f"{protocol}:// needs another package: {error}") from error
    except ValueError as error:
        raise UsageError(f"cannot open {scrub(root)}: {scrub_text(str(error))}") from error


def connect(url: str) -> tuple[Any, str]:
    filesystem = _filesystem("/".join(url.split("/")[:3]), os.getpid())
    return filesystem, filesystem._strip_protocol(url)


@contextlib.contextmanager
def as_os_errors(url: str) -> Iterator[None]:
    """The stores' clients raise their own kinds."""
    try:
        yield
    except (FileNotFoundError, FileExistsError, UsageError):
        raise
    except Exception as error:
        denied = isinstance(error, PermissionError) or "Credentials" in type(error).__name__
        message = f"{scrub(url)}: {scrub_text(describe(error))}"
        if denied:
            raise PermissionError(f"{message}; check the store's credentials") from None
        raise OSError(message) from None


def stamp_of(info: Mapping[str, Any]) -> Version:
    for name in _VERSION_FIELDS:
        if info.get(name):
            value = str(info[name]).strip('"')
            return Version(f"{name} {value}", Basis.ETAG if name == "ETag" else Basis.OTHER)
    return Version()


class ObjectRefused(SourceError):
    """An answer that another try would not change. `status` is the HTTP status that means the same."""

    def __init__(self, error: FileNotFoundError | PermissionError) -> None:
        super().__init__(f"{type(error).__name__}: {scrub_text(str(error))}")
        self.status = 403 if isinstance(error, PermissionError) else 404


@contextlib.contextmanager
def reading(url: str) -> Iterator[None]:
    """Sorts a store's errors into those that last and those that may pass."""
    try:
        with as_os_errors(url):
            yield
    except (FileNotFoundError, PermissionError) as error:
        raise ObjectRefused(error) from None
    except OSError as error:
        raise TransientError(str(error)) from None


def read_object(url: str, span: tuple[int, int] | None) -> bytes:
    """One try at a small file, or at a range of a large one."""
    filesystem, path = connect(url)
    start, stop = span or (None, None)
    with reading(url):
        return filesystem.cat_file(path, start=start, end=stop)


class ObjectDownload:
    def __init__(self, url: str, offset: int, stamp: Version) -> None:
        filesystem, path = connect(url)
        with reading(url):
            self._file = filesystem.open(path, "rb", block_size=16 * 2**20)
            now = stamp_of(getattr(self._file, "details", None) or filesystem.info(path))
            self._file.seek(offset)
        self._url, self.position = url, offset
        if stamp and now != stamp:
            raise NotDamage(f"it changed while the job was running ({stamp.text}, now {now.text})")

    def read(self, size: int) -> bytes:
        with reading(self._url):
            data = self._file.read(size)
        self.position += len(data)
        return data

    def close(self) -> None:
        self._file.close()


class ObjectFolder(Folder):
    """Files are spooled on the local disk and uploaded whole."""

    def __init__(self, url: str) -> None:
        self._location, self.url = url.rstrip("/"), scrub(url).rstrip("/")
        self._protocol = url.partition("://")[0]
        if self._protocol in ("http", "https", "hf"):
            raise UsageError(f"cannot write to {self.url}; name a local folder or an object store such as s3://")
        if any(mark in self.url for mark in "*?["):  # fsspec would take it for a pattern when it deletes
            raise UsageError(f"cannot write to {self.url}; choose a name without *, ? and [")
        self.spool = Path(tempfile.gettempdir(), f"wdsprep-{os.getuid()}-{fingerprint(self.url)}")

    @contextlib.contextmanager
    def _at(self, name: str) -> Iterator[tuple[Any, str]]:
        with as_os_errors(self.url):
            yield connect(f"{self._location}/{name}".rstrip("/"))

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), self._at(name) as (filesystem, path):
            return filesystem.cat_file(path)
        return None

    def _entries(self, directory: str) -> dict[str, int]:
        with contextlib.suppress(FileNotFoundError), self._at(directory) as (filesystem, path):
            return {e["name"].rstrip("/").rpartition("/")[2]: e["size"] for e in filesystem.ls(path, detail=True)}
        return {}

    def names(self, directory: str = "") -> list[str]:
        return list(self._entries(directory))

    def sizes(self) -> dict[str, int]:
        return self._entries("")

    def exists(self, name: str) -> bool:
        with contextlib.suppress(FileNotFoundError), self._at(name) as (filesystem, path):
            return bool(filesystem.info(path))  # `exists` would take a network fault for a no
        return False

    def publish(self, temporary: Temporary, name: str) -> None:
        first = name
        if self._protocol not in _WHOLE_OR_NOTHING:
            first = f"{layout.TEMPORARY}/{uuid.uuid4().hex}"
        with self._at(first) as (filesystem, path):
            self._make_parent(filesystem, path)
            filesystem.put_file(str(temporary.path), path)
        if first != name:
            self.move(first, name)

    def _make_parent(self, filesystem: Any, path: str) -> None:
        if self._protocol not in _WHOLE_OR_NOTHING:
            filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)

    def create(self, name: str, data: bytes) -> bool:
        if self.exists(name):
            return False
        if self._protocol not in _WHOLE_OR_NOTHING:
            self.write(name, data)
            return True
        with self._at(name) as (filesystem, path):
            try:
                filesystem.pipe_file(path, data, mode="create")
            except OSError as error:
                if self.exists(name):  # stores word a lost race in several ways
                    return False
                if error.errno != errno.ENOSYS:
                    raise
                filesystem.pipe_file(path, data)  # this one has no conditional writes
        return True

    def move(self, old: str, new: str) -> None:
        with self._at(old) as (filesystem, source), self._at(new) as (_, target):
            self._make_parent(filesystem, target)
            filesystem.mv(source, target)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._at(name) as (filesystem, path):
            if filesystem.info(path)["type"] == "file":
                filesystem.rm_file(path)  # `rm` would hide a refusal
            else:
                filesystem.rm(path, recursive=True)

    def local_copy(self, name: str) -> Path:
        """For files that never change under one name."""
        copy = self.spool / name.replace("/", "-")
        if not copy.exists():
            temporary = self.temporary()
            try:
                with self._at(name) as (filesystem, path):
                    filesystem.get_file(path, str(temporary.path))
                temporary.path.replace(copy)
            finally:
                temporary.discard()
        return copy

    def location(self, name: str) -> str:
        return f"{self._location}/{name}"
