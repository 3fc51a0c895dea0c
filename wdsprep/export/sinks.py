"""Many small files, into a folder or an uncompressed zip."""

import contextlib
import shutil
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

Put = Callable[[str, Iterable[bytes]], None]

_SEE_EXTRA = 0xFFFFFFFF
_JANUARY_1980 = 0x21


@contextlib.contextmanager
def folder_sink(root: Path) -> Iterator[Put]:
    def put(name: str, chunks: Iterable[bytes]) -> None:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        with open(root / name, "wb") as file:
            file.writelines(chunks)

    yield put


@contextlib.contextmanager
def zip_sink(path: Path, comment: Callable[[int], bytes]) -> Iterator[Put]:
    """`zipfile` keeps about 400 bytes a member until the end: 1 GB for ImageNet. Here the directory waits on disk.

    `comment` takes the size of all that precedes it.
    """
    count = 0
    with open(path, "wb") as file, tempfile.TemporaryFile(dir=path.parent) as directory:

        def put(name: str, chunks: Iterable[bytes]) -> None:
            nonlocal count
            raw, start, checksum, size = name.encode(), file.tell(), 0, 0
            file.seek(start + 30 + len(raw) + 20)
            for chunk in chunks:
                checksum, size = zlib.crc32(chunk, checksum), size + file.write(chunk)
            end = file.tell()
            # Version 4.5, no flags, stored; sizes and the offset always stand in a ZIP64 extra field.
            common = struct.pack("<5H3IH", 45, 0, 0, 0, _JANUARY_1980, checksum, _SEE_EXTRA, _SEE_EXTRA, len(raw))
            file.seek(start)
            file.write(b"PK\3\4" + common + struct.pack("<H", 20) + raw + struct.pack("<2H2Q", 1, 16, size, size))
            file.seek(end)
            rest = struct.pack("<4H2I", 28, 0, 0, 0, 0o100644 << 16, _SEE_EXTRA)
            directory.write(b"PK\1\2\x2d\3" + common + rest + raw + struct.pack("<2H3Q", 1, 24, size, size, start))
            count += 1

        yield put
        start, size = file.tell(), directory.tell()
        directory.seek(0)
        shutil.copyfileobj(directory, file)
        file.write(b"PK\6\6" + struct.pack("<Q2H2I4Q", 44, 45, 45, 0, 0, count, count, size, start))
        file.write(b"PK\6\7" + struct.pack("<IQI", 0, start + size, 1))
        file.write(b"PK\5\6" + struct.pack("<4H2I", 0, 0, 0xFFFF, 0xFFFF, _SEE_EXTRA, _SEE_EXTRA))
        file.write(struct.pack("<H", len(text := comment(file.tell() + 2))) + text)
