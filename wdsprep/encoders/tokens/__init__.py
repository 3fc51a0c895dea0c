"""Where transformers 5 tokenises otherwise than the code that a model was published with, wdsprep repairs that.

A model's revision ends with the repairs that were made, as in `+tokens:ftfy`. So columns with different tokens never
count as the same, and a run that goes on makes just the repairs that it began with.
"""

import enum
import re
from collections.abc import Collection
from typing import Literal

# A recipe's choice: the tokens that the model was trained with, or those of the installed transformers.
Tokenization = Literal["trained", "library"]
_MARK = re.compile(r"\+tokens:([a-z0-9,]+)")


class Repair(enum.StrEnum):
    """Stored datasets hold these names, so a repair that changes needs a new one."""

    CLIP_CLEANING = "ftfy"
    UMT5_RULES = "umt5"
    LEFT_PADDING = "left"


def pipeline_repairs(kind: str, tokenization: Tokenization | None) -> list[Repair]:
    """Those that a pipeline of this class may need."""
    if tokenization == "library":
        return []
    if kind == "Flux2Pipeline":
        return [Repair.LEFT_PADDING]
    return [Repair.CLIP_CLEANING, Repair.UMT5_RULES]


def choose_repairs(wanted: Collection[Repair], pinned: str | None) -> frozenset[Repair]:
    """`pinned` is the model's revision in an earlier run, which decides if there was one."""
    if pinned is None:
        return frozenset(wanted)
    mark = _MARK.search(pinned)
    return frozenset(repair for repair in Repair if mark and repair in mark[1].split(","))


def without_mark(revision: str) -> str:
    return _MARK.sub("", revision)
