"""Finds pictures that seem to belong to other pictures, and caption files that no picture has got.

No layout is known here. Each path is taken apart in every way in which it could be a pattern, and two patterns that
give the same names are partners. Their words and their captions then say whether one serves the other.
"""

import random
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wdsprep.sources.arranging.pairing import SampleFiles
from wdsprep.sources.base import Context
from wdsprep.sources.conventions import CAPTION_SUFFIXES, CONTROL, MAP, MASK, PLAIN, TARGET, role_of
from wdsprep.sources.names import is_image, split_suffix
from wdsprep.sources.references import ANY_PICTURE, NAME
from wdsprep.sources.roles import Companions, as_flags

_GLANCE = 500  # pictures that show whether a closer look is needed
_CLOSER_LOOK = 10_000
_LEAST_SHARE = 0.05  # of all pictures, for a pattern to be that of the main ones
_SERVING = (CONTROL, MAP, MASK)
_CAPTION_FILES = tuple(f".{suffix}" for suffix in CAPTION_SUFFIXES)


class _Picture(NamedTuple):
    key: str
    caption: int | None  # tells which caption it has, as the position of its file does
    is_a_sample: bool


class Finding(NamedTuple):
    main: str
    others: list[str]
    example: tuple[str, str]  # a companion, and its main picture
    is_clear: bool  # no other pattern gives a companion to another picture just as well


def _readings(key: str) -> Iterator[tuple[str, str]]:
    """Each pattern that the path could follow, with what {name} then stands for."""
    *folders, last = key.split("/")
    marks = [match.start() for match in re.finditer(r"(?<=.)[-_. ](?=.)", last)]
    ways = [(NAME, last), *((NAME + last[at:], last[:at]) for at in marks[-2:])]
    ways += [(last[: at + 1] + NAME, last[at + 1 :]) for at in marks[:1] if last[:at].isalpha()]
    for pattern, name in ways:
        yield pattern, "/".join([*folders, name])
        for at, folder in enumerate(folders):
            yield f"{folder}/{pattern}", "/".join([*folders[:at], *folders[at + 1 :], name])
    if folders:
        yield f"{NAME}/{last}", "/".join(folders)


def _role(pattern: str) -> str | None:
    return role_of(pattern.replace(NAME, " "))


def _orphans(groups: Sequence[SampleFiles], names: Sequence[str]) -> list[str]:
    """The caption files that have no picture."""
    return [names[at] for group in groups for at in group.strays if names[at].lower().endswith(_CAPTION_FILES)]


def _pictures(groups: Sequence[SampleFiles], names: Sequence[str], context: Context) -> Iterator[_Picture]:
    """If a control is sought, also those that `source.image` has left out."""
    for group in groups:
        if not group.problem:
            caption = group.caption_file(context.spec)
            yield _Picture(group.key, -1 - group.first if group.repeats and caption is None else caption, True)
        for at in (*group.strays, *group.sidecars.values()) if context.seeks_controls else ():
            if is_image(names[at]):
                yield _Picture(split_suffix(names[at])[0], None, False)


def _is_worth_a_look(groups: Sequence[SampleFiles], context: Context) -> bool:
    some = random.Random(0).sample(groups, _GLANCE) if len(groups) > _GLANCE else groups
    if context.seeks_controls or any(group.strays or role_of(group.key) not in (None, PLAIN) for group in some):
        return True
    captioned = [group for group in some if group.caption_file(context.spec) is not None]
    return 0 < len(captioned) < len(some) or any("." in group.key.rpartition("/")[2] for group in captioned)


def _some(pictures: list[_Picture]) -> list[_Picture]:
    """Partners have the same number in their names, so they are chosen together."""
    step = len(pictures) // _CLOSER_LOOK + 1
    if step == 1:
        return pictures

    def number(key: str) -> bytes:
        return max(re.findall(r"\d+", key), key=len, default="").encode()

    return [x for x in pictures if zlib.crc32(number(x.key)) % step == 0][: 4 * _CLOSER_LOOK] or pictures[:_CLOSER_LOOK]


def _serves_by_words(own: str | None, main: str | None, has_fewer_captions: bool) -> bool:
    if own in _SERVING:
        return main in (TARGET, PLAIN) or (main is None and has_fewer_captions)
    return own == PLAIN and main == TARGET


def _pairs(pictures: list[_Picture], orphans: set[str]) -> dict[tuple[str, str], list[tuple[str, str]]]:
    """By the main pictures' pattern and the companions': the pairs that fit them, if most of the latter have one."""
    by_name, sizes = defaultdict[str, list[tuple[str, _Picture]]](list), Counter[str]()
    for picture in pictures:
        for pattern, name in _readings(picture.key):
            by_name[name].append((pattern, picture))
            sizes[pattern] += 1
    roles = {pattern: _role(pattern) for pattern in sizes}
    mains = {x for x, size in sizes.items() if size >= _LEAST_SHARE * len(pictures) and roles[x] not in _SERVING}
    by_words, by_captions = defaultdict(list), defaultdict(list)
    for name, readings in by_name.items():
        for main, target in (x for x in readings if x[0] in mains and x[1].is_a_sample and len(readings) > 1):
            for pattern, other in (x for x in readings if x[1].key != target.key and x[0] != main):
                has_fewer = target.caption is not None and other.caption is None
                shares = target.caption == other.caption and (target.caption is not None or name in orphans)
                if _serves_by_words(roles[pattern], roles[main], has_fewer or shares):
                    by_words[main, pattern].append((other.key, target.key))
                elif has_fewer or (shares and roles[pattern] != TARGET and (roles[main] == TARGET or pattern < main)):
                    by_captions[main, pattern].append((other.key, target.key))

    def share(patterns: tuple[str, str], pairs: list[tuple[str, str]]) -> float:
        main, other = patterns
        return len(pairs) / max(1, sizes[other] - sizes[main] * (other == NAME))  # {name} fits the main ones too

    sure = {x: pairs for x, pairs in by_words.items() if share(x, pairs) >= 0.5}
    return sure | {x: pairs for x, pairs in by_captions.items() if share(x, pairs) >= 0.8 and len(pairs) > 1}


def find(groups: Sequence[SampleFiles], names: Sequence[str], context: Context) -> Finding | None:
    is_settled = context.spec.samples == "pictures" or context.is_joined or not context.asks
    if is_settled or not _is_worth_a_look(groups, context):
        return None
    pictures = _some(list(_pictures(groups, names, context)))
    pairs = _pairs(pictures, {split_suffix(name)[0] for name in _orphans(groups, names)})
    if context.spec.masks_are_samples:
        pairs = {patterns: own for patterns, own in pairs.items() if _role(patterns[1]) != MASK}
    explained = defaultdict[str, set[str]](set)
    for (main, _), own in pairs.items():
        explained[main].update(other for other, _ in own)
    if not explained:
        return None
    main = max(explained, key=lambda x: (len(explained[x]), _role(x) == TARGET, -len(x)))
    if len(explained[main]) < _LEAST_SHARE * len(pictures):
        return None
    return _finding(main, {pattern: dict(own) for (x, pattern), own in pairs.items() if x == main})


def _finding(main: str, owners: dict[str, dict[str, str]]) -> Finding:
    """`owners` has, for each pattern, the main picture of each companion. Those that fit most are taken."""
    chosen, taken, is_clear = list[str](), dict[str, tuple[str, int]](), True
    for pattern, own in sorted(owners.items(), key=lambda item: (-len(item[1]), len(item[0]), item[0])):
        rivals = [taken[other] for other, owner in own.items() if other in taken and taken[other][0] != owner]
        is_clear &= all(votes > len(own) for _, votes in rivals)
        if taken.keys().isdisjoint(own):
            chosen.append(pattern)
            taken |= {other: (owner, len(own)) for other, owner in own.items()}
    return Finding(main, chosen, next(iter(owners[chosen[0]].items())), is_clear)


def _reference(pattern: str) -> str:
    return pattern.replace("{", "{{").replace("}", "}}").replace(f"{{{NAME}}}", NAME) + ANY_PICTURE


def check(groups: Sequence[SampleFiles], names: Sequence[str], source: str, context: Context) -> None:
    """Raises Companions."""
    if not (finding := find(groups, names, context)):
        return
    main = None if finding.main == NAME or context.spec.image and context.seeks_controls else _reference(finding.main)
    controls = [pattern for pattern in finding.others if _role(pattern) != MASK]
    alone = [("source.image", main)] if main else [("source.ignore", ",".join(map(_reference, finding.others)))]
    otherwise = f"To leave them out, add {as_flags(alone)}. If all are samples, add --set source.samples=pictures"
    if not controls:
        otherwise += f". For loss weights, add {as_flags([('views.mask.file', _reference(finding.others[0]))])}"
        otherwise += " --set views.mask.store=weights"
    raise Companions(
        "in {}, some pictures seem to belong to others, as {} does to {}".format(source, *finding.example),
        main,
        list(map(_reference, controls)),
        bool(controls) and finding.is_clear and all(_role(pattern) == CONTROL for pattern in controls),
        otherwise,
        len(context.view_files),
    )


def unread_captions(groups: Sequence[SampleFiles], names: Sequence[str], context: Context) -> str:
    """For an error, if caption files seem to be meant for the pictures that have none. Otherwise empty."""
    orphans = _orphans(groups, names)[:_CLOSER_LOOK]
    bare = (
        [x.key for x in groups if not x.problem and not x.row and x.caption_file(context.spec) is None]
        if orphans
        else []
    )
    known = {name for key in bare[:_CLOSER_LOOK] for _, name in _readings(key)}
    fits = Counter(
        f"{pattern}.{suffix}"
        for stem, suffix in map(split_suffix, orphans)
        for pattern, name in _readings(stem)
        if name in known
    )
    best = max(fits, key=lambda x: (fits[x], -len(x)), default=None)
    if not best or fits[best] < max(1, min(len(bare), _CLOSER_LOOK) / 2):
        return ""
    return f"no picture has the name of {orphans[0]}. To use such files, add {as_flags([('source.caption', best)])}"
