"""Which folders of a source are its classes."""

import re
from collections.abc import Callable, Sequence

from wdsprep.errors import UsageError
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.kinds import without_archive_suffix
from wdsprep.text import storable

ClassOf = Callable[[str], str | None]  # takes an image's path

_SPLIT = re.compile(r"(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval)[-_]?\d*", re.IGNORECASE)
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


def _are_download_shards(images: Sequence[str]) -> bool:
    """img2dataset's `files` output has 00012/000120345.jpg."""
    return all(re.fullmatch(r"(\d{5,})/\1\d+\.\w+", path) for path in images)


def _by_number(folders: Sequence[str], source: str, listing: Listing) -> ClassOf:
    for folder in folders:
        if not (folder.isdecimal() and int(folder) < _MOST_NUMBERED_CLASSES):
            raise UsageError(f"{source} has images in {folder or 'no folder'}, but source.class_folders is `numbers`")
    listing.classes, listing.numbered = [str(number) for number in range(max(map(int, folders)) + 1)], True
    return lambda path: str(int(_top_folder(path)))


def _warn_of_odd_folders(folders: Sequence[str], source: str, listing: Listing) -> None:
    if "" in folders:
        listing.warn(f"{source} has images outside its class folders; they form class 0, with an empty name")
    elif all(map(str.isdecimal, folders)):
        for label, folder in enumerate(folders):
            if label != int(folder):
                listing.warn(
                    f"the folders of {source} are sorted as text, as in torchvision, so {folder} gets the label "
                    f"{label}. To take their names as the labels, add --set source.class_folders=numbers"
                )
                return


def are_splits(images: Sequence[str], source: str, listing: Listing) -> bool:
    """Whether the top-level folders are such as train and val. If so, it warns that they are mixed."""
    folders = sorted(set(map(_top_folder, images)))
    if len(folders) < 2 or not all(map(_SPLIT.fullmatch, folders)):
        return False
    example = next(filter(re.compile("(?i)train").match, folders), folders[0])
    listing.warn(
        f"{source} holds the splits {', '.join(folders)}, and all are mixed into one dataset. "
        f"To encode one, name its folder, as in {without_archive_suffix(source)}/{example}"
    )
    return True


def settle_classes(
    images: Sequence[str], source: str, has_splits: bool, context: Context, listing: Listing
) -> ClassOf | None:
    """Adds the classes of a folder or a zip to the listing. None if its folders are no classes."""
    folders, mode = sorted(set(map(_top_folder, images))), context.spec.class_folders
    if mode == "numbers":
        return _by_number(folders, source, listing)
    if mode == "always":
        listing.classes += {own_folder(path, source) for path in images}
        return lambda path: own_folder(path, source)
    class_of: ClassOf = _folder_in_split if has_splits else _top_folder
    classes = sorted({name for name in map(_folder_in_split, images) if name}) if has_splits else folders
    are_several = len(classes) > 1 and not _are_download_shards(images)
    if not (are_several or (len(classes) == 1 and classes[0] and listing.was_a_class(classes[0], source))):
        return None
    if not has_splits and are_several:
        _warn_of_odd_folders(folders, source, listing)
    listing.classes += classes
    listing.class_sources.append(source)
    return class_of
