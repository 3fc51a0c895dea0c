"""Opening a zip."""

import contextlib
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator

from wdsprep.errors import UsageError, describe
from wdsprep.storage.files import File

ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, struct.error, NotImplementedError)


@contextlib.contextmanager
def open_zip(file: File) -> Iterator[zipfile.ZipFile]:
    try:
        with file.open() as handle, zipfile.ZipFile(handle) as archive:
            if any(info.flag_bits & 1 for info in archive.infolist()):
                raise UsageError(f"{file.name} is encrypted; unpack it first")
            yield archive
    except ZIP_DAMAGE as error:
        raise UsageError(f"{file.name} is cut off or damaged ({describe(error)}); fetch it again") from None
