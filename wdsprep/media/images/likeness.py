"""Reads the measures that tell whether two pictures look alike. Unlike `measures.py`, it needs no torch."""

import base64
from collections.abc import Mapping
from typing import Any, NamedTuple

from wdsprep.records import MAIN

HASH_SIDE = 16  # a perceptual hash has a bit for each of 16 x 16 waves
GRID_SIDE = 8  # of the grid of colours
COLORS = "colors"  # among a picture's measures, unless they are of format 1
VIEW_MEASURES = "views"  # among a sample's measures: those of each view that has a picture of its own


class Likeness(NamedTuple):
    """A blank hash is like no other, so such a picture is compared by its file alone."""

    phash: bytes = bytes(HASH_SIDE**2 // 8)
    contrast: float = 0.0
    colors: bytes = bytes(3 * GRID_SIDE**2)
    has_colors: bool = False


def likeness_of(measures: Mapping[str, Any], view: str) -> Likeness:
    """Blank for a view that the sample lacks, or that was not measured."""
    own = measures if view == MAIN else measures.get(VIEW_MEASURES, {}).get(view)
    if own is None:
        return Likeness()
    grey = bytes.fromhex(own["phash"]), own["contrast"]
    return Likeness(*grey, base64.b64decode(own[COLORS]), True) if COLORS in own else Likeness(*grey)
