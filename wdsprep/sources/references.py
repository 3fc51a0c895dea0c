"""How a recipe refers to things: by a field, a path into one, or a pattern with `{field}` in it.

Filling a pattern is plain substitution, so nothing in a value is ever taken for a field.
"""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from wdsprep.dataset.fields import field_in
from wdsprep.sources.conventions import CAPTION_SUFFIXES, OTHER_CAPTION_SUFFIXES
from wdsprep.sources.names import media_suffixes

NAME = "{name}"
ANY_PICTURE = ".*"
_MARK = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_TEXT_FILES = tuple(f".{suffix}" for suffix in (*CAPTION_SUFFIXES, *OTHER_CAPTION_SUFFIXES, "cls"))


def check_template(template: Any) -> str:
    if not isinstance(template, str):
        raise ValueError('put it in quotes, as in "{caption}, by sks"')
    if re.search("[{}]", _MARK.sub("", template)):
        raise ValueError("write a field as {NAME}, and a brace that is meant as text twice")
    return template


def template_fields(template: str | None) -> list[str]:
    return [name for name in _MARK.findall(template or "") if name]


def fill_template(template: str, values: Mapping[str, str]) -> str:
    return _MARK.sub(lambda mark: values[mark[1]] if mark[1] else mark[0][0], template)


def is_a_field(reference: str) -> bool:
    """As `a.b` and `{a.b}` are. Any other reference is a template."""
    return "{" not in field_in(reference)


def fields_in(references: Iterable[str | None]) -> list[str]:
    return [name for x in references if x for name in ([field_in(x)] if is_a_field(x) else template_fields(x))]


def filled(reference: str, text_of: Callable[[str], str | None]) -> str | None:
    """None if a field is missing."""
    if is_a_field(reference):
        return text_of(field_in(reference))
    values = {name: text for name in template_fields(reference) if (text := text_of(name)) is not None}
    return fill_template(reference, values) if values.keys() >= set(template_fields(reference)) else None


@dataclass(frozen=True)
class Pattern:
    """Finds files by the name that they share with a sample."""

    text: str  # such as `control/{name}_0.*`
    regex: re.Pattern[str]
    preferred: str = ""  # the extension that counts if several fit

    @property
    def folder(self) -> str:
        """What stands before the name, up to its last slash."""
        return "".join(self.text.partition(NAME)[0].rpartition("/")[:2])

    def stem(self, path: str) -> str | None:
        """What {name} stands for, behind the folders that hold the whole pattern. None if the path does not fit."""
        match = self.regex.fullmatch(path)
        return match["outer"] + match["start"] + match["name"] if match else None

    def find(self, paths: Iterable[tuple[int, str]]) -> dict[int, str]:
        """The stems of those that fit, by their numbers."""
        found = {at: (stem, path) for at, path in paths if (stem := self.stem(path))}
        exact = {stem for stem, path in found.values() if path.lower().endswith(self.preferred)}
        return {at: x for at, (x, path) in found.items() if x not in exact or path.lower().endswith(self.preferred)}


def _regex(text: str, ending: str) -> re.Pattern[str]:
    before, *after = (re.escape(part).replace(r"\*", "[^/]*") for part in text.split(NAME))
    spans_folders = before[-1:] in ("", "/") and len(after) == 1
    name = ".+?" if spans_folders else "[^/]+?"
    outer = "" if spans_folders and not before else "(?:.*?/)??"
    head, star, tail = before.rpartition("[^/]*")  # what a * before the name stands for is a part of the name
    before = f"{head}(?P<start>{star}){tail}"
    return re.compile(f"(?P<outer>{outer}){before}(?P<name>{name})(?i:{'(?P=name)'.join(after)}{ending})", re.DOTALL)


def _any_suffix(videos: bool) -> str:
    return rf"\.(?:{'|'.join(media_suffixes(videos))})"


def _written_out(text: str, videos: bool) -> Pattern:
    if text.endswith(ANY_PICTURE):
        return Pattern(text, _regex(text.removesuffix(ANY_PICTURE), _any_suffix(videos)))
    return Pattern(text, _regex(text, ""))


def _from_an_ending(ending: str, videos: bool) -> Pattern:
    """`source.png` also finds a.source.jpg, since people mix formats. `png` alone finds nothing else."""
    text = NAME + (ending if ending.startswith(("-", "_")) else "." + ending.lstrip("."))
    start, _, extension = text.rpartition(".")
    if extension.lower() not in media_suffixes(videos):
        return Pattern(text + ANY_PICTURE, _regex(text, f"(?:{_any_suffix(videos)})?"))
    if start == NAME:
        return _written_out(text, videos)
    return Pattern(start + ANY_PICTURE, _regex(start, _any_suffix(videos)), f".{extension.lower()}")


@functools.cache
def picture_pattern(reference: str | None, videos: bool = False) -> Pattern | None:
    """What a reference to a picture means for files' names. None if only a row's fields can fill it in."""
    if not reference:
        return None
    text = reference.removeprefix("./").replace(f"{{folder}}/{NAME}", NAME)
    if "{" in text:
        return _written_out(text, videos) if set(template_fields(text)) == {"name"} and text != NAME else None
    if text.endswith("/"):
        return _written_out(text + NAME + ANY_PICTURE, videos)
    if "*" in text.removesuffix(ANY_PICTURE):
        return _written_out(text.replace("*", NAME, 1), videos)
    return _from_an_ending(text, videos)


def text_pattern(reference: str | None) -> Pattern | None:
    """For a caption or a label that lies in a file, such as `prompts/{name}.txt`."""
    if reference and NAME in reference and reference.lower().endswith(_TEXT_FILES):
        return picture_pattern(reference)
    return None


def path_of(reference: str, text_of: Callable[[str], str | None]) -> str | None:
    """The path that a row's fields give for a picture. None if they give none."""

    def cell(name: str) -> str | None:
        return (text_of(name) or text_of(f"{name}_file_name") or "").strip() or None  # as `datasets` names a picture

    return filled(reference, cell)
