"""Which picture a sample shows. Exact duplicates, the sides of a split and takedowns all go by this."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import xxhash

from wdsprep.dataset.migrations import pictures

IDENTITY_FIELD = "picture"  # of an anonymous record, and of a line of a dataset's past
_OF_A_FILE, _OF_A_NAME = "file:", "name:"


class Identity(NamedTuple):
    """It cannot be turned back into the file's hash or name, so an anonymous dataset may show it."""

    digest: bytes  # 16 bytes, of which the first 8 decide the side of a split
    is_proved: bool  # it follows from the file's content. Otherwise two pictures of one name would share it.

    def __str__(self) -> str:
        return (_OF_A_FILE if self.is_proved else _OF_A_NAME) + self.digest.hex()

    @classmethod
    def parse(cls, text: str) -> "Identity":
        return cls(bytes.fromhex(text.partition(":")[2]), text.startswith(_OF_A_FILE))

    @classmethod
    def of_file(cls, sha256: str) -> "Identity":
        return cls(_digest(sha256.lower().encode()), True)

    @classmethod
    def guessed_from(cls, name: bytes) -> "Identity":
        return cls(_digest(name), False)


def _digest(data: bytes) -> bytes:
    """Never change it, or pictures would change sides."""
    return xxhash.xxh3_64_digest(data) + hashlib.blake2b(data, digest_size=8).digest()


def file_sha256(record: Mapping[str, Any], measures: Mapping[str, Any]) -> str:
    """The SHA-256 of a stored sample's main file, or "" if it is not stored. `measures` is empty if there are none."""
    return record.get("sha256") or pictures.measured_sha256(measures)


def identity_of(record: Mapping[str, Any], measures: Mapping[str, Any]) -> Identity | None:
    """None if nothing in the two members tells."""
    if sha256 := file_sha256(record, measures):
        return Identity.of_file(sha256)
    if IDENTITY_FIELD in record:
        return Identity.parse(record[IDENTITY_FIELD])
    if name := pictures.picture_name(record):
        return Identity.guessed_from(name.encode("utf-8", "backslashreplace"))
    return None
