"""Reads the measures that tell whether two pictures look alike. Unlike `measures.py`, it needs no torch."""

import base64
from collections.abc import Mapping
from typing import Any, NamedTuple

from wdsprep.records import MAIN

HASH_SIDE = 16  # a perceptual hash has a bit for each of 16 x 16 waves
GRID_SIDE = 8  # of the grid of colours
_GRID_BYTES = 3 * GRID_SIDE**2
COLORS = "colors"  # among a picture's measures, unless they are of format 1
MOTION = "motion"  # among the measures of a video dataset's sample
ENDS = "ends"  # among a clip's: the perceptual hashes of its first and its last frame
VIEW_MEASURES = "views"  # among a sample's measures: those of each view that has a picture of its own


class Likeness(NamedTuple):
    """A blank hash is like no other, so such a picture is compared by its file alone."""

    phash: bytes = bytes(HASH_SIDE**2 // 8)
    contrast: float = 0.0
    colors: bytes = bytes(2 * _GRID_BYTES)  # a grid of the file's own values, and one in sRGB
    has_colors: bool = False


def ends_of(measures: Mapping[str, Any]) -> bytes:
    """Both hashes. They are blank for a still."""
    return bytes.fromhex("".join(measures.get(ENDS, ()))) or 2 * Likeness().phash


def likeness_of(measures: Mapping[str, Any], view: str) -> Likeness:
    """Blank for a view that the sample lacks, or that was not measured."""
    own = measures if view == MAIN else measures.get(VIEW_MEASURES, {}).get(view)
    if not own:
        return Likeness()
    grey = bytes.fromhex(own["phash"]), own["contrast"]
    if COLORS not in own:
        return Likeness(*grey)
    grids = base64.b64decode(own[COLORS])  # only one is stored if they are equal
    return Likeness(*grey, grids[:_GRID_BYTES] + grids[-_GRID_BYTES:], True)
