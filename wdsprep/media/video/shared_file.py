"""A file as the decoders get it."""

import os
from typing import BinaryIO


class SharedFile:
    """Has a position of its own, so that several decoders can read one file.

    A decoder would report a failed disk or connection as damage, or as the video's end. So such a fault is
    kept from it, and `raise_fault` is called after each use.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._place = file, 0
        self._length = file.seek(0, os.SEEK_END)
        self._fault: Exception | None = None

    def read(self, count: int = -1) -> bytes:
        if self._fault or self._place >= self._length:
            return b""
        try:
            self._file.seek(self._place)
            data = self._file.read(count)
        except Exception as error:
            self._fault = error
            return b""
        self._place += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        place = offset + (0, self._place, self._length)[whence]
        if not 0 <= place < 2**63:
            return -1
        self._place = place
        return place

    def tell(self) -> int:
        return self._place

    def raise_fault(self) -> None:
        if self._fault:
            raise self._fault
