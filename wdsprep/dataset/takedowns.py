"""What `drop --list` keeps of the samples that it takes out: digests, by which they are known if they come again.

They are lines of the dataset's past, in files of their own, so that a job can read them without all the rest. A line's
`bars` are the digests of all that means this picture and no sample that has stayed: its file, its KEY, its URL and its
names.
"""

import bisect
import hashlib
import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import xxhash

from wdsprep.dataset import layout
from wdsprep.dataset.identity import Identity
from wdsprep.dataset.keys import name_of_url
from wdsprep.dataset.manifest import Checksummed
from wdsprep.errors import UsageError
from wdsprep.storage import Folder
from wdsprep.storage.addresses import without_credentials

STEP = "drop"  # of such a line
IN_DROP_LIST = "in_drop_list"  # the reason under which a listed sample is counted
BARS, KNOWN_AS = "bars", "known_as"  # a line's fields. A later list may name the sample by any of the second.
_FILE_PREFIX = "dropped-"
DIGEST_BYTES = 16
_HASH_FIELDS = ("sha256", "md5")  # img2dataset keeps these of a download
_AROUND_A_NAME = "\"'().,:;"


def name_digest(name: str) -> bytes:
    """It stands in for a name. It is too wide for two names ever to share one."""
    return xxhash.xxh3_128_digest(name.encode("utf-8", "backslashreplace"))


def any_file_named(full_name: str) -> str:
    """Bars whatever lies under this `SOURCE/SOURCE_KEY`, for a picture whose hash is not known."""
    return f"any file named {full_name}"


def is_of_takedowns(name: str) -> bool:
    """Of a file of the past."""
    return posixpath.basename(name).startswith(_FILE_PREFIX)


def entry_for(data: bytes) -> Checksummed:
    """For any file of the past. It is named after its content."""
    sha256 = hashlib.sha256(data).hexdigest()
    prefix = _FILE_PREFIX if data.startswith(b'{"step": "%b"' % STEP.encode()) else ""
    return Checksummed(name=f"{layout.PAST}/{prefix}{sha256[:32]}.jsonl", sha256=sha256)


def _lines(folder: Folder, files: Iterable[str]) -> Iterator[dict[str, Any]]:
    for name in (f"{layout.PAST}/{file}" for file in files if is_of_takedowns(file)):
        data = folder.read(name) or b""
        if entry_for(data).name != name:
            raise UsageError(f"{folder.url}/{name} is missing or damaged. It keeps dropped samples out, so restore it")
        yield from map(json.loads, data.splitlines())


@dataclass(frozen=True)
class Takedowns:
    """False if nothing was taken down."""

    digests: bytes = b""  # sorted, and in one piece, which forked workers share

    @classmethod
    def of(cls, lines: Iterable[Mapping[str, Any]]) -> "Takedowns":
        return cls(bytes.fromhex("".join(sorted({digest for line in lines for digest in line.get(BARS, ())}))))

    @classmethod
    def in_past(cls, folder: Folder, past: Iterable[Checksummed]) -> "Takedowns":
        """Those that a manifest or a plan names. Raises UsageError if one is lost."""
        return cls.of(_lines(folder, (posixpath.basename(entry.name) for entry in past)))

    @classmethod
    def in_folder(cls, folder: Folder) -> "Takedowns":
        """All that lie there."""
        return cls.of(_lines(folder, folder.names(layout.PAST)))

    def __bool__(self) -> bool:
        return bool(self.digests)

    def _at(self, place: int) -> bytes:
        return self.digests[place * DIGEST_BYTES : (place + 1) * DIGEST_BYTES]

    def has_digest(self, digest: bytes) -> bool:
        places = range(len(self.digests) // DIGEST_BYTES)
        return self._at(bisect.bisect_left(places, digest, key=self._at)) == digest

    def has(self, name: object) -> bool:
        return bool(self and name) and isinstance(name, str) and self.has_digest(name_digest(name))

    def has_file(self, sha256: str) -> bool:
        return bool(self) and (self.has(sha256) or self.has(str(Identity.of_file(sha256))))

    def has_url(self, url: object) -> bool:
        if not (self and url and isinstance(url, str)):
            return False
        return self.has(url := without_credentials(url.strip())) or self.has(name_of_url(url))

    def has_row(self, url: str, metadata: Mapping[str, Any]) -> bool:
        """By all that is known of a picture before it is read."""
        hashes = (value for name in _HASH_FIELDS if isinstance(value := metadata.get(name), str))
        return self.has_url(url) or self.has_url(metadata.get("url")) or any(map(self.has_file, hashes))

    def has_name(self, source: str, source_key: str) -> bool:
        """Whether a sample that was taken down was called so. Another picture may have that name now."""
        return self.has(source_key) or self.has(f"{source}/{source_key}")

    def is_named_in(self, text: str) -> bool:
        """Whether a message has the URL or a file's name of such a sample."""
        words = [word.strip(_AROUND_A_NAME) for word in text.split()] if self else []
        stems = [stem for stem, suffix in map(posixpath.splitext, words) if suffix[1:].isalpha()]
        return any(self.has_url(word) for word in words if "/" in word) or any(map(self.has, stems))
