"""A source file, wherever it lies, and the ways to open it."""

import os
from dataclasses import asdict, dataclass
from typing import Any, BinaryIO

from wdsprep.errors import SourceError
from wdsprep.text import storable


@dataclass(frozen=True, slots=True)
class File:
    location: str  # may hold credentials
    name: str  # does not
    size: int | None = None
    version: str = ""

    @classmethod
    def local(cls, path: str) -> "File":
        status = os.stat(path)
        path = os.path.abspath(path)
        return cls(path, storable(path), status.st_size, f"modified {status.st_mtime_ns} ns")

    @property
    def is_local(self) -> bool:
        return self.location.startswith("/")

    @property
    def identity(self) -> str:
        return ", ".join(filter(None, ["" if self.size is None else f"{self.size} bytes", self.version]))

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def open(self) -> BinaryIO:
        """Seekable, unless it is a pipe."""
        if File.local(self.location).identity != self.identity:
            raise SourceError("it changed while the job was running")
        return open(self.location, "rb")

    def head(self) -> bytes:
        with self.open() as file:
            return file.read(4096)
