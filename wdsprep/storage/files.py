"""A source file, wherever it lies, and the ways to open it."""

import functools
import io
import os
from dataclasses import asdict, dataclass
from typing import Any, BinaryIO

from wdsprep.errors import NotDamage
from wdsprep.storage.addresses import is_http, is_url, public_name
from wdsprep.storage.streams import CommandOutput, ReadAhead, Resuming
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

    @classmethod
    def at(cls, location: str) -> "File":
        """One file by its exact path or URL."""
        if not is_url(location):
            return cls.local(location)
        if is_http(location):
            from wdsprep.storage import http

            return cls(location, public_name(location), *http.stat(location))
        from wdsprep.storage import objects

        with objects.as_os_errors(location):
            filesystem, path = objects.connect(location)
            info = filesystem.info(path)
        return cls(location, public_name(location), info["size"], objects.version_of(info))

    @property
    def is_local(self) -> bool:
        return self.location.startswith("/")

    @property
    def identity(self) -> str:
        return ", ".join(filter(None, ["" if self.size is None else f"{self.size} bytes", self.version]))

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def _remote(self) -> io.RawIOBase:
        if self.location.startswith("pipe:"):
            return CommandOutput(self.location.removeprefix("pipe:"))
        if is_http(self.location):
            from wdsprep.storage.http import HttpDownload

            # A Hub file is pinned by its commit, and its ETag is the CDN's own.
            expected = {"size": self.size, "version": "" if self.name.startswith("hf://") else self.version}
            return Resuming(functools.partial(HttpDownload, self.location, expected=expected), self.size)
        from wdsprep.storage.objects import ObjectDownload

        return Resuming(functools.partial(ObjectDownload, self.location, version=self.version), self.size)

    def open(self, ahead: bool = False) -> BinaryIO:
        """Seekable, unless it is a pipe or `ahead` asks for a stream that is read ahead of its use."""
        if not self.is_local:
            return io.BufferedReader(ReadAhead(self._remote()) if ahead else self._remote(), 2**16)
        if File.local(self.location).identity != self.identity:
            raise NotDamage("it changed while the job was running")
        return open(self.location, "rb")

    def head(self) -> bytes:
        with self.open() as file:
            return file.read(4096)
