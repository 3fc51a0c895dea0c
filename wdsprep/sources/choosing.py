"""The one stage that resolves references. Sources give a row's fields and files, and this chooses among them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from wdsprep.dataset.fields import cell, field_in, has_cell, name_fields
from wdsprep.records import CLIP, MAIN, Sample, SampleFile, picture_name, refusing
from wdsprep.sources import fields, references
from wdsprep.sources.base import Context
from wdsprep.sources.conventions import CAPTION_NAMES, CAPTION_SUFFIXES, INSTRUCTION_NAMES, URL_NAMES
from wdsprep.sources.names import VIDEO_SUFFIXES, is_image, without_image_suffix
from wdsprep.sources.spec import SourceSpec

IN_A_COLUMN = "the column"
_USUAL_CAPTIONS = (*CAPTION_NAMES, *INSTRUCTION_NAMES)
_INSTRUCTIONS_FIRST = (*INSTRUCTION_NAMES, *CAPTION_NAMES)  # beside an instruction, a caption describes one picture


class _Value(NamedTuple):
    value: Any
    name: str
    origin: str  # in words
    is_a_file: bool = False

    def text(self) -> str | None:
        return self.value if self.is_a_file else fields.as_text(self.value, self.name)

    def entries(self) -> list[str]:
        """In a caption file, each line is an entry."""
        if self.is_a_file:
            return [line for line in self.value.splitlines() if line.strip()]
        return fields.as_texts(self.value)


def _first_with_text(values: Sequence[_Value]) -> _Value | None:
    """A file counts even if it is empty, and a blank cell only if there is nothing else."""
    present = [value for value in values if value.text() is not None]
    return next((x for x in present if x.is_a_file or x.text()), next(iter(present), None))


@dataclasses.dataclass(slots=True)
class Scope:
    """Where a name is looked up: in the joined row, the table's row, the files beside the picture, and its JSON."""

    sample: Sample
    spec: SourceSpec
    cells: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    usual: Sequence[str] = _USUAL_CAPTIONS

    def _own_names(self) -> dict[str, str]:
        sample = self.sample
        file = sample.images.get(MAIN)
        videos = bool(file and file.is_streamed) or bool(sample.earlier and CLIP in sample.earlier.record)
        key, pattern = without_image_suffix(sample.key, videos), references.picture_pattern(self.spec.image, videos)
        suffixes = (*sorted(VIDEO_SUFFIXES), "png") if videos else ("png",)
        stem = pattern and next(filter(None, (pattern.stem(f"{key}.{suffix}") for suffix in suffixes)), None)
        return name_fields(key) | ({"name": name_fields(stem)["name"]} if stem else {})

    def _values(self, name: str) -> list[_Value]:
        sample, suffix = self.sample, name.lower().lstrip(".")
        tables = (sample.joined, "the joined table's"), (self.cells, IN_A_COLUMN)
        found = [_Value(cell(row, name), name, f"{where} {name}") for row, where in tables if has_cell(row, name)]
        if suffix in sample.texts:
            found.append(_Value(sample.texts[suffix], name, f".{suffix} files", is_a_file=True))
        if has_cell(sample.fields, name):
            found.append(_Value(cell(sample.fields, name), name, f"the field {name}"))
        if not found and name in ("name", "folder"):
            found.append(_Value(self._own_names()[name], name, f"each picture's {name}"))
        return found

    def text(self, name: str) -> str | None:
        """None if there is no such field, and "" if it is empty."""
        values = self._values(name)
        best = _first_with_text(values)
        return (best and best.text()) or ("" if values else None)

    def value(self, reference: str) -> _Value | None:
        if references.text_pattern(reference):
            text = self.sample.texts.get(picture_name(reference))
            return None if text is None else _Value(text, reference, f"the files {reference}", is_a_file=True)
        if references.is_a_field(reference):
            return _first_with_text(self._values(field_in(reference)))
        text = references.filled(reference, self.text)
        return None if text is None else _Value(text, reference, f"the template {reference}")

    def raw(self, reference: str) -> Any:
        """What a field holds, before it is made a text. None if there is no such field."""
        if references.is_a_field(reference) and not references.text_pattern(reference):
            return next((x.value for x in self._values(field_in(reference)) if x.value is not None), None)
        return (value := self.value(reference)) and value.value

    def usual_caption(self) -> _Value | None:
        found = [_Value(self.cells[x], x, f"{IN_A_COLUMN} {x}") for x in fields.among(self.cells, self.usual)]
        texts, metadata = self.sample.texts, self.sample.fields
        found += [_Value(texts[x], x, f".{x} files", is_a_file=True) for x in CAPTION_SUFFIXES if x in texts]
        found += [_Value(metadata[x], x, f"the field {x}") for x in fields.among(metadata, self.usual)]
        return _first_with_text([x for x in found if x.name != "edit" or not is_image(str(x.value))])


def captions_in(scope: Scope) -> tuple[list[str], str]:
    """And where they come from. A missing one is empty, or left out at the end."""
    spec = scope.spec
    if spec.caption_names:
        values = [scope.value(name) for name in spec.caption_names]
        texts = [(value and value.text()) or "" for value in values]
        return texts if any(values) else [], f"the fields {', '.join(spec.caption_names)}"
    value = scope.value(spec.caption) if spec.caption else scope.usual_caption()
    if not value:
        return [], ""
    texts = value.entries()[: spec.own_caption_count] if spec.captions else []
    return texts or [value.text() or ""], value.origin


def _label_in(scope: Scope) -> tuple[int | None, str]:
    chosen = scope.spec.label
    if not chosen:
        text = scope.sample.texts.get("cls")
        return fields.as_label(text), "" if text is None else ".cls files"
    value = scope.value(chosen)
    return (fields.as_label(value.value), value.origin) if value else (None, "")


def _url_in(scope: Scope) -> str:
    if scope.spec.url:
        return references.filled(scope.spec.url, scope.text) or ""
    metadata = scope.sample.fields
    return next(filter(None, (fields.as_text(metadata[x], x) for x in fields.among(metadata, URL_NAMES))), "")


def _views_in(scope: Scope, context: Context, only_joined: bool) -> dict[str, SampleFile]:
    """Those that the source has not found by itself. A cell that names a file promises that there is one."""
    sample, found = scope.sample, {}
    for file in context.view_files:
        is_joined = any(has_cell(sample.joined, name) for name in references.fields_in([file]))
        if not sample.find or (picture_name(file) in sample.images and not is_joined) or only_joined != is_joined:
            continue
        pattern = context.pattern(file)
        path = references.path_of(file, scope.text)
        if path and references.is_a_field(file):
            found[picture_name(file)] = sample.find(path) or refusing("no_view", f"{path} is not there")
        elif (path := references.path_of(pattern.text, scope.text) if pattern else path) and (x := sample.find(path)):
            found[picture_name(file)] = x
    return found


def choose(row: Sample, context: Context, cells: Mapping[str, Any] | None = None, finds_views: bool = False) -> Sample:
    """The row with its captions, its label and its URL. Raises Rejected.

    A label or a URL that the source has given stays, and its captions stand in for missing ones. `cells` are those of
    the row's fields that come from a table.
    """
    may_be_an_edit = context.view_files and context.spec.samples == "rows"
    scope = Scope(row, context.spec, cells or {}, _INSTRUCTIONS_FIRST if may_be_an_edit else _USUAL_CAPTIONS)
    captions, origin = captions_in(scope)
    origins = {"captions": origin} if captions else {}
    label = row.label
    if label is None:
        label, origin = _label_in(scope)
        origins |= {"labels": origin} if origin else {}
    return row.replace(
        images={**row.images, **_views_in(scope, context, only_joined=False)} if finds_views else row.images,
        captions=captions or row.captions,
        label=label,
        url=row.url or _url_in(scope),
        origins={**row.origins, **origins},
    )


def choose_from_joined(sample: Sample, context: Context) -> Sample:
    """After a join: chooses again where a reference names one of the joined table's columns. Raises Rejected."""
    spec, scope = context.spec, Scope(sample, context.spec)
    if not sample.joined:
        return sample

    def is_joined(*chosen: str | None) -> bool:
        return any(has_cell(sample.joined, name) for name in references.fields_in(chosen))

    if is_joined(spec.caption, *spec.caption_names):
        sample = sample.replace(captions=captions_in(scope)[0])
    if is_joined(spec.label):
        sample = sample.replace(label=_label_in(scope)[0])
    return sample.replace(images={**sample.images, **_views_in(scope, context, only_joined=True)})
