"""Which folders of a source are its classes."""

import functools
import re
from collections.abc import Callable, Sequence

from wdsprep.errors import UsageError
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.conventions import split_in
from wdsprep.sources.kinds import without_archive_suffix
from wdsprep.text import storable

ClassOf = Callable[[str], str | None]  # takes an image's path

_MOST_NUMBERED_CLASSES = 1_000_000


def _top_folder(path: str) -> str:
    folder, slash, _ = path.partition("/")
    return storable(folder) if slash else ""


def _folder_in_split(path: str) -> str | None:
    return _top_folder(path.partition("/")[2]) or None


def own_folder(path: str, source: str) -> str:
    """The folder that holds the image, or else the source itself."""
    folder = path.rpartition("/")[0] or without_archive_suffix(source)
    return storable(folder.rpartition("/")[2])


def is_a_shards_name(tar: str) -> bool:
    """As `train-0007.tar` is, and ImageNet's `n01440764.tar` is not."""
    return bool(re.fullmatch(r"(.*[-_.]|shard|part|data|train)?\d+", own_folder("", tar)))


def _are_download_shards(images: Sequence[str]) -> bool:
    """img2dataset's `files` output has 00012/000120345.jpg."""
    return all(re.fullmatch(r"(\d{5,})/\1\d+\.\w+", path) for path in images)


def _by_number(folders: Sequence[str], source: str, listing: Listing) -> ClassOf:
    for folder in folders:
        if not (folder.isdecimal() and int(folder) < _MOST_NUMBERED_CLASSES):
            raise UsageError(f"{source} has images in {folder or 'no folder'}, but source.class_folders is `numbers`")
    listing.classes, listing.numbered = [str(number) for number in range(max(map(int, folders)) + 1)], True
    return lambda path: str(int(_top_folder(path)))


def _in_the_order_of_their_numbers(classes: Sequence[str], listing: Listing) -> list[str] | None:
    """With the numbers that no folder has. None unless all are numbers, and the plan has not ranked them as text."""
    if not all(name.isascii() and name.isdecimal() and int(name) < _MOST_NUMBERED_CLASSES for name in classes):
        return None
    by_number, width = {int(name): name for name in classes}, min(map(len, classes))
    if len(by_number) < len(classes):
        raise UsageError("two class folders have the same number; rename one, or add --set source.class_folders=sorted")
    if any(not name.isdecimal() or int(name) != label for label, name in enumerate(listing.planned_classes)):
        return None
    return [by_number.get(number, str(number).zfill(width)) for number in range(max(by_number) + 1)]


def settle_classes(images: Sequence[str], source: str, context: Context, listing: Listing) -> ClassOf | None:
    """Adds the classes of a folder or a zip to the listing. None if its folders are no classes."""
    folders, mode = sorted(set(map(_top_folder, images))), context.spec.classes
    is_sorted = mode in ("sorted", "unless-zip")
    if mode == "numbers":
        return _by_number(folders, source, listing)
    if mode == "always":
        class_of: ClassOf = functools.partial(own_folder, source=source)
        classes = sorted({own_folder(path, source) for path in images})
    else:
        has_splits = all(map(split_in, folders))
        class_of = _folder_in_split if has_splits else _top_folder
        classes = sorted({name for name in map(_folder_in_split, images) if name}) if has_splits else folders
        has_a_nameless_class = is_sorted or context.spec.samples == "pictures"
        if "" in classes and not has_a_nameless_class:
            classes, class_of = classes[1:], lambda path: _top_folder(path) or None
        are_several = len(classes) > 1 and not _are_download_shards(images)
        if not (are_several or (len(classes) == 1 and classes[0] and listing.was_a_class(classes[0], source))):
            return None
        listing.class_sources.append(source)
    numbered = not is_sorted and classes and _in_the_order_of_their_numbers(classes, listing)
    listing.classes, listing.numbered = listing.classes + (numbered or classes), bool(numbered)
    return class_of
