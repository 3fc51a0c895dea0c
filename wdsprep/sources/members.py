"""Pairs the files of a tar, a zip or a folder into samples.

A family is all files whose names agree up to the first dot, which is WebDataset's idea of a sample.
It is too coarse: `v1.2.jpg` and `v1.3.jpg` are one family and two samples.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from wdsprep.errors import Rejected
from wdsprep.limits import exceeds
from wdsprep.records import MAIN, Sample, Skip, as_captions
from wdsprep.sources import fields
from wdsprep.sources.base import Context
from wdsprep.text import decode_text, parse_json

IMAGE_SUFFIXES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "apng", "webp", "avif", "gif", "bmp", "tif", "tiff"}
    | {"ppm", "pgm", "pbm", "pnm", "jp2", "heic", "heif", "jxl", "image", "img"}
)
CAPTION_SUFFIXES = ("txt", "caption", "text")
_JUNK = frozenset({".DS_Store", "__MACOSX", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints", "@eaDir"})


def is_junk(path: str) -> bool:
    parts = path.split("/")
    return parts[-1].startswith("._") or not _JUNK.isdisjoint(parts)


def tidy(path: str) -> str:
    while path.startswith(("./", "/")):
        path = path.partition("/")[2]
    return path


def family(path: str) -> str:
    dot = path.find(".", path.rfind("/") + 2)
    return path if dot < 0 else path[:dot]


def is_image(path: str, chosen: str | None = None) -> bool:
    if chosen:
        return path.lower().endswith("." + chosen.lower().lstrip("."))
    return path.rpartition(".")[2].lower() in IMAGE_SUFFIXES and family(path) != path


@dataclass(slots=True)
class Group:
    """One sample's files, as positions in the list of names that it was made from."""

    key: str
    first: int  # the image, unless there is a problem
    sidecars: dict[str, int] = field(default_factory=dict)  # by suffix
    problem: tuple[str, str] | None = None


def _split_suffix(name: str) -> tuple[str, str]:
    if family(name) == name:
        return name, ""
    stem, _, suffix = name.rpartition(".")
    return stem, suffix


def _prefixes(name: str) -> Iterator[str]:
    """`a.b.txt` gives `a.b`, then `a`."""
    shortest = len(family(name))
    while len(name) > shortest:
        name = name.rpartition(".")[0]
        yield name


def _pair_family(names: Sequence[str], positions: list[int], chosen: str | None) -> list[Group]:
    images: list[Group] = []
    owners: dict[str, list[Group]] = defaultdict(list)
    others: dict[str, list[int]] = defaultdict(list)
    for position in positions:
        name = names[position]
        if is_image(name, chosen):
            images.append(group := Group(name.rpartition(".")[0], position))
            owners[name].append(group)
            owners[group.key].append(group)
        else:
            others[name].append(position)

    def attach(groups: list[Group], suffix: str, copies: list[int]) -> None:
        # An archive can hold a name twice. Equal counts pair up in order; anything else would be a guess.
        repeats = len({names[group.first] for group in groups}) < len(groups)
        for number, group in enumerate(groups):
            if len(copies) == len(groups):
                group.sidecars.setdefault(suffix, copies[number])
            elif len(copies) == 1 and not repeats:
                group.sidecars.setdefault(suffix, copies[0])
            else:
                group.problem = "ambiguous_members", f"{len(groups)} images, {len(copies)} .{suffix}"

    unowned = []
    for name, copies in others.items():
        prefix = next(filter(owners.__contains__, _prefixes(name)), None)
        if prefix:
            attach(owners[prefix], name[len(prefix) + 1 :].lower(), copies)
        else:
            unowned.append(name)
    if not unowned:
        return images
    heirs: dict[str, list[Group]] = defaultdict(list)  # `a.input.jpg` may have `a.txt`
    for group in images:
        for prefix in _prefixes(group.key):
            heirs[prefix].append(group)
    orphans: dict[str, Group] = {}
    for name in sorted(unowned, key=len, reverse=True):
        stem, suffix = _split_suffix(name)
        if stem in heirs:
            attach(heirs[stem], suffix.lower(), others[name])
        else:
            key = stem if images else family(name)
            orphan = orphans.setdefault(key, Group(key, others[name][0]))
            if others[name][0] <= orphan.first:
                orphan.first, orphan.problem = others[name][0], ("no_image", name)
    return [*images, *orphans.values()]


def pair(names: Sequence[str], chosen: str | None = None) -> list[Group]:
    """The samples that these files make, in the order of their images. `chosen` is the images' suffix."""
    families: dict[str, list[int]] = defaultdict(list)
    for position, name in enumerate(names):
        families[family(name)].append(position)
    groups = [group for members in families.values() for group in _pair_family(names, members, chosen)]
    return sorted(groups, key=lambda group: group.first)


def check_size(name: str, size: int, context: Context) -> None:
    if size > context.limits.member_bytes:
        raise Rejected("too_large", exceeds(f"{name} ({size:,} bytes)", context.limits, "member_bytes"))


def _metadata(group: Group, read: Callable[[int], bytes], context: Context) -> tuple[str, dict[str, Any]]:
    """The JSON member as text, and its fields."""
    if "json" not in group.sidecars:
        return "{}", {}
    text = decode_text(read(group.sidecars["json"]))
    if not text.strip():
        return "{}", {}
    try:
        parsed = parse_json(text, context.limits.json_depth)
    except ValueError as error:
        raise Rejected("bad_metadata", str(error)) from None
    if isinstance(parsed, dict):
        return text, parsed
    return text, {}


def _label(group: Group, read: Callable[[int], bytes], parsed: dict[str, Any], chosen: str | None) -> int | None:
    suffix = (chosen or "cls").lower().lstrip(".")
    if suffix in group.sidecars:
        return fields.as_label(decode_text(read(group.sidecars[suffix])))
    if chosen:
        return fields.as_label(fields.lookup(parsed, chosen))
    return None


def _caption(group: Group, read: Callable[[int], bytes], parsed: dict[str, Any], chosen: str | None) -> str | None:
    """A file of its own stands before a field of the JSON member."""
    suffixes = [chosen.lower().lstrip(".")] if chosen else CAPTION_SUFFIXES
    for suffix in suffixes:
        if suffix in group.sidecars:
            return decode_text(read(group.sidecars[suffix]))
    return fields.first_text(parsed, chosen, fields.CAPTION_NAMES)


def to_sample(
    group: Group, read: Callable[[int], bytes], context: Context, progress: float, label: int | str | None = None
) -> Sample | Skip:
    """Reads a group's small files. `read` takes one of its positions. A given `label` stands before the files' own."""
    if group.problem:
        return Skip(group.key, *group.problem)
    spec = context.spec
    try:
        meta, parsed = _metadata(group, read, context)
        caption = _caption(group, read, parsed, spec.caption)
        if label is None:
            label = _label(group, read, parsed, spec.label)
    except Rejected as rejected:
        return Skip(group.key, rejected.reason, rejected.detail)
    return Sample(
        key=group.key,
        images={MAIN: functools.partial(read, group.first)},
        captions=as_captions(caption),
        label=label,
        url=fields.first_text(parsed, spec.url, fields.URL_NAMES) or "",
        meta=meta,
        fields=parsed,
        progress=progress,
        others=group.sidecars,
    )
