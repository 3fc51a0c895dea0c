"""Finds pictures that seem to belong to other pictures, and caption files that no picture has got.

No layout is known here. Each path is taken apart in every way in which it could be a pattern, and two patterns that
give the same names are partners. Their words and their captions then say whether one serves the other.
"""

import itertools
import random
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from wdsprep.sources.arranging.pairing import SampleFiles
from wdsprep.sources.base import Context
from wdsprep.sources.conventions import CAPTION_SUFFIXES, CONTROL, MAP, MASK, PLAIN, TARGET, role_of
from wdsprep.sources.names import split_suffix
from wdsprep.sources.references import ANY_PICTURE, NAME, picture_pattern
from wdsprep.sources.roles import Companions, as_flags
from wdsprep.text import counted

_GLANCE = 500  # pictures that show whether a closer look is needed
_CLOSER_LOOK = 10_000
_LEAST_SHARE = 0.05  # of all pictures, for a pattern to be that of the main ones
_MOST_OF_ONE_NAME = 100  # more than any sample has pictures, so such a name is only a word that many share
_LEAST_COVERED = 1 / 3  # by those and their companions together
_BETWEEN_WORDS = re.compile(r"(?<=.)[-_. ](?=.)|(?<=[a-zA-Z])(?=\d)|(?<=[a-z\d])(?=[A-Z])")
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
    others_left: int  # the pictures that fit none of these patterns


def _ways_to_split(name: str) -> list[tuple[str, str]]:
    """A name may have an ending, a first word, or a telling word in its middle."""
    marks = [mark.span() for mark in _BETWEEN_WORDS.finditer(name)]
    ways = [(NAME, name), *((NAME + name[start:], name[:start]) for start, _ in marks[-2:])]
    ways += [(name[:end] + NAME, name[end:]) for start, end in marks[:1] if name[:start].isalpha()]
    for (start, _), (_, end) in itertools.pairwise(marks):
        if role_of(name[start:end]) not in (None, PLAIN):
            ways.append((f"*{name[start:end]}{NAME}", name[:start] + name[end:]))
    if marks and name[marks[-1][1] :].isdecimal():  # it may be one of several results
        ways += [(f"{NAME}{name[start : marks[-1][1]]}*", name[:start]) for start, end in marks[-2:] if start < end]
    return ways


def _readings(key: str) -> Iterator[tuple[str, str]]:
    """Each pattern that the path could follow, with what {name} then stands for."""
    *folders, last = key.split("/")
    for pattern, name in _ways_to_split(last):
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
            has_another = caption is None and (group.repeats or group.row)
            yield _Picture(group.key, -1 - group.first if has_another else caption, True)
        elif group.problem[0] == "not_in_table" and context.seeks_controls:
            yield _Picture(group.key, None, False)
        for at in (*group.strays, *group.sidecars.values()) if context.seeks_controls else ():
            if context.is_media(names[at]):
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


def _may_serve(pattern: str, main: str) -> bool:
    """If several results share a companion, it has no number of its own. Else that number would pair it."""
    return pattern != main and not pattern.endswith("*") and not (main.endswith("*") and pattern[-1].isdecimal())


def _pairs(pictures: list[_Picture], orphans: set[str]) -> dict[tuple[str, str], list[tuple[str, str]]]:
    """By the main pictures' pattern and the companions': the pairs that fit them, if most of the latter have one."""
    by_name, sizes = defaultdict[str, list[tuple[str, _Picture]]](list), Counter[str]()
    for picture in pictures:
        for pattern, name in _readings(picture.key):
            by_name[name].append((pattern, picture))
            sizes[pattern] += 1
    roles = {pattern: _role(pattern) for pattern in sizes}
    mains = {x for x, size in sizes.items() if size >= _LEAST_SHARE * len(pictures) and roles[x] not in _SERVING}
    mains -= {x for x in mains if x.endswith("*") and roles[x] != TARGET}
    by_words, by_hints = defaultdict(list), defaultdict(list)
    for name, readings in (x for x in by_name.items() if 1 < len(x[1]) <= _MOST_OF_ONE_NAME):
        for main, target in (x for x in readings if x[0] in mains and x[1].is_a_sample):
            for pattern, other in (x for x in readings if x[1].key != target.key and _may_serve(x[0], main)):
                has_fewer = target.caption is not None and other.caption is None
                shares = target.caption == other.caption and (target.caption is not None or name in orphans)
                has_one_word = roles[pattern] in _SERVING or (roles[main], roles[pattern]) == (TARGET, None)
                comes_first = roles[pattern] != TARGET and (roles[main] == TARGET or pattern < main)
                is_common = sizes[main] >= len(pictures) / 4  # and so not one class of many
                if _serves_by_words(roles[pattern], roles[main], has_fewer or shares):
                    by_words[main, pattern].append((other.key, target.key))
                elif has_fewer or (shares and comes_first) or (has_one_word and is_common):
                    by_hints[main, pattern].append((other.key, target.key))

    def share(patterns: tuple[str, str], pairs: list[tuple[str, str]]) -> float:
        main, other = patterns
        return len(dict(pairs)) / max(1, sizes[other] - sizes[main] * (other == NAME))  # {name} fits the main ones too

    sure = {x: pairs for x, pairs in by_words.items() if share(x, pairs) >= 0.5}
    return sure | {x: pairs for x, pairs in by_hints.items() if share(x, pairs) >= 0.8 and len(dict(pairs)) > 1}


def find(groups: Sequence[SampleFiles], names: Sequence[str], context: Context) -> Finding | None:
    is_settled = context.spec.samples == "pictures" or context.is_joined or not context.asks
    if is_settled or not _is_worth_a_look(groups, context):
        return None
    pictures = _some(list(_pictures(groups, names, context)))
    pairs = _pairs(pictures, {split_suffix(name)[0] for name in _orphans(groups, names)})
    if context.spec.masks_are_samples:
        pairs = {patterns: own for patterns, own in pairs.items() if _role(patterns[1]) != MASK}
    companions = defaultdict[str, set[str]](set)
    for (main, _), own in pairs.items():
        companions[main].update(other for other, _ in own)
    fitting = {main: set(filter(_pattern_of(main), (x.key for x in pictures))) for main in companions}
    covered = {main: len(companions[main] | fitting[main]) if main != NAME else len(pictures) for main in companions}
    likely = [x for x in companions if len(companions[x]) >= _LEAST_SHARE * len(pictures)]
    if not (likely := [x for x in likely if covered[x] >= _LEAST_COVERED * len(pictures)]):
        return None

    def fit(main: str) -> tuple[int, ...]:
        """The best explains the most pictures, by the fewest pairs."""
        count = sum(len(own) for (x, _), own in pairs.items() if x == main and "*" in main)
        return covered[main], len(companions[main]), -count, _role(main) == TARGET, -len(main)

    main = max([x for x in likely if not _has_a_number(x)] or likely, key=fit)
    owners = {pattern: dict(own) for (x, pattern), own in pairs.items() if x == main}
    known = list(map(_pattern_of, (main, *owners)))
    left = {x.key for x in pictures if _role(x.key) != MASK and not any(fits(x.key) for fits in known)}
    return _finding(main, owners, len(left))


def _has_a_number(pattern: str) -> bool:
    """In the file's name, where it may be what tells the samples apart."""
    return bool(re.search(r"\d[^/]*$", pattern))


def _pattern_of(pattern: str) -> Callable[[str], object]:
    matcher = picture_pattern(_reference(pattern))
    return lambda key: matcher and matcher.stem(f"{key}.png")


def _finding(main: str, owners: dict[str, dict[str, str]], others_left: int) -> Finding:
    """`owners` has, for each pattern, the main picture of each companion. Those that fit most are taken."""
    chosen, taken, is_clear = list[str](), dict[str, tuple[str, int]](), not _has_a_number(main)
    for pattern, own in sorted(owners.items(), key=lambda item: (-len(item[1]), len(item[0]), item[0])):
        rivals = [taken[other] for other, owner in own.items() if other in taken and taken[other][0] != owner]
        is_clear &= all(votes > len(own) for _, votes in rivals)
        if taken.keys().isdisjoint(own):
            may_be_orphans = any(_pattern_of(earlier)(next(iter(own))) for earlier in chosen)
            is_clear &= not may_be_orphans or (len(own) > 1 and _has_a_number(pattern.partition(NAME)[2]))
            chosen.append(pattern)
            taken |= {other: (owner, len(own)) for other, owner in own.items()}
    return Finding(main, chosen, next(iter(owners[chosen[0]].items())), is_clear, others_left)


def _reference(pattern: str) -> str:
    return pattern.replace("{", "{{").replace("}", "}}").replace(f"{{{NAME}}}", NAME) + ANY_PICTURE


def check(groups: Sequence[SampleFiles], names: Sequence[str], source: str, context: Context) -> None:
    """Raises Companions."""
    if not (finding := find(groups, names, context)):
        return
    is_named = finding.main == NAME or (context.spec.image and context.seeks_controls)
    main = None if is_named else _reference(finding.main)
    controls = [pattern for pattern in finding.others if _role(pattern) != MASK]
    alone = [("source.image", main)] if main else [("source.ignore", ",".join(map(_reference, finding.others)))]
    otherwise = f"To leave them out, add {as_flags(alone)}. If all are samples, add --set source.samples=pictures"
    if not controls:
        otherwise += f". For loss weights, add {as_flags([('views.mask.file', _reference(finding.others[0]))])}"
        otherwise += " --set views.mask.store=weights"
    seen = "in {}, some pictures seem to belong to others, as {} does to {}".format(source, *finding.example)
    if finding.others_left:
        seen += f". Those patterns leave out {counted(finding.others_left, 'picture')}"
    is_told_by_words = bool(controls) and all(_role(pattern) == CONTROL for pattern in controls)
    raise Companions(
        seen,
        main,
        list(map(_reference, controls)),
        is_told_by_words and finding.is_clear and not finding.others_left,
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
