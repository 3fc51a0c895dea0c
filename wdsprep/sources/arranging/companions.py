"""The files that belong to a picture without sharing its name: views, masks, and captions in a folder of their own."""

import functools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence

from wdsprep.records import picture_name
from wdsprep.sources.arranging import thumbnails
from wdsprep.sources.arranging.pairing import SampleFiles, pair_by_name
from wdsprep.sources.base import Context
from wdsprep.sources.conventions import CAPTION_FOLDER, IMAGE_FOLDERS, MASK_ENDING, MASK_FOLDER, PLAIN, TARGET, role_of
from wdsprep.sources.names import family, prefixes, split_suffix
from wdsprep.sources.references import NAME, Pattern, text_pattern
from wdsprep.sources.spec import SourceSpec
from wdsprep.sources.unread_videos import refuse_unexpected


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _patterns(context: Context) -> dict[str, Pattern]:
    """Those of the views and of the files of text, by the names that their files get in a sample."""
    found = {file: context.pattern(file) for file in context.view_files}
    found |= {x: text_pattern(x) for x in context.spec.text_references}
    return {picture_name(reference): pattern for reference, pattern in found.items() if pattern}


def all_patterns(context: Context) -> list[Pattern]:
    return list(filter(None, [*_patterns(context).values(), context.pattern(context.spec.image)]))


def sample_family(name: str, patterns: Sequence[Pattern]) -> str:
    """Equal for all files of one sample, unless one of them `lies_apart`."""
    stem = next(filter(None, (pattern.stem(name) for pattern in patterns)), name)
    return MASK_ENDING.sub("", _composed(family(stem)))


def lies_apart(name: str, patterns: Sequence[Pattern], context: Context) -> bool:
    """Whether it may belong to a picture in another folder, so that only all names together can pair it."""
    if "/" not in name:
        return False
    in_a_patterns_folder = any(pattern.folder and pattern.stem(name) for pattern in patterns)
    return in_a_patterns_folder or bool((MASK_FOLDER if context.is_media(name) else CAPTION_FOLDER).search(name))


class _Images:
    """Finds the samples that a file may belong to."""

    def __init__(self, groups: Sequence[SampleFiles], names: Sequence[str], stems: dict[int, str]) -> None:
        """`stems` has what {name} stands for in `source.image`."""
        self._groups, self._names, self._stems = groups, names, stems
        self.of_views: dict[str, list[SampleFiles]] = {}  # by the path of a view's file, less its suffix

    def _indexed(self, stems_of: Callable[[str], list[str]]) -> dict[str, list[SampleFiles]]:
        exact, shortened = defaultdict(list), defaultdict(list)
        for group in (group for group in self._groups if not group.strays):
            own = {self._stems.get(group.first, group.key), group.key, self._names[group.first]}
            stems = {stem for name in own for stem in stems_of(_composed(name))}
            for stem in stems:
                exact[stem].append(group)
            for prefix in {prefix for stem in stems for prefix in prefixes(stem)} - stems:
                shortened[prefix].append(group)
        return {**shortened, **exact}

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[SampleFiles]]:
        return self._indexed(lambda name: [name])

    @functools.cached_property
    def _by_stem_less_a_folder(self) -> dict[str, list[SampleFiles]]:
        return self._indexed(_less_a_folder)

    def named(self, stem: str) -> list[SampleFiles]:
        return self._by_stem.get(_composed(stem), [])

    def beside(self, stem: str) -> list[SampleFiles]:
        """`stem` is that of a file in a sibling folder, less that folder."""
        return self.named(stem) or self._by_stem_less_a_folder.get(_composed(stem), [])


def _less_a_folder(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:at] + parts[at + 1 :]) for at in range(len(parts) - 1)]


def _attach(owners: Sequence[SampleFiles], suffix: str, position: int, names: Sequence[str]) -> None:
    """`a.jpg` and `a.png` may share a file. Images in different folders, or of one name, may not."""
    own_names = {names[group.first] for group in owners}
    is_clear = len(own_names) == len(owners) and len({name.rpartition("/")[0] for name in own_names}) == 1
    for group in owners:
        if not is_clear:
            group.problem = "ambiguous_members", f"{len(owners)} images could own {names[position]}"
        elif group.sidecars.setdefault(suffix, position) != position:
            group.problem = "ambiguous_members", f"it has {names[group.sidecars[suffix]]} and {names[position]}"


def _adopt(position: int, images: _Images, names: Sequence[str], has_own_stems: bool, context: Context) -> bool:
    """Gives a file that has no picture of its very name to the one that it was meant for."""
    name, named = names[position], context.spec.text_files
    whole = max((x for x in named if name.lower().endswith(f".{x}")), key=len, default=None)  # such as long.txt
    stem, suffix = (name[: -len(whole) - 1], whole) if whole else split_suffix(name)
    if not suffix or context.is_media(name):
        return False
    owners, folder = [], CAPTION_FOLDER.search(stem)
    if not name.isascii() or has_own_stems:
        owners = images.named(stem) or images.of_views.get(stem, [])
    if folder and not owners:
        owners = images.beside(stem[: folder.end(1)] + stem[folder.end() :])
        by_role = ([group for group in owners if role_of(group.folder) == role] for role in (TARGET, PLAIN))
        owners = next(filter(None, by_role), owners)
    owners = [group for group in owners if suffix.lower() not in group.sidecars]
    _attach(owners, suffix.lower(), position, names)
    return bool(owners)


def _masked_by(mask: SampleFiles, images: _Images) -> list[SampleFiles]:
    """Empty for a picture that is no mask. `ski_mask.jpg` is one only if there is a `ski.jpg`."""
    stems = [MASK_ENDING.sub("", mask.key)]
    if folder := MASK_FOLDER.search(mask.key):
        before, after = stems[0][: folder.end(1)], stems[0][folder.end() :]
        stems = [before + name + after for name in IMAGE_FOLDERS]  # beside any other folder, `masks` is a class
    elif mask.sidecars and not mask.key.lower().endswith(".mask"):  # a caption of its own makes it a sample
        return []
    return [group for stem in stems for group in images.named(stem) if group is not mask]


def _is_a_mask(group: SampleFiles, images: _Images, spec: SourceSpec) -> bool:
    return "mask" in group.key.lower() and not spec.masks_are_samples and bool(_masked_by(group, images))


def _mark_namesakes(groups: Sequence[SampleFiles]) -> None:
    """A joined table may name a picture without its folder, which is ambiguous for these."""
    uses = Counter(key.rpartition("/")[2] for key in {group.key for group in groups if not group.problem})
    for group in groups:
        group.has_namesake = uses[group.key.rpartition("/")[2]] > 1


def _claims(
    files: list[tuple[int, str]], main: Pattern | None, stems: dict[int, str], context: Context
) -> Iterator[tuple[int, str, str, Pattern]]:
    """Each file that a pattern takes: its position, its name in a sample and its stem. A closer fit counts."""
    for name, pattern in _patterns(context).items():
        is_looser = main and len(pattern.text) < len(main.text) and pattern.text.startswith(f"{NAME}.*")
        for position, stem in pattern.find(files).items():
            if not (is_looser and position in stems):
                yield position, name, stem, pattern


def pair(
    names: Sequence[str], context: Context, only_if_it_fits: bool = False, named: Collection[int] = ()
) -> list[SampleFiles]:
    """The samples that these files make, in the order of their pictures.

    With `only_if_it_fits`, a `source.image` that fits no name is left for a table to give. A table has named the
    pictures at the positions `named`, so they are samples whatever else they may be.
    """
    spec, main = context.spec, context.pattern(context.spec.image)
    if spec.ignore and context.view_files:  # a view may have been added for the very files that were left out
        of_views = {pattern.text for pattern in map(context.pattern, context.view_files) if pattern}
        others = (x for x in spec.ignore if not ((pattern := context.pattern(x)) and pattern.text in of_views))
        spec = spec.model_copy(update={"ignore": tuple(others)})
    files = [
        (at, name) for at, name in enumerate(names) if not (spec.ignore and spec.ignores(name, context.takes_videos))
    ]
    refuse_unexpected((name for _, name in files), context)
    stems = main.find(files) if main else {}
    if only_if_it_fits and not stems:
        main = None
    claims = list(_claims(files, main, stems, context))
    taken = {position for position, *_ in claims}.difference(named)
    mains = {*stems, *named} if main else {at for at, name in files if context.is_media(name)}.union(named)
    if context.video and spec.samples == "rows":
        mains -= thumbnails.beside_their_videos(mains - taken, names).difference(named)
    groups = pair_by_name(names, (at for at, _ in files if at not in taken), mains)
    images, kept = _Images(groups, names, stems), []
    for position, name, stem, pattern in claims:
        owners = images.beside(stem) if pattern.folder else images.named(stem)
        _attach(owners, name, position, names)
        if not owners and position in taken:
            kept.append(SampleFiles(stem, position, problem=("no_image", names[position]), strays=(position,)))
        elif spec.samples == "rows":  # the caption may lie beside the control
            images.of_views[split_suffix(names[position])[0]] = owners
    for group in groups:
        if group.strays:
            adopted = [_adopt(at, images, names, bool(stems or claims), context) for at in group.strays]
            if not all(adopted):
                kept.append(group)
        elif not _is_a_mask(group, images, spec) or group.first in named:
            kept.append(group)
    if context.is_joined:
        _mark_namesakes(kept)
    return sorted(kept, key=lambda group: group.first)
