"""Where a dataset's images came from. A dataset that is made from another hands this on, for columns added later."""

from collections.abc import Sequence
from dataclasses import dataclass

from wdsprep.records import Unit
from wdsprep.sources.revisit import Reading


@dataclass(frozen=True)
class Origin:
    """One run of `encode` on images."""

    names: Sequence[str]  # of its sources, less their credentials
    reading: Reading
    units: Sequence[Unit]
    sketches: dict[int, str]  # by the index of each unit that was finished
    cut_short: Sequence[int]  # the units that a limit or damage ended
