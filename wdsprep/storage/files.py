"""A source file, wherever it lies, and the ways to open it."""

import functools
import io
import os
from dataclasses import dataclass
from typing import BinaryIO

from wdsprep.errors import NotDamage, SourceError
from wdsprep.records import Basis, Span, Version
from wdsprep.storage.addresses import fingerprint, is_http, is_url, public_name
from wdsprep.storage.retry import retrying
from wdsprep.storage.streams.command import CommandOutput
from wdsprep.storage.streams.prefetch import ReadAhead
from wdsprep.storage.streams.resuming import Resuming
from wdsprep.text import storable


@dataclass(frozen=True, slots=True)
class File:
    location: str  # may hold credentials
    name: str  # does not
    size: int | None = None
    stamp: Version = Version()  # an ETag or a time

    @classmethod
    def local(cls, path: str) -> "File":
        status = os.stat(path)
        path = os.path.abspath(path)
        return cls(path, storable(path), status.st_size, Version(f"modified {status.st_mtime_ns} ns", Basis.LOCAL_TIME))

    @classmethod
    def command(cls, location: str) -> "File":
        """What a pipe: source prints."""
        stamp = Version(f"command {fingerprint(location)}", Basis.COMMAND)
        return cls(location, storable(public_name(location)), None, stamp)

    @classmethod
    def at(cls, location: str) -> "File":
        """One file by its exact path or URL."""
        if not is_url(location):
            return cls.local(location)
        if is_http(location):
            from wdsprep.storage.http import files as http

            return cls(location, public_name(location), *http.stat(location))
        from wdsprep.storage.objects import files as objects

        info = objects.info_of(location)
        return cls(location, public_name(location), info["size"], objects.stamp_of(info))

    @property
    def is_local(self) -> bool:
        return self.location.startswith("/")

    @property
    def is_command(self) -> bool:
        return self.location.startswith("pipe:")

    @property
    def version(self) -> Version:
        """The size and the stamp together."""
        return Version(self.stamp.stamp, self.stamp.basis, self.size)

    def _remote(self) -> io.RawIOBase:
        if self.is_command:
            return CommandOutput(self.location.removeprefix("pipe:"))
        if is_http(self.location):
            from wdsprep.storage.http.files import Expected, HttpDownload

            # A file on the Hub is pinned by its commit, and its ETag is the CDN's own.
            expected = Expected(self.size, self.stamp.text, is_pinned=self.name.startswith("hf://"))
            return Resuming(functools.partial(HttpDownload, self.location, expected=expected), self.size)
        from wdsprep.storage.objects.files import ObjectDownload

        return Resuming(functools.partial(ObjectDownload, self.location, stamp=self.stamp), self.size)

    def open(self, ahead: bool = False) -> BinaryIO:
        """Seekable, unless it is a pipe or `ahead` asks for a stream that is read ahead of its use."""
        if not self.is_local:
            return io.BufferedReader(ReadAhead(self._remote()) if ahead else self._remote(), 2**16)
        self.check_unchanged()
        return open(self.location, "rb")

    def check_unchanged(self) -> None:
        """Raises NotDamage if it is no longer the version that was listed, as far as anybody can tell."""
        if self.is_command or self.name.startswith("hf://"):  # one has no version, and the other is pinned
            return
        try:
            now = File.at(self.location)
        except (SourceError, OSError) as error:
            if self.is_local and isinstance(error, FileNotFoundError):
                raise NotDamage("it was moved or deleted while the job was running") from None
            if self.is_local:
                raise
            return  # its signature may have expired since it was opened
        has_other_size = None not in (self.size, now.size) and self.size != now.size
        has_other_stamp = bool(self.stamp and now.stamp and self.stamp != now.stamp)
        if has_other_stamp and not has_other_size and is_http(self.location):
            self._check_other_replicas()
        elif has_other_size or has_other_stamp:
            raise NotDamage(f"it changed while the job was running ({self.version.text}, now {now.version.text})")

    def _check_other_replicas(self) -> None:
        from wdsprep.storage.http import files as http

        try:
            http.check_version(self.location, http.Expected(self.size, self.stamp.text))
        except NotDamage:
            raise
        except SourceError as error:
            raise NotDamage(f"it seems to have changed while the job was running, and then {error}") from None

    def head(self) -> bytes:
        with self.open() as file:
            return file.read(4096)


def read_remote(url: str, span: Span | None = None) -> bytes:
    """A small file, or a range of a large one, in a single request if all goes well."""
    if is_http(url):
        from wdsprep.storage.http.files import read_url

        return retrying(lambda: read_url(url, span))
    from wdsprep.storage.objects.files import read_object

    return retrying(lambda: read_object(url, span))
