"""Lines of the past and of the lists of skips, with digests in the place of all names."""

import json
from collections.abc import Collection, Iterable

from wdsprep.dataset.identity import IDENTITY_FIELD, VIEW_IDENTITIES
from wdsprep.dataset.past import Line, as_past
from wdsprep.dataset.takedowns import BARS, IN_DROP_LIST, KNOWN_AS, STEP, Takedowns, any_file_named, name_digest
from wdsprep.remixing.decide.facts import names_in, pictures_of

_HARMLESS = ("step", "reason", "dataset", "source", "key", "first_key", IDENTITY_FIELD, VIEW_IDENTITIES)


def digests_of(names: Iterable[str | None]) -> set[str]:
    return {name_digest(name).hex() for name in names if name}


def full_name(line: Line) -> str | None:
    """As `SOURCE/SOURCE_KEY`, of a sample that `encode` has skipped. Those of the others are among their `names`."""
    is_skipped = line.get("step") == "encode" and line.get("source") and line.get("source_key")
    return "{source}/{source_key}".format_map(line) if is_skipped else None


def known_as(line: Line) -> set[str]:
    """The digests of all by which a list may name its sample."""
    return digests_of([*names_in(line), full_name(line)]).union(line.get(KNOWN_AS, ()))


def tombstone(line: Line, sought: Collection[str], is_main_sought: bool, in_use: Collection[str]) -> Line:
    """What is kept of a sample that goes, for the sake of those of its pictures that are `sought`.

    `in_use` are the digests of names that a remaining sample has too, and that must not be barred.
    """
    bars = digests_of([*sought, line.get("key"), line.get("first_key")])
    if is_main_sought:
        bars |= known_as(line)
    elif KNOWN_AS not in line:  # its own picture may stay, or come again beside another control
        bars |= digests_of(name for name in names_in(line) if "/" in name or name == line.get("source_key"))
    kept = {name: line[name] for name in ("key", "first_key", IDENTITY_FIELD, VIEW_IDENTITIES) if name in line}
    digests = {KNOWN_AS: sorted(known_as(line)), BARS: sorted(bars.difference(in_use))}
    return {"step": STEP, "reason": IN_DROP_LIST, "detail": "", **kept, **digests}


def name_bars(line: Line, in_use: Collection[str]) -> set[str]:
    """For a sample whose file's hash is not known."""
    names = filter(None, [*line.get("names", ()), full_name(line)])
    return digests_of(any_file_named(name) for name in names if name_digest(name).hex() not in in_use)


def _is_of_one(line: Line, takedowns: Takedowns) -> bool:
    """Whether it tells of a sample that was taken down, or of a copy that gave way to one."""
    names = [*pictures_of(line), line.get("key"), line.get("first_key"), full_name(line), *line.get("names", ())]
    if not line.get(IDENTITY_FIELD):  # else its name may be that of another picture
        names.append(line.get("source_key"))
    return any(map(takedowns.has, names)) or ("kept" in line and _is_of_one(line["kept"], takedowns))


def _nameless(line: Line) -> Line:
    """A later list still finds it, and can follow it to the copy that it gave way to."""
    harmless = {name: value for name, value in line.items() if name in _HARMLESS}
    harmless |= {"source_key": "", "key": line.get("key", ""), "detail": "", KNOWN_AS: sorted(known_as(line))}
    return harmless | ({"kept": _nameless(line["kept"])} if "kept" in line else {})


def _cleaned(text: bytes, takedowns: Takedowns, source: str) -> bytes:
    stored = json.loads(text)
    line = stored if "step" in stored else as_past({"source": source} | stored)
    if KNOWN_AS not in line and _is_of_one(line, takedowns):
        return json.dumps(_nameless(line)).encode() + b"\n"
    if takedowns.is_named_in(line.get("detail", "")):
        return json.dumps(stored | {"detail": ""}).encode() + b"\n"
    return text


def without_names(data: bytes, takedowns: Takedowns, source: str = "") -> bytes:
    """A file of the past, or a unit's list of skips, whose `source` an earlier release did not state."""
    return b"".join(_cleaned(text, takedowns, source) for text in data.splitlines(keepends=True))
