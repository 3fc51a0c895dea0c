"""Brace ranges, globs and folder walks."""

import glob
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from braceexpand import braceexpand

from wdsprep.dataset import layout
from wdsprep.errors import UsageError
from wdsprep.limits import Limits, exceeds
from wdsprep.sources.names import is_junk
from wdsprep.text import first_few, storable

_INNERMOST = re.compile(r"\{([^{}]*)\}")
_RANGE = re.compile(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\n?")


def _expansions(pattern: str) -> int:
    """How many names the braces make, without making them."""

    def product(text: str) -> int:
        return math.prod(int(count) for count in text.split("\0")[1::2])

    def count(match: re.Match[str]) -> str:
        if numbers := _RANGE.fullmatch(match[1]):
            total = abs(int(numbers[2]) - int(numbers[1])) // max(1, int(numbers[3] or 1)) + 1
        elif letters := re.fullmatch(r"([A-Za-z])\.\.([A-Za-z])(\.\.-?\d+)?\n?", match[1]):
            total = abs(ord(letters[2]) - ord(letters[1])) + 1
        else:
            total = sum(map(product, match[1].split(",")))
        return f"\0{min(total, 10**30)}\0"

    replaced = 1
    while replaced:
        pattern, replaced = _INNERMOST.subn(count, pattern)
    return product(pattern)


def check_expansion(pattern: str, limits: Limits, times: int = 1) -> None:
    if len(pattern) > 4000 or pattern.count("{") > 100:
        raise UsageError("a source is too long to be a brace pattern; list the shards in a text file")
    if (count := _expansions(pattern) * times) > limits.expansion:
        raise UsageError(exceeds(f"a brace pattern of {count:,} names", limits, "expansion"))


def expand_braces(pattern: str, limits: Limits) -> list[str]:
    if "{" not in pattern:
        return [pattern]
    check_expansion(pattern, limits)
    try:
        return list(braceexpand(pattern, escape=False))
    except ValueError:
        raise UsageError("a source has an unbalanced brace; a range looks like {00000..00099}") from None


def summarize(names: Iterable[str]) -> str:
    """As in "3 .txt, 1 .json", for errors that say what was found."""
    counts = Counter(os.path.splitext(name)[1].lower() or "without a suffix" for name in names)
    return ", ".join(f"{count} {storable(suffix)}" for suffix, count in counts.most_common(6)) or "nothing"


def _nothing_at(pattern: str) -> UsageError:
    folder = os.path.dirname(pattern)
    while folder and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    folder = folder or "."
    return UsageError(storable(f"nothing matches {pattern}; {folder} holds {first_few(sorted(os.listdir(folder)))}"))


def expand_local(pattern: str, limits: Limits) -> list[str]:
    """A name that exists is taken as it is, whatever brackets it holds."""
    pattern = os.path.expanduser(pattern)
    if os.path.exists(pattern):
        return [pattern]
    paths = []
    for name in expand_braces(pattern, limits):
        matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
        if not matches:
            raise _nothing_at(name)
        paths += matches
    return paths


def is_own_output(path: str, out: str) -> bool:
    """Of a file or a folder that a job has written into `out`, at any depth."""
    folder, name = os.path.split(path)
    inside = os.path.join(os.path.realpath(folder), name).removeprefix(f"{out}/")
    return layout.is_output_name(inside.partition("/")[0]) and os.path.isdir(os.path.join(out, layout.PLANS))


def walk(root: str, out: str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
    """The relative names of the files under `root`, but for hidden ones and the job's own output."""
    folder = os.path.join(root, prefix)
    real = os.path.realpath(folder)
    if real in above:  # a link back up
        return
    with os.scandir(folder) as scan:
        entries = [(entry.name, entry.is_dir()) for entry in scan]
    for name, is_folder in entries:
        if name.startswith(".") or is_junk(name):
            continue
        if real == out and is_own_output(os.path.join(real, name), out):
            continue
        if is_folder:
            yield from walk(root, out, f"{prefix}{name}/", (*above, real))
        else:
            yield prefix + name
