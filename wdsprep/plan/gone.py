"""Planned sources that are no longer there. Their samples go only if the user says so.

A source may only seem to be gone: its disk is not mounted, its URL needs a signature, or it was deleted to save room.
"""

import fnmatch
import glob
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from wdsprep.errors import SourceError, UsageError
from wdsprep.sources.base import Context
from wdsprep.storage.addresses import is_url
from wdsprep.storage.files import File
from wdsprep.text import counted, first_few, storable


def _path_of(source: str) -> Path:
    """A stored name spells the bytes that are not UTF-8 as \\xNN."""
    raw = re.sub(rb"\\x([89a-f][0-9a-f])", lambda match: bytes.fromhex(match[1].decode()), source.encode())
    return Path(os.fsdecode(raw))


def is_gone(source: str) -> bool:
    """For a source that the call does not name. Of a command or a Hub file, that is the only sign."""
    if source.startswith(("pipe:", "hf://")):
        return True
    if not is_url(source):
        path = _path_of(source)  # it may be a member of an archive
        return not (os.path.exists(path) or any(map(os.path.isfile, path.parents)))
    try:
        File.at(source)
    except (SourceError, OSError) as error:
        return isinstance(error, FileNotFoundError) or getattr(error, "status", None) in (404, 410)
    return False


def is_there(name: str) -> bool:
    """For a local source as it was named, which may be a pattern. A range in braces is taken to be there."""
    return "{" in name or not is_gone(name) or any(glob.iglob(name, recursive=True))


def is_another_file(source: str, other: str) -> bool:
    """Whether both lie on this machine, and are not one file under two names."""
    try:
        return not os.path.samefile(_path_of(source), _path_of(other))
    except OSError:
        return False


def stands_for(name: str, source: str) -> bool:
    name = storable(name)
    return name == source or source.startswith(f"{name.rstrip('/')}/") or fnmatch.fnmatchcase(source, name)


def would_be_listed(source: str, names: Sequence[str], earlier_names: Sequence[str]) -> bool:
    """Whether a call with these names stands for the source, as a pattern or a folder does, or as the same call."""
    if earlier_names and set(earlier_names) <= set(names):
        return True
    return any(stands_for(name, source) for name in names)


def describe_gone(samples: Mapping[str, int]) -> str:
    return f"{counted(sum(samples.values()), 'sample')} of {first_few(list(samples))}"


def _ask(question: str) -> str:
    """Empty where there is no terminal."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return ""
    print(question, end=" ", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower()


def may_drop(samples: Mapping[str, int], context: Context) -> bool:
    """`samples` has the number that the dataset holds of each source that is gone. Refuses if the user has not said."""
    if context.missing == "keep":
        return False
    finding = f"{context.out} holds {describe_gone(samples)}, which cannot be found"
    answer = ""
    if context.updating:
        answer = context.missing or _ask(f"{finding}. Type drop to delete those samples, or keep to keep them:")
    if answer not in ("drop", "keep"):
        raise UsageError(
            f"{finding}. If a source has moved, name its new place. To delete those samples, run with "
            "--update --missing drop. To keep them, add --missing keep"
        )
    return answer == "drop"
