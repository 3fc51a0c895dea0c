"""The fields that a condition may name. They mean the same for a source's sample and for a stored one.

A name is looked up among wdsprep's own fields, then in a joined table's row, and then in the source's metadata.
`join.NAME` and `meta.NAME` go straight to the last two.
"""

import contextlib
import enum
import functools
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from wdsprep.dataset.columns import CAPTION, FAULT, LABEL, MEASURES, RECORD, Column, Role, with_role
from wdsprep.dataset.identity import file_sha256
from wdsprep.dataset.manifest import Manifest
from wdsprep.limits import Limits
from wdsprep.media.images.likeness import MOTION
from wdsprep.records import CLIP, Size
from wdsprep.text import parse_json

Step = tuple[str, str | None]  # a key, and the rest of the path if it goes on

JOINED = "join."
_METADATA = ("meta.", "json.")
_CAPTION_NAME = re.compile(r"txt|caption_\d+\.txt")
_TAKEN = ("source", "source_key", "url", "cls", "class", "name", "folder", "json", "meta")
_IN_BRACES = re.compile(r"\{[^{}]+\}")
_JSON_DEPTH = Limits().json_depth


class Known(enum.IntEnum):
    """How much of a source's sample must have been read before a field is known."""

    FROM_ROW = enum.auto()
    FROM_CAPTIONS = enum.auto()  # once they are chosen, and the template is filled in
    FROM_FILE = enum.auto()  # its bytes and its header
    FROM_PIXELS = enum.auto()


_KNOWN = dict.fromkeys(("key", "sha256", "width", "height", "min_side", "aspect"), Known.FROM_FILE)
_KNOWN |= dict.fromkeys(("sharpness", "contrast", "phash"), Known.FROM_PIXELS)
# These have a prefix, since metadata often has its own `frames`, `fps`, `start` or `motion`.
CLIP_FRAMES, CLIP_FPS, CLIP_MOTION = f"{CLIP}.frames", f"{CLIP}.fps", f"{CLIP}.{MOTION}"
CLIP_FIELDS = {f"{CLIP}.{name}": Known.FROM_FILE for name in ("start", "frames", "fps", "source_fps")}
CLIP_FIELDS[CLIP_MOTION] = Known.FROM_PIXELS


def when_known(name: str) -> Known:
    if _CAPTION_NAME.fullmatch(name):
        return Known.FROM_CAPTIONS
    return _KNOWN.get(name) or CLIP_FIELDS.get(name, Known.FROM_ROW)


def is_taken(name: str) -> bool:
    """Whether wdsprep has a field of that name itself."""
    return name in _TAKEN or when_known(name) is not Known.FROM_ROW or bool(re.fullmatch(r"caption(_\d+)?", name))


def field_in(reference: str) -> str:
    """A field may be written in braces, as it is in a template."""
    return reference[1:-1] if _IN_BRACES.fullmatch(reference) else reference


def value_inside(value: Any, path: str) -> Any:
    """A number in a path is a place in a list, and -1 is the last. A single value is a list of one."""
    if isinstance(value, str) and value.startswith(("[", "{")):  # as a CSV holds them
        with contextlib.suppress(ValueError):
            value = parse_json(value if '"' in value else value.replace("'", '"'), _JSON_DEPTH)
    if isinstance(value, Mapping):
        return lookup(value, path)
    place, dot, rest = path.partition(".")
    entries = value if isinstance(value, list) else [value]
    if not (re.fullmatch("-?[0-9]{1,9}", place) and -len(entries) <= int(place) < len(entries)):
        return None
    return value_inside(entries[int(place)], rest) if dot else entries[int(place)]


def first_step(keys: Mapping[str, Any], name: str) -> Step | None:
    """The key to which a name or a dotted path leads, if any does."""
    if name in keys:
        return name, None
    head, dot, rest = name.partition(".")
    if dot and (head := spelled_as_in(keys, head)) in keys:
        return head, rest
    if dot and head in ("json", "meta"):  # people write the member's name before a field of it
        return first_step(keys, rest)
    return None


def lookup(fields: Mapping[str, Any], name: str) -> Any:
    """The field of that name, or else the one at that dotted path; None if there is neither."""
    if not (step := first_step(fields, name)):
        return None
    key, rest = step
    return fields[key] if rest is None else value_inside(fields[key], rest)


@functools.lru_cache(4096)
def plain_name(name: str) -> str:
    """`Image URL` and `image_url` are one column."""
    return re.sub(r"[\s_-]+", "_", name.strip(" \t\xa0\ufeff\u200b").lower())


def spelled_as_in(fields: Mapping[str, Any], name: str) -> str:
    """The field's name as these fields spell it, such as SCORE for score."""
    if name in fields:
        return name
    return next((own for own in fields if plain_name(str(own)) == plain_name(name)), name)


def cell(cells: Mapping[str, Any], name: str) -> Any:
    return lookup(cells, spelled_as_in(cells, name))


def has_cell(cells: Mapping[str, Any], name: str) -> bool:
    """Whether the field is there, even if it is null."""
    return bool(cells) and (spelled_as_in(cells, name) in cells or lookup(cells, name) is not None)


def name_fields(source_key: str) -> dict[str, str]:
    """What a picture's path says. Any other field of these names stands before them."""
    folder, _, name = source_key.rpartition("/")
    return {"name": name, "folder": folder}


def names_in_metadata(name: str) -> list[str]:
    """Those under which a field is looked for there."""
    return [name, name.partition(".")[2]] if name.startswith(_METADATA) else [name]


@dataclass(frozen=True, slots=True)
class Fields:
    own: Mapping[str, Any]
    joined: Mapping[str, Any] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def _of_metadata(self, name: str) -> Any:
        values = (cell(self.metadata, own) for own in names_in_metadata(name))
        return next((value for value in values if value is not None), None)

    def value(self, name: str) -> Any:
        """None if the sample has no such field.

        What wdsprep finds out about the picture and the captions is never taken from anywhere else. `source` comes
        last, since metadata often has a `source`, and a path is seldom what a condition on it means.
        """
        if when_known(name) is not Known.FROM_ROW:
            return self.own.get(name, 1 if name == CLIP_FRAMES else None)
        if name.startswith(JOINED):
            return cell(self.joined, name.removeprefix(JOINED))
        if name != "source" and self.own.get(name) is not None:
            return self.own[name]
        if has_cell(self.joined, name):
            return cell(self.joined, name)
        value = self._of_metadata(name)
        if value is None:
            return self.own.get(name, name_fields(self.own.get("source_key") or "").get(name))
        return value

    def names(self) -> list[str]:
        """For an error. The user's own come first."""
        return list(dict.fromkeys([*self.joined, *self.metadata, *self.own, CAPTION.name, *_KNOWN]))


def row_fields(source: str, source_key: str, url: str, label: int | None, class_name: str | None) -> dict[str, Any]:
    origin = {"source": source, "source_key": source_key, "url": url or None}
    return origin | {"cls": -1 if label is None else label, "class": class_name}


def caption_fields(captions: Sequence[str], count: int = 1) -> dict[str, Any]:
    """`count` is how many captions the dataset has for each sample. One that is missing is empty."""
    texts = [*captions, *[""] * (count - len(captions))]
    return {CAPTION.of_caption(number).name: text for number, text in enumerate(texts)}


def file_fields(key: str, sha256: str, size: Size) -> dict[str, Any]:
    """`size` is that of the upright original, as the record has it."""
    sides = {"width": size[0], "height": size[1], "min_side": min(size), "aspect": max(size) / min(size)}
    return {"key": key, "sha256": sha256 or None} | sides


def clip_fields(clip: Mapping[str, Any] | None) -> dict[str, Any]:
    """`clip` is as a record has it. A still has none of them but `clip.frames`, for which `Fields` gives 1."""
    return {f"{CLIP}.{name}": value for name, value in (clip or {}).items()}


def measure_fields(measures: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a sample's measures that a condition may name."""
    named = {CLIP_MOTION if name == MOTION else name: value for name, value in measures.items()}
    return {name: value for name, value in named.items() if when_known(name) is Known.FROM_PIXELS}


def one_number_columns(columns: Iterable[Column]) -> list[Column]:
    return [x for x in columns if x.is_array and x.role is not Role.RANGE and all(side == 1 for side in x.shape)]


def generated_fields(columns: Iterable[Column]) -> dict[str, Column]:
    """A captioner's column NAME.txt is the field NAME. It is empty where the model gave no usable answer."""
    return {column.member.removesuffix(".txt"): column for column in with_role(columns, Role.GENERATED)}


def fault_field(captioner: str) -> str:
    """It says why the captioner's text is missing."""
    return Column.note(captioner, FAULT).member.removesuffix(".txt")


def named_fields(columns: Collection[Column]) -> dict[str, Column]:
    """The columns that are fields under names that the user chose."""
    texts = generated_fields(columns)
    faults = {fault_field(name): Column.note(name, FAULT) for name in texts if Column.note(name, FAULT) in columns}
    return {column.name: column for column in one_number_columns(columns)} | texts | faults


def columns_with_fields(columns: Collection[Column]) -> list[Column]:
    """All that a sample's fields are read from."""
    others = [column for column in columns if column.member in (LABEL.member, MEASURES.member, RECORD.member)]
    named = named_fields(columns).values()
    notes = [column for column in with_role(columns, Role.NOTE) if column not in named]  # an update looks them up
    return [*with_role(columns, Role.CAPTION), *named, *notes, *others]


def as_numbers(members: Sequence[bytes]) -> list[float | None]:
    """Each one's shortest decimal, so that a float16 that was 0.3 passes `>= 0.3` and `<= 0.3`. None if it is empty."""
    import numpy as np

    from wdsprep.dataset.codecs.members import decode_column

    if not any(members):
        return [None] * len(members)
    values = np.ravel(decode_column("", list(filter(None, members))))
    numbers = map(float, map(str, values)) if values.dtype.kind == "f" else iter(values.tolist())
    return [next(numbers) if member else None for member in members]


def parse_quickly(text: str | bytes) -> Any:
    """Like `json.loads`. pydantic's parser is twice as fast, but it refuses a lone surrogate."""
    try:
        return from_json(text, cache_strings="keys")
    except (ValueError, TypeError):
        return json.loads(text)


def metadata_in(text: str) -> dict[str, Any]:
    """A record's `meta`, which is empty unless it is a JSON object."""
    if text == "{}":
        return {}
    try:
        parsed = parse_json(text, _JSON_DEPTH, parse_quickly)
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


def parse_metadata(record: Mapping[str, Any]) -> dict[str, Any]:
    return metadata_in(record["meta"])


class StoredFields:
    """Gives the fields of one dataset's samples."""

    def __init__(self, manifest: Manifest) -> None:
        columns = manifest.columns.values()
        self._classes = dict(enumerate(manifest.classes))
        self._named, self._captions = named_fields(columns), with_role(columns, Role.CAPTION)
        self.columns = columns_with_fields(columns)  # all that `of` reads

    def of(self, key: str, members: Mapping[str, bytes], joined: Mapping[str, Any] | None = None) -> Fields:
        """`members` are by their names after the KEY."""
        record, measures = json.loads(members[RECORD.member]), json.loads(members.get(MEASURES.member) or b"{}")
        label, own = int(members.get(LABEL.member) or -1), dict[str, Any]()
        for name, column in self._named.items():
            member = members[column.member]
            own[name] = as_numbers([member])[0] if column.is_array else member.decode()
        own |= measure_fields(measures) | clip_fields(record.get(CLIP))
        own |= row_fields(record["source"], record["source_key"], record["url"], label, self._classes.get(label))
        own |= caption_fields([members[column.member].decode() for column in self._captions])
        own |= file_fields(key, file_sha256(record, measures), (record["width"], record["height"]))
        return Fields(own, joined or {}, parse_metadata(record))
