"""Which pictures a sample shows. Exact duplicates, the sides of a split and takedowns all go by this."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import xxhash

from wdsprep.dataset.migrations import pictures
from wdsprep.media.images.likeness import VIEW_MEASURES
from wdsprep.records import MAIN

IDENTITY_FIELD = "picture"  # of an anonymous record, and of a line of a dataset's past
VIEW_IDENTITIES = "view_pictures"  # the same for the files of its views
VIEW_HASHES = "view_sha256"  # of a record: by view, and empty for a view that the sample lacks
_OF_A_FILE, _OF_A_NAME = "file:", "name:"
_NAME_OF_A_MASK = re.compile(r"(.*_)?mask_?\d*")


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


def view_identities(record: Mapping[str, Any], measures: Mapping[str, Any]) -> dict[str, str]:
    """As text, and empty for a view that the sample lacks. A view of which neither member tells is left out.

    `add` leaves the record as it is, so only the measures have the hash of a view that came later.
    """
    measured = {view: own["sha256"] for view, own in measures.get(VIEW_MEASURES, {}).items() if own["sha256"]}
    hashes = measured | record.get(VIEW_HASHES, {})
    return record.get(VIEW_IDENTITIES, {}) | {view: x and str(Identity.of_file(x)) for view, x in hashes.items()}


class FileViews(NamedTuple):
    """A view for each file of a dataset's samples.

    A mask tells two samples apart, but it shows nothing: samples that share only a mask have no picture in common.
    """

    pictures: list[str]  # the main one first
    masks: list[str]
    files: dict[str, str | None]  # of all views. None stands for the main file.

    @classmethod
    def of(cls, stated: Mapping[str, tuple[str | None, str]]) -> "FileViews":
        """From each further view's `file` and `store`."""
        views = cls([MAIN], [], {MAIN: None})
        for name, (file, store) in stated.items():
            if file not in views.files.values():
                is_a_mask = store == "weights" or _NAME_OF_A_MASK.fullmatch(name)
                (views.masks if is_a_mask else views.pictures).append(name)
            views.files[name] = file
        return views

    def place_of(self, view: str | None) -> int | None:
        """Among the `pictures`, of the one that this view shows."""
        shown = (at for at, name in enumerate(self.pictures) if self.files[name] == self.files.get(view or "", ""))
        return next(shown, None)
