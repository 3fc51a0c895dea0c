"""Opening a zip."""

import contextlib
import lzma
import struct
import sys
import zipfile
import zlib
from collections.abc import Iterator

from wdsprep.errors import UsageError, describe
from wdsprep.storage.files import File

ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, struct.error, NotImplementedError)

_READABLE_METHODS = {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA}
if sys.version_info >= (3, 14):
    _READABLE_METHODS.add(zipfile.ZIP_ZSTANDARD)
_METHOD_NAMES = {9: "Deflate64, as Windows Explorer packs large zips", 93: "Zstandard", 95: "XZ", 98: "PPMd"}


def _check_readable(archive: zipfile.ZipFile, name: str) -> None:
    for info in archive.infolist():
        if info.flag_bits & 1:
            raise UsageError(f"{name} is encrypted; unpack it first")
        if info.compress_type not in _READABLE_METHODS and not info.is_dir():
            method = _METHOD_NAMES.get(info.compress_type, f"method {info.compress_type}")
            raise UsageError(
                f"{name} holds {info.filename} in a compression that Python cannot read ({method}); "
                "unpack it with 7-Zip or unzip and name the folder, or pack it again with `zip -r`"
            )


@contextlib.contextmanager
def open_zip(file: File) -> Iterator[zipfile.ZipFile]:
    try:
        with file.open() as handle, zipfile.ZipFile(handle) as archive:
            _check_readable(archive, file.name)
            yield archive
    except ZIP_DAMAGE as error:
        raise UsageError(f"{file.name} is cut off or damaged ({describe(error)}); fetch it again") from None
