"""What is known of a stored sample: all that `--where`, the lists and a split can go by."""

import contextlib
import json
import math
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from wdsprep.dataset.codecs.arrays import from_npy
from wdsprep.dataset.codecs.members import decode_column
from wdsprep.dataset.columns import Column, Role, with_role
from wdsprep.dataset.manifest import Manifest
from wdsprep.limits import Limits
from wdsprep.records import MAIN
from wdsprep.remixing.copy.packed import Packed
from wdsprep.text import parse_json

_JSON_DEPTH = Limits().json_depth


def one_number_columns(columns: Iterable[Column]) -> list[Column]:
    return [column for column in columns if column.is_array and all(side == 1 for side in column.shape)]


def main_column(columns: Iterable[Column], role: Role) -> Column | None:
    """The one of that role for the main image or the first caption."""
    return next((x for x in with_role(columns, role) if x.view in (None, MAIN) and not x.caption), None)


@dataclass(frozen=True, slots=True)
class Facts:
    key: str
    record: dict[str, Any]
    measures: dict[str, Any]  # empty if the dataset has none
    columns: dict[str, Any]  # the caption, the label, its class, and each column of one number

    @property
    def area(self) -> int:
        return self.record["width"] * self.record["height"]

    @property
    def identity(self) -> str:
        """Equal for all samples of one image, wherever their source lies. Empty for an anonymous one with no hash."""
        if self.measures:
            return self.measures["sha256"]
        if self.record["url"]:
            return self.record["url"]
        if self.record["source_key"]:
            return f"{posixpath.basename(self.record['source'])}/{self.record['source_key']}"
        return ""

    def metadata(self) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            parsed = parse_json(self.record["meta"], _JSON_DEPTH)
            if isinstance(parsed, dict):
                return parsed
        return {}

    def fields(self, cells: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """wdsprep's own names go before a joined table's `cells`, and those before the source's metadata."""
        metadata, sides = self.metadata(), (self.record["width"], self.record["height"])
        own = self.measures | self.columns | {"min_side": min(sides), "aspect": max(sides) / min(sides)}
        own |= self.record | {"key": self.key, "url": self.record["url"] or metadata.get("url"), "meta": metadata}
        others = {**metadata, **(cells or {})}
        return own | {name: value for name, value in others.items() if name not in own}


def as_number(member: bytes) -> float:
    """Its shortest decimal, so that a float16 that was 0.3 passes `>= 0.3` and `<= 0.3`."""
    value = from_npy(member).ravel()[0]
    if value.dtype.kind == "f" and math.isfinite(value):
        return float(str(value))
    return value.item()


def _plain_values(packed: Packed, manifest: Manifest) -> dict[str, list[Any]]:
    columns = manifest.columns.values()
    values: dict[str, list[Any]] = {}
    for column in one_number_columns(columns):
        values[column.name] = [as_number(member) for member in packed.column(column.member)]
    for column in with_role(columns, Role.CAPTION):
        values[column.name] = decode_column(column.dtype, packed.column(column.member))
    for column in with_role(columns, Role.LABEL):
        values[column.name] = [int(member) for member in packed.column(column.member)]
        if manifest.classes:
            names = dict(enumerate(manifest.classes))
            values["class"] = [names.get(label) for label in values[column.name]]
    return values


def _parsed(packed: Packed, column: Column | None) -> list[dict[str, Any]]:
    if not column:
        return [{}] * len(packed)
    return json.loads(b"[%b]" % b",".join(packed.column(column.member)))


def facts_of(packed: Packed, manifest: Manifest) -> list[Facts]:
    records = _parsed(packed, main_column(manifest.columns.values(), Role.RECORD))
    measures = _parsed(packed, main_column(manifest.columns.values(), Role.MEASURES))
    values = _plain_values(packed, manifest)
    return [
        Facts(key, records[row], measures[row], {name: column[row] for name, column in values.items()})
        for row, key in enumerate(packed.keys())
    ]
