"""What is known of a stored sample: all that the lists, a split and a search for duplicates go by."""

import functools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from wdsprep.dataset.columns import MEASURES, RECORD, Column, Role, with_role
from wdsprep.dataset.fields import parse_metadata
from wdsprep.dataset.identity import IDENTITY_FIELD, Identity, file_sha256, identity_of
from wdsprep.dataset.past import Line
from wdsprep.records import MAIN
from wdsprep.remixing.decide.lists import as_text
from wdsprep.sources.names import spelling


def main_column(columns: Iterable[Column], role: Role) -> Column | None:
    """The one of that role for the main image or the first caption."""
    return next((x for x in with_role(columns, role) if x.view in (None, MAIN) and not x.caption), None)


@dataclass(frozen=True)
class Facts:
    key: str
    members: Mapping[str, bytes]  # those that the call needs

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        return json.loads(self.members[RECORD.member])

    @functools.cached_property
    def measures(self) -> dict[str, Any]:
        """Empty if the dataset has none."""
        return json.loads(self.members.get(MEASURES.member, b"{}"))

    @functools.cached_property
    def identity(self) -> Identity | None:
        return identity_of(self.record, self.measures)

    @property
    def proved_identity(self) -> Identity | None:
        return self.identity if self.identity and self.identity.is_proved else None

    @property
    def area(self) -> int:
        return self.record["width"] * self.record["height"]

    @functools.cached_property
    def line(self) -> Line:
        """What is told of the sample if it is dropped. img2dataset keeps a download's hashes in the metadata."""
        record, metadata = self.record, parse_metadata(self.record)
        line = {"key": self.key, "source_key": record["source_key"], IDENTITY_FIELD: str(self.proved_identity or "")}
        if "first_key" in record:
            line["first_key"] = record["first_key"]
        names = [
            record["url"] or metadata.get("url"),
            record["source_key"] and "{source}/{source_key}".format(**record),
        ]
        names += file_sha256(record, self.measures), metadata.get("sha256"), metadata.get("md5")
        return line | {"names": list(dict.fromkeys(filter(None, map(as_text, names))))}


def names_in(line: Line) -> list[str]:
    """All by which a list may name the sample of a line, be it still there or in the past.

    A KEY that a merge has met twice names both samples, since nothing tells which of the two a list means.
    """
    source_key = line.get("source_key", "")
    names = [line.get("key"), line.get("first_key"), *line.get("names", ()), as_text(source_key)]
    names += as_text(spelling(source_key)), line.get(IDENTITY_FIELD)
    return list(dict.fromkeys(filter(None, names)))
