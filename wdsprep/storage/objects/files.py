"""Object stores, and whatever else fsspec speaks, as a source."""

from collections.abc import Mapping
from typing import Any

from wdsprep.errors import NotDamage
from wdsprep.records import Basis, Span, Version
from wdsprep.storage.addresses import scrub
from wdsprep.storage.liveness import limited_wait
from wdsprep.storage.objects import gcs
from wdsprep.storage.objects.clients import connect
from wdsprep.storage.objects.faults import as_os_errors, http_status, reading

_VERSION_FIELDS = ("ETag", "etag", "md5Hash", "generation", "mtime", "LastModified", "last_modified", "created")


def info_of(url: str) -> Mapping[str, Any]:
    with as_os_errors(url):
        filesystem, path = connect(url)
        return filesystem.info(path)


def stamp_of(info: Mapping[str, Any]) -> Version:
    if gcs.is_object(info):
        return Version(f"generation {info['generation']}")  # its etag would also change with its metadata
    for name in _VERSION_FIELDS:
        if info.get(name):
            value = str(info[name]).strip('"')
            return Version(f"{name} {value}", Basis.ETAG if name == "ETag" else Basis.OTHER)
    return Version()


def read_object(url: str, span: Span | None) -> bytes:
    """One try at a small file, or at a range of a large one."""
    filesystem, path = connect(url, single_try=True)
    start, stop = span or (None, None)
    with reading(url):
        try:
            return filesystem.cat_file(path, start=start, end=stop)
        except Exception as error:
            if http_status(error) == 416:  # the object is shorter
                return b""
            raise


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
