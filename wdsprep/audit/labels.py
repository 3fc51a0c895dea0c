"""What a preview writes beside a sample: its name, its captions and its numbers."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from wdsprep.dataset.columns import MEASURES, RECORD, Role, with_role
from wdsprep.dataset.fields import CLIP_MOTION, StoredFields, fault_field, generated_fields, one_number_columns
from wdsprep.dataset.reader import Place, Reader
from wdsprep.records import CLIP, Clip
from wdsprep.storage.addresses import without_credentials


class Caption(NamedTuple):
    heading: str  # where it is from
    text: str


@dataclass(frozen=True, slots=True)
class Label:
    key: str
    name: str  # in its source, or else its KEY
    size: str  # of the original
    captions: list[str]  # as they are trained on. A sample that has no first one shows its class there.
    compared: list[Caption]  # the old and the new ones, if there are new ones
    numbers: dict[str, str]  # scores and measures, each with its name
    clip: Clip | None


def _compared(
    captions: dict[str, str], generated: dict[str, str], faults: Mapping[str, Any], record: dict[str, Any]
) -> list[Caption]:
    """A generated caption that is also the sample's own stands only once."""
    old = [Caption("old caption", record["replaced_caption"])] if record.get("replaced_caption") else []
    if not (old or generated):
        return []
    own = [Caption(name, text) for name, text in captions.items() if text and text not in generated.values()]
    new = []
    for name, text in generated.items():
        used_as = [caption for caption, own_text in captions.items() if text and own_text == text]
        why_none = faults.get(fault_field(name)) or "missing"
        new.append(Caption(f"{name}, used as {used_as[0]}" if used_as else name, text or f"(no caption: {why_none})"))
    return [*old, *own, *new]


def label_of(reader: Reader, place: Place) -> Label:
    stored, columns = StoredFields(reader.manifest), reader.columns.values()
    key, data = reader.read(*place, [column.name for column in stored.columns])
    members = {column.member: member for column, member in zip(stored.columns, data, strict=True)}
    own, record = stored.of(key, members).own, json.loads(members[RECORD.member])

    captions = {column.name: members[column.member].decode() for column in with_role(columns, Role.CAPTION)}
    shown = list(captions.values()) or [""]
    if not shown[0] and own["cls"] >= 0:
        shown[0] = own["class"] or f"class {own['cls']}"
    names = [
        *(column.name for column in one_number_columns(columns)),
        *["sharpness", "contrast"] * (MEASURES.name in reader.columns),
        *[CLIP_MOTION] * (CLIP_MOTION in own),
    ]
    numbers = {name: f"{name} missing" if own.get(name) is None else f"{name} {own[name]:.4g}" for name in names}
    compared = _compared(captions, {name: own[name] for name in generated_fields(columns)}, own, record)
    name, size = without_credentials(record["source_key"]) or key, f"{record['width']} x {record['height']}"
    clip = Clip(**record[CLIP]) if CLIP in record else None
    if clip:
        numbers = {CLIP: f"{clip.frames} frames from {clip.start:.2f} s at {clip.fps:.4g} fps"} | numbers
    return Label(key, name, size, shown, compared, numbers, clip)
