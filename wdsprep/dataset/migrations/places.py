"""In format 1, a sample's KEY was its place: its unit's number and its position in that unit.

Its crop and its noise followed from that place. A unit that an earlier release planned keeps this rule for as long as
its source does not change, so that it gives the same samples when it is encoded, repaired or checked.
"""


def key_at(unit: int, position: int) -> str:
    return f"{unit:06d}_{position:08d}"


def place_of(key: str) -> tuple[int, int] | None:
    """None for a KEY of format 2."""
    unit, separator, position = key.partition("_")
    return (int(unit), int(position)) if separator else None
