"""What a call of `remix` asks for, checked before anything is read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from wdsprep.dataset.conditions import parse_condition
from wdsprep.dataset.layout import TRAIN
from wdsprep.errors import UsageError

EXACT, NEAR = "exact", "near"
MAIN_FILE = "sha256"  # for `--split-by`: only the main pictures' files count
MOST_SHARD_SAMPLES = 10**8


@dataclass(frozen=True)
class Similarity:
    """`--dedup COLUMN:COSINE`."""

    column: str
    cosine: float


def _parse_similarity(text: str) -> Similarity:
    found = re.fullmatch(r"(.+):(\d*\.?\d+)", text)
    if not found:
        raise UsageError(f"--dedup {text}: choose exact, near, or COLUMN:COSINE such as dino_pooled:0.95")
    if not 0 < float(found[2]) <= 1:
        raise UsageError(f"--dedup {text}: the cosine must be above 0 and at most 1")
    return Similarity(found[1], float(found[2]))


def is_share(size: float) -> bool:
    """Otherwise the size of a side is a count."""
    return size < 1


def _check_split(split: Mapping[str, float]) -> None:
    for name, size in split.items():
        if name == TRAIN:
            raise UsageError("--split: train gets what the others leave; name only those, as in val=0.01")
        if not re.fullmatch(r"[a-z][a-z0-9_-]{0,31}", name):
            raise UsageError(f"--split {name}: a name is up to 32 lower-case letters, digits, _ and -")
        if not (size > 0 and (is_share(size) or float(size).is_integer())):
            raise UsageError(f"--split {name}={size:g}: give a share between 0 and 1, or a whole number of samples")
    if sum(filter(is_share, split.values())) >= 1:
        raise UsageError("--split: the shares leave nothing for train; make them add up to less than 1")


@dataclass(frozen=True, kw_only=True)
class Request:
    datasets: Sequence[str]
    shuffle: int | None = None
    shard_samples: int | None = None
    split: Mapping[str, float] = field(default_factory=dict)
    split_by: str | None = None
    keep: Sequence[str] = ()
    drop: Sequence[str] = ()
    where: Sequence[str] = ()
    join: str | None = None
    join_on: str | None = None
    dedup: str | None = None
    columns: Sequence[str] | None = None
    anonymous: bool = False
    trust_names: bool = False
    has_takedowns: bool = False  # it merges datasets of which one has lost samples to `wdsprep drop`
    in_place: bool = False  # it only finds the samples that `wdsprep drop` is to take out

    def __post_init__(self) -> None:
        if not self.datasets:
            raise UsageError("name at least one dataset")
        if self.shuffle is not None and (isinstance(self.shuffle, bool) or not 0 <= self.shuffle < 2**64):
            raise UsageError(f"--shuffle {self.shuffle}: give a seed, which is a whole number from 0 up")
        if self.shard_samples is not None and not 1 <= self.shard_samples <= MOST_SHARD_SAMPLES:
            raise UsageError(f"--shard-samples {self.shard_samples}: give a number from 1 to {MOST_SHARD_SAMPLES:,}")
        if self.join_on and not self.join:
            raise UsageError("--join-on needs a table; name it with --join")
        if self.split_by is not None and not (self.split and self.split_by):
            raise UsageError("--split-by needs a field and a split, as in --split val=0.01 --split-by owner")
        if self.columns is not None and not self.columns:
            raise UsageError("--columns names no column; write it as latent,txt")
        if self.dedup is not None and self.dedup not in (EXACT, NEAR):
            _parse_similarity(self.dedup)
        _check_split(self.split)
        for text in self.where:
            try:
                parse_condition(text)
            except ValueError:
                raise UsageError(
                    f"--where {text}: write one comparison, such as 'sharpness > 50' or 'language == en', "
                    "and repeat --where for more"
                ) from None

    @property
    def similarity(self) -> Similarity | None:
        if self.dedup is None or self.dedup in (EXACT, NEAR):
            return None
        return _parse_similarity(self.dedup)

    @property
    def drop_flag(self) -> str:
        return "--list" if self.in_place else "--drop"

    @property
    def selects(self) -> bool:
        return bool(self.keep or self.drop or self.where or self.join or self.has_takedowns)

    @property
    def may_drop(self) -> bool:
        return self.selects or bool(self.dedup)
