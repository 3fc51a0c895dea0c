"""The files that belong to an image without sharing its name: views, masks, and captions in a folder of their own."""

import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from wdsprep.records import picture_name
from wdsprep.sources.base import Context
from wdsprep.sources.names import family, is_image, prefixes, split_suffix, with_separator, without_image_suffix
from wdsprep.sources.pairing import SampleFiles, pair_by_name
from wdsprep.sources.remarks import MASKS

_MASK_SUFFIX = re.compile(r"[-_.]mask(label)?$", re.IGNORECASE)
_MASK_FOLDER = re.compile(r"(^|/)masks?/", re.IGNORECASE)
_IMAGE_FOLDERS = ("", "images/", "image/", "imgs/", "img/")  # only beside these is `masks` no class
_CAPTION_FOLDER = re.compile(r"(^|/)(captions?|texts?|txt|prompts)/", re.IGNORECASE)


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _without_suffix(name: str, file: str) -> str | None:
    """What is left of a name that ends in a view's `file`, which may leave out the format. None for any other name."""
    suffix = with_separator(file)
    for spelled in (name, without_image_suffix(name)):
        if spelled.lower().endswith(suffix):
            return spelled[: -len(suffix)]
    return None


def _without_folder(name: str, folder: str) -> str | None:
    """The stem of an image that lies in a view's folder, less that folder. None for any other file."""
    before, found, after = f"/{name}".partition(f"/{folder}")
    if not (found and is_image(name)):
        return None
    return without_image_suffix(f"{before}/{after}").removeprefix("/")


def _own_suffixes(context: Context) -> list[str]:
    """Those that come before the first dot, and so split a sample's files over several families."""
    return [x for x in (*context.view_files, context.spec.image) if x and x.startswith(("-", "_")) and "/" not in x]


def sample_family(name: str, context: Context) -> str:
    """Equal for all files of one sample, unless one of them `lies_apart`."""
    for suffix in _own_suffixes(context):
        name = _without_suffix(name, suffix) or name
    return _MASK_SUFFIX.sub("", _composed(family(name)))


def lies_apart(name: str, context: Context) -> bool:
    """Whether it may belong to an image in another folder, so that only all names together can pair it."""
    if "/" not in name:
        return False
    in_a_views_folder = any(file.endswith("/") and _without_folder(name, file) for file in context.view_files)
    return in_a_views_folder or bool((_MASK_FOLDER if is_image(name) else _CAPTION_FOLDER).search(name))


class _Images:
    """Finds the samples that a file may belong to."""

    def __init__(self, groups: Sequence[SampleFiles], names: Sequence[str], chosen: str | None) -> None:
        self._groups, self._names, self._chosen = [x for x in groups if not x.strays], names, chosen

    def _stem(self, group: SampleFiles) -> str:
        if self._chosen and self._chosen.startswith(("-", "_")):  # as in `a_target.png` beside `a_source.png`
            return _composed(_without_suffix(self._names[group.first], self._chosen) or "")
        return _composed(group.key)

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[SampleFiles]]:
        exact, shortened = defaultdict(list), defaultdict(list)
        for group in self._groups:
            exact[self._stem(group)].append(group)
            exact[_composed(self._names[group.first])].append(group)
            for prefix in prefixes(self._stem(group)):
                shortened[prefix].append(group)
        return {**shortened, **exact}

    @functools.cached_property
    def _by_stem_less_a_folder(self) -> dict[str, list[SampleFiles]]:
        found = defaultdict(list)
        for group in self._groups:
            parts = self._stem(group).split("/")
            for stem in {"/".join(parts[:at] + parts[at + 1 :]) for at in range(len(parts) - 1)}:
                found[stem].append(group)
        return dict(found)

    def named(self, stem: str) -> list[SampleFiles]:
        return self._by_stem.get(_composed(stem), [])

    def beside(self, stem: str) -> list[SampleFiles]:
        """`stem` is that of a file in a sibling folder, less that folder."""
        return self.named(stem) or self._by_stem_less_a_folder.get(_composed(stem), [])


def _attach(owners: Sequence[SampleFiles], suffix: str, position: int, names: Sequence[str]) -> None:
    """`a.jpg` and `a.png` may share a file. Images in different folders, or of one name, may not."""
    own_names = {names[group.first] for group in owners}
    is_clear = len(own_names) == len(owners) and len({name.rpartition("/")[0] for name in own_names}) == 1
    for group in owners:
        if not is_clear:
            group.problem = "ambiguous_members", f"{len(owners)} images could own {names[position]}"
        elif group.sidecars.setdefault(suffix, position) != position:
            group.problem = "ambiguous_members", f"it has {names[group.sidecars[suffix]]} and {names[position]}"


def _view_files(names: Sequence[str], context: Context) -> Iterator[tuple[int, str, str]]:
    """The position of each file that a view takes, the view's `file`, and the stem of its image."""
    for file in context.view_files:
        strip = _without_folder if file.endswith("/") else _without_suffix
        for position, name in enumerate(names):
            if stem := strip(name, file):
                yield position, file, stem


def _adopt(position: int, images: _Images, names: Sequence[str], context: Context) -> bool:
    """Gives a file that has no image of its very name to the one that it was meant for."""
    name = names[position]
    stem, suffix = split_suffix(name)
    if not suffix or is_image(name):
        return False
    owners, folder = [], _CAPTION_FOLDER.search(stem)
    if not name.isascii() or _own_suffixes(context):
        owners = images.named(stem)
    if folder and not owners:
        owners = images.beside(stem[: folder.end(1)] + stem[folder.end() :])
    owners = [group for group in owners if suffix.lower() not in group.sidecars]
    if not owners:
        return False
    _attach(owners, suffix.lower(), position, names)
    return True


def _masked_by(mask: SampleFiles, images: _Images) -> list[SampleFiles]:
    """Empty for an image that is no mask. `ski_mask.jpg` is one only if there is a `ski.jpg`."""
    stems = [_MASK_SUFFIX.sub("", mask.key)]
    if folder := _MASK_FOLDER.search(mask.key):
        before, after = stems[0][: folder.end(1)], stems[0][folder.end() :]
        stems = [before + name + after for name in _IMAGE_FOLDERS]
    elif mask.sidecars and not mask.key.lower().endswith(".mask"):  # a caption of its own makes it a sample
        return []
    return [group for stem in stems for group in images.named(stem) if group is not mask]


def _is_a_mask(group: SampleFiles, images: _Images, names: Sequence[str], context: Context) -> bool:
    if context.spec.masks_are_samples or "mask" not in group.key.lower():
        return False
    owners = _masked_by(group, images)
    if not owners:
        return False
    for owner in owners:
        owner.remark(MASKS, names[group.first])
    return True


def _mark_namesakes(groups: Sequence[SampleFiles]) -> None:
    """A joined table may name an image without its folder, which is ambiguous for these."""
    uses = Counter(key.rpartition("/")[2] for key in {group.key for group in groups if not group.problem})
    for group in groups:
        group.has_namesake = uses[group.key.rpartition("/")[2]] > 1


def pair(names: Sequence[str], context: Context, without: Sequence[int] = ()) -> list[SampleFiles]:
    """The samples that these files make, in the order of their images. Those at `without` are no part of any."""
    view_files = list(_view_files(names, context))
    taken = {*without, *(position for position, _, _ in view_files)}
    groups = pair_by_name(names, (at for at in range(len(names)) if at not in taken), context.spec.image)
    images, kept = _Images(groups, names, context.spec.image), []
    for group in groups:
        if group.strays:
            adopted = [_adopt(position, images, names, context) for position in group.strays]
            if not all(adopted):
                kept.append(group)
        elif not _is_a_mask(group, images, names, context):
            kept.append(group)
    for position, file, stem in view_files:
        owners = images.beside(stem) if file.endswith("/") else images.named(stem)
        _attach(owners, picture_name(file), position, names)
        if not owners:
            kept.append(SampleFiles(stem, position, problem=("no_image", names[position]), strays=(position,)))
    if context.is_joined:
        _mark_namesakes(kept)
    return sorted(kept, key=lambda group: group.first)
