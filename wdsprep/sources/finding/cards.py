"""The card of a Hub dataset, its README.md, says which files make its configs and their splits."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, BinaryIO

from wdsprep.errors import SourceError, UsageError
from wdsprep.sources.base import Context
from wdsprep.sources.conventions import CARD_FOLDERS, METADATA_TABLES, split_in
from wdsprep.sources.kinds import kind_by_name
from wdsprep.sources.names import is_media
from wdsprep.sources.splits import ALL, choose_split
from wdsprep.storage.streams.compression import read_whole

_CARD = "README.md"


def _text(open: Callable[[str], BinaryIO], context: Context) -> str:
    """Empty if it cannot be had, since a source's data does not depend on its README."""
    with contextlib.suppress(OSError, UsageError), open(_CARD) as handle:
        return read_whole(handle, _CARD, context.limits).decode("utf-8-sig", "replace")
    return ""


def _configs(card: str, where: str) -> list[dict[str, Any]]:
    header = re.match(r"\s*---\s*\n(.*?)\n---", card, re.DOTALL)
    if not (header and "configs" in header[1]):
        return []
    import yaml

    try:
        configs = yaml.safe_load(header[1]).get("configs")
    except (yaml.YAMLError, AttributeError, RecursionError):
        raise SourceError(f"the header of {where} is not valid YAML; mend it, or name the data's folder") from None
    return [x for x in configs if isinstance(x, dict)] if isinstance(configs, list) else []


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _globs(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each with its split, if the card gives one."""
    folder = f"{config['data_dir']}/".removeprefix("./").replace("//", "/") if config.get("data_dir") else ""
    for entry in _as_list(config.get("data_files") or "**"):
        split, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else (None, entry)
        yield from ((folder + str(path).removeprefix("./"), str(split or "")) for path in _as_list(paths))


def _default(configs: list[dict[str, Any]], source: str) -> dict[str, Any]:
    defaults = [x for x in configs if x.get("default")] or [x for x in configs if x.get("config_name") == "default"]
    if defaults or len(configs) == 1:
        return (defaults or configs)[0]
    folder, _, files = next(_globs(configs[0]))[0].rpartition("/")
    raise UsageError(
        f"{source} holds the configs {', '.join(str(x.get('config_name')) for x in configs[:20])}, and none is its "
        f"default. Name the files of one, as in '{source}/{folder or files}'. "
        f"To mix them, add --set source.splits={ALL}"
    )


def _is_media(name: str, context: Context) -> bool:
    """A video that only illustrates the card must not make a dataset one of clips."""
    return is_media(name, context.takes_videos or context.expects_no_videos)


def _of_config(names: set[str], config: dict[str, Any], source: str, context: Context) -> set[str]:
    """The files to read. A config that lists only tables leaves the pictures to them."""
    from fsspec.utils import glob_translate

    splits: dict[str, str] = {}
    for glob, split in _globs(config):
        matches = re.compile(glob_translate(re.sub(r"(?<!^)(?<!/)\*\*|\*\*(?![/$])(?=.)", "*", glob))).match
        splits |= dict.fromkeys(filter(matches, names), split_in(split) or split)
    if not splits:  # the card is of another version, or only some of the files were copied
        return names
    is_wanted = choose_split({name: x for name, x in splits.items() if x}, source, context)
    kinds = {"picture" if _is_media(name, context) else kind_by_name(name) for name in splits}

    def is_for_the_card_to_say(name: str) -> bool:
        if _is_media(name, context):
            return "urls" not in kinds or "picture" in kinds
        folder, _, own = name.rpartition("/")
        describes_them = own in METADATA_TABLES and any(x.startswith(folder) for x in splits if _is_media(x, context))
        return kind_by_name(name) is not None and not describes_them

    return {x for x in names if (x in splits and is_wanted(x)) or not (x in splits or is_for_the_card_to_say(x))}


def _teasers(names: set[str], card: str, context: Context) -> set[str]:
    """The pictures of folders that hold only what the card shows."""
    shown = {x for x in re.findall(r"[^\s\"'()<>=]+", card) if _is_media(x, context)}
    if not shown:
        return set()
    shown |= {"/".join(x.split("/")[start:]) for x in shown for start in range(x.count("/") + 1)}
    pictures = [name for name in names if _is_media(name, context)]
    with_others = {name.rpartition("/")[0] for name in pictures if name not in shown}
    teasers = {
        x for x in pictures if x.rpartition("/")[0] not in with_others and f"{x.rpartition('.')[0]}.txt" not in names
    }
    if any(kind_by_name(name) not in (None, "urls") and "metadata" not in name for name in names):
        return teasers
    teasers = {name for name in teasers if name.rpartition("/")[0].lower() in CARD_FOLDERS}  # any other may be a class
    return teasers if len(teasers) < len(pictures) else set()


def as_its_card_says(
    files: Collection[str], open: Callable[[str], BinaryIO], source: str, context: Context
) -> Collection[str]:
    """Without the files of its other configs and splits, and the pictures that only illustrate the card."""
    if _CARD not in files or ALL in context.spec.splits:
        return files
    card, names = _text(open, context), set(files)
    if configs := _configs(card, f"{source}/{_CARD}"):
        names = _of_config(names, _default(configs, source), source, context)
    return names - _teasers(names, card, context)
