"""The names of everything in an output folder."""

import re
from collections.abc import Iterable, Sequence

from wdsprep.storage.output.names import STATE

FORMAT_VERSION = 2

TRAIN = "train"  # the folder of the side that every split has
MANIFEST = "manifest.json"
SIZES = "sizes.json"
WIDS_INDEX = "wids.json"
EMPTY_CAPTION = "empty-caption.npz"
SUMMARY_FILES = (MANIFEST, SIZES, WIDS_INDEX)
INDEX = "index"
COLUMNS = "columns"

PLANS = f"{STATE}/plans"
RECEIPTS = f"{STATE}/receipts"
FAILURES = f"{STATE}/failures"
STAGED = f"{STATE}/staged"  # laid out like the output folder itself
UPLOADS = f"{STATE}/uploads"  # files on their way to their final names, where there are no locks
SKIPPED = f"{STATE}/skipped"
PAST = f"{STATE}/past"
RAW = f"{STATE}/raw"
CHANGING = f"{STATE}/changing"  # there from a change's first step until it has replaced the manifest
NEW_COLUMNS = f"{STATE}/new-columns"  # scratch datasets, while columns are added to a prepared one
CAPTIONS = f"{STATE}/captions"  # what captioners have written, until the shards hold it
CONDEMNED = f"{STATE}/condemned.json"  # the units that `verify --repair` has found bad, until they are made again
TUNING = f"{STATE}/tuning"
ASIDE = f"{STATE}/aside"  # the manifest's files that a change keeps from standing under their own names
REVISING = f"{STATE}/revising"  # what `add` and `drop` have prepared, until it is in place

_SHARD = re.compile(r"shard-(\d{6,})(_\d{3,})?\.tar")


def shard_name(unit: int, part: int) -> str:
    if part:
        return f"shard-{unit:06d}_{part:03d}.tar"
    return f"shard-{unit:06d}.tar"


def unit_of_shard(name: str) -> int | None:
    match = _SHARD.fullmatch(name)
    return int(match[1]) if match else None


def is_output_name(name: str) -> bool:
    return name in (*SUMMARY_FILES, EMPTY_CAPTION, INDEX, COLUMNS) or unit_of_shard(name) is not None


def plan_name(generation: int) -> str:
    return f"{PLANS}/{generation:06d}.json"


def receipt_name(unit: int) -> str:
    return f"{RECEIPTS}/{unit:06d}.json"


def failure_name(unit: int) -> str:
    return f"{FAILURES}/{unit:06d}.json"


def skips_name(unit: int) -> str:
    return f"{SKIPPED}/{unit:06d}.jsonl"


def group_tar(group: str, shard: str) -> str:
    return f"{COLUMNS}/{group}/{shard}"


def index_name(tar: str) -> str:
    """Of a shard, or of a group's tar."""
    return f"{INDEX}/{tar.removesuffix('.tar')}.parquet"


def aside(name: str, sha256: str) -> str:
    """Where a reader looks for a file that is not under its own name. An index goes by the digest of its tar."""
    return f"{ASIDE}/{sha256}.{name.rpartition('.')[2]}"


def files_of(shard: str, groups: Iterable[str] = ()) -> list[str]:
    """A shard, and the files that come and go with it."""
    tars = [shard, *(group_tar(group, shard) for group in groups)]
    return [name for tar in tars for name in (tar, index_name(tar))]


def shard_pattern(names: Sequence[str]) -> str:
    """A brace pattern for exactly these shards, in order."""
    runs: list[list[str]] = []
    for name in names:
        number = name.removeprefix("shard-").removesuffix(".tar")
        last = runs[-1][1] if runs else ""
        if last.isdigit() and number.isdigit() and len(last) == len(number) and int(number) == int(last) + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts = [first if first == last else f"{{{first}..{last}}}" for first, last in runs]
    numbers = ",".join(parts)
    if len(parts) != 1:
        numbers = "{" + numbers + "}"
    return f"shard-{numbers}.tar"
