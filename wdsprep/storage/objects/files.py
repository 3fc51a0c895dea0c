"""Object stores, and whatever else fsspec speaks, as a source."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import fsspec

from wdsprep.errors import NotDamage, SourceError, TransientError, UsageError, describe, missing_extra
from wdsprep.records import Basis, Version
from wdsprep.storage.addresses import scrub, without_credentials
from wdsprep.storage.liveness import limited_wait
from wdsprep.storage.objects import gcs
from wdsprep.storage.retry import TooManyRequests, network_timeout

_EXTRAS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gs"), "gcs": ("gcsfs", "gs")}
S3_PROTOCOLS = ("s3", "s3a")
_VERSION_FIELDS = ("ETag", "etag", "md5Hash", "generation", "mtime", "LastModified", "last_modified", "created")


def _limit_tries(filesystem: Any, timeout: float) -> None:
    """s3fs and botocore would each repeat a request in silence, and their tries multiply."""
    filesystem.retries = 1
    limits = {"connect_timeout": timeout, "read_timeout": timeout, "retries": {"total_max_attempts": 1}}
    filesystem.config_kwargs = filesystem.config_kwargs | limits


def _new_filesystem(root: str) -> Any:
    """With no listings cache, which would hide other nodes' writes."""
    options = {"use_listings_cache": False, "skip_instance_cache": True}
    if root.partition("://")[0] in gcs.PROTOCOLS:
        return gcs.filesystem(**options)
    return fsspec.core.url_to_fs(root, **options)[0]


@functools.cache
def _filesystem(root: str, process: int, single_try: bool, timeout: float) -> Any:
    """One per process, since they break in a fork."""
    protocol = root.partition("://")[0]
    try:
        filesystem = _new_filesystem(root)
    except ImportError as error:
        if protocol in _EXTRAS:
            raise missing_extra(f"{protocol}://", *_EXTRAS[protocol]) from error
        raise UsageError(f"{protocol}:// needs another package: {error}") from error
    except ValueError as error:
        raise UsageError(f"cannot open {scrub(root)}: {without_credentials(str(error))}") from error
    if single_try and protocol in S3_PROTOCOLS:
        _limit_tries(filesystem, timeout)
    return filesystem


def connect(url: str, single_try: bool = False) -> tuple[Any, str]:
    """The file system and the path in it. `single_try` is for a caller that repeats its requests by itself."""
    filesystem = _filesystem("/".join(url.split("/")[:3]), os.getpid(), single_try, network_timeout())
    return filesystem, filesystem._strip_protocol(url)


def is_denial(error: Exception) -> bool:
    return isinstance(error, PermissionError) or "Credentials" in type(error).__name__ or gcs.is_denial(error)


@contextlib.contextmanager
def as_os_errors(url: str) -> Iterator[None]:
    """The stores' clients raise their own kinds."""
    try:
        yield
    except (FileNotFoundError, FileExistsError, UsageError):
        raise
    except Exception as error:
        message = f"{scrub(url)}: {without_credentials(describe(error))}"
        if is_denial(error):
            raise PermissionError(f"{message}; check the store's credentials") from None
        raise OSError(message) from None


def info_of(url: str) -> Mapping[str, Any]:
    with as_os_errors(url):
        filesystem, path = connect(url)
        return filesystem.info(path)


def stamp_of(info: Mapping[str, Any]) -> Version:
    if gcs.is_object(info):
        return Version(gcs.stamp(info))
    for name in _VERSION_FIELDS:
        if info.get(name):
            value = str(info[name]).strip('"')
            return Version(f"{name} {value}", Basis.ETAG if name == "ETag" else Basis.OTHER)
    return Version()


class ObjectRefused(SourceError):
    """An answer that another try would not change. `status` is the HTTP status that means the same."""

    def __init__(self, error: FileNotFoundError | PermissionError) -> None:
        super().__init__(f"{type(error).__name__}: {without_credentials(str(error))}")
        self.status = 403 if isinstance(error, PermissionError) else 404


def _asks_for_fewer_requests(error: BaseException | None) -> bool:
    """gcsfs's errors have the status as their `code`. Those of s3fs come from botocore's, which hold the answer."""
    if error is None:
        return False
    answer = getattr(error, "response", None)
    if isinstance(answer, dict):
        status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status == 429 or answer.get("Error", {}).get("Code") == "SlowDown"
    return getattr(error, "code", None) == 429 or _asks_for_fewer_requests(error.__cause__ or error.__context__)


@contextlib.contextmanager
def reading(url: str) -> Iterator[None]:
    """Sorts a store's errors into those that last and those that may pass."""
    try:
        with as_os_errors(url):
            yield
    except (FileNotFoundError, PermissionError) as error:
        raise ObjectRefused(error) from None
    except OSError as error:
        fault = TooManyRequests if _asks_for_fewer_requests(error) else TransientError
        raise fault(str(error)) from None


def read_object(url: str, span: tuple[int, int] | None) -> bytes:
    """One try at a small file, or at a range of a large one."""
    filesystem, path = connect(url, single_try=True)
    start, stop = span or (None, None)
    with reading(url):
        return filesystem.cat_file(path, start=start, end=stop)


def _check_readable(url: str, info: Mapping[str, Any], stamp: Version) -> None:
    encoding = gcs.content_encoding(info)
    if encoding:
        name = scrub(url).split("/", 3)[-1]
        raise NotDamage(
            f"{name} is stored with Content-Encoding: {encoding}, so the store does not tell its real size and it "
            "would be cut short; upload it again without that encoding (gsutil's -z or -Z), or name a local copy"
        )
    now = stamp_of(info)
    if stamp and now != stamp:
        raise NotDamage(f"it changed while the job was running ({stamp.text}, now {now.text})")


class ObjectDownload:
    def __init__(self, url: str, offset: int, stamp: Version) -> None:
        filesystem, path = connect(url)
        options: dict[str, Any] = {"block_size": 16 * 2**20}
        if url.partition("://")[0] in gcs.PROTOCOLS:
            options["cache_type"] = "readahead"  # by default, gcsfs may fetch hundreds of megabytes ahead for each file
        with reading(url):
            self._file = filesystem.open(path, "rb", **options)
            info = getattr(self._file, "details", None) or filesystem.info(path)
            self._file.seek(offset)
        self._url, self.position = url, offset
        try:
            _check_readable(url, info, stamp)
        except NotDamage:
            self.close()
            raise

    def read(self, size: int) -> bytes:
        with reading(self._url), limited_wait():  # it gives no sign until a whole block has come
            data = self._file.read(size)
        self.position += len(data)
        return data

    def close(self) -> None:
        self._file.close()
