"""What is known of a stored sample: all that the lists, a split and a search for duplicates go by."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsprep.dataset.columns import MEASURES, RECORD, Column, Role, with_role
from wdsprep.dataset.fields import parse_metadata
from wdsprep.dataset.identity import (
    IDENTITY_FIELD,
    VIEW_IDENTITIES,
    FileViews,
    Identity,
    file_sha256,
    identity_of,
    view_identities,
)
from wdsprep.dataset.past import Line
from wdsprep.records import CLIP, MAIN
from wdsprep.remixing.decide.lists import as_text
from wdsprep.sources.names import spelling

PICTURE = np.dtype("S16")  # the digest of a proved identity, or else empty
NAMES_IN_METADATA = "url", "sha256", "md5"  # img2dataset keeps a download's hashes there


def main_column(columns: Iterable[Column], role: Role) -> Column | None:
    """The one of that role for the main image or the first caption."""
    return next((x for x in with_role(columns, role) if x.view in (None, MAIN) and not x.caption), None)


@dataclass(frozen=True)
class Facts:
    key: str
    members: Mapping[str, bytes]  # those that the call needs
    picture_views: Sequence[str] = ()  # the views with a picture of their own

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        return json.loads(self.members[RECORD.member])

    @functools.cached_property
    def measures(self) -> dict[str, Any]:
        """Empty if the sample has none."""
        return json.loads(self.members.get(MEASURES.member) or b"{}")

    @functools.cached_property
    def identity(self) -> Identity | None:
        return identity_of(self.record, self.measures)

    @functools.cached_property
    def view_identities(self) -> dict[str, str]:
        return view_identities(self.record, self.measures)

    @functools.cached_property
    def pictures(self) -> Line:
        """The part of its `line` that tells which files it is proved to have."""
        main = {IDENTITY_FIELD: str(self.identity) if self.identity and self.identity.is_proved else ""}
        views = {view: self.view_identities[view] for view in self.picture_views if self.view_identities.get(view)}
        return main | ({VIEW_IDENTITIES: views} if views else {})

    @property
    def stretch(self) -> bytes:
        """Tells the clips of one video apart. Empty for a still."""
        clip = self.record.get(CLIP)
        return b"%.6f %d %.6f" % (clip["start"], clip["frames"], clip["fps"]) if clip else b""

    @property
    def area(self) -> int:
        return self.record["width"] * self.record["height"]

    @functools.cached_property
    def line(self) -> Line:
        """What is told of the sample if it is dropped."""
        record, (url, *hashes) = self.record, map(parse_metadata(self.record).get, NAMES_IN_METADATA)
        line = {"key": self.key, "source_key": record["source_key"]} | self.pictures
        if "first_key" in record:
            line["first_key"] = record["first_key"]
        names = [
            record["url"] or url,
            record["source_key"] and "{source}/{source_key}".format(**record),
        ]
        names += file_sha256(record, self.measures), *hashes
        return line | {"names": list(dict.fromkeys(filter(None, map(as_text, names))))}


def pictures_of(line: Line) -> list[str]:
    """The identities of those that it tells."""
    return list(filter(None, [line.get(IDENTITY_FIELD), *line.get(VIEW_IDENTITIES, {}).values()]))


def pictures_in(lines: Sequence[Line], views: FileViews) -> np.ndarray:
    """`[line, picture]`: the digests. One is empty where the sample lacks the view, or where its line does not tell."""
    others, digests = views.pictures[1:], []
    for line in lines:
        texts = [line.get(IDENTITY_FIELD, ""), *(line.get(VIEW_IDENTITIES, {}).get(view, "") for view in others)]
        digests += [Identity.parse(text).digest for text in texts]
    return np.array(digests, PICTURE).reshape(len(lines), len(views.pictures))


def names_in(line: Line) -> list[str]:
    """All by which a list may name the sample of a line, be it still there or in the past.

    A KEY that a merge has met twice names both samples, since nothing tells which of the two a list means.
    """
    source_key = line.get("source_key", "")
    names = [line.get("key"), line.get("first_key"), *line.get("names", ()), as_text(source_key)]
    names += source_key and as_text(spelling(source_key)), line.get(IDENTITY_FIELD)
    return list(dict.fromkeys(filter(None, names)))
