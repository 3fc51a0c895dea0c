"""Reads the measures that tell whether two pictures look alike. Unlike `measures.py`, it needs no torch."""

import base64
from collections.abc import Mapping
from typing import Any, NamedTuple

from wdsprep.records import MAIN

HASH_SIDE = 16  # a perceptual hash has a bit for each of 16 x 16 waves
GRID_SIDE = 8  # of the grid of colours
VIEW_MEASURES = "views"  # among a sample's measures: those of its views' files, and None for a view that it lacks


class Likeness(NamedTuple):
    phash: bytes = bytes(HASH_SIDE**2 // 8)
    contrast: float = 0.0
    colors: bytes = bytes(3 * GRID_SIDE**2)


def likeness_of(measures: Mapping[str, Any], view: str) -> Likeness:
    """Blank for a view that the sample lacks. Raises KeyError if these measures do not tell."""
    own = measures if view == MAIN else measures[VIEW_MEASURES][view]
    if own is None:
        return Likeness()
    return Likeness(bytes.fromhex(own["phash"]), own["contrast"], base64.b64decode(own["colors"]))
