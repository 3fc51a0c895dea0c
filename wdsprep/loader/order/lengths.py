"""The Loader's `frames`: the lengths to which clips are cut, and which of them a step is drawn in."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from wdsprep.errors import UsageError
from wdsprep.loader.arguments import whole_number
from wdsprep.loader.order.views import Turns

Frames = int | Sequence[int] | Mapping[int, float] | None

_SILVER_STEP = 0x6A09E667F3BCC909  # the root of 2 serves as the views' golden ratio does, and never falls in with it


def cut_length(frames: int, lengths: Iterable[int]) -> int:
    """The longest of the lengths that a clip of so many frames has. One that is shorter than all keeps its own."""
    return max((length for length in lengths if length <= frames), default=frames)


class LengthMix:
    """`lengths` has the shortest first. It is empty if no clip is to be cut."""

    def __init__(self, given: Frames) -> None:
        weights = self._parse(given)
        self.lengths = tuple(sorted(weights))
        self._turns = Turns([weights[length] for length in self.lengths], "length", _SILVER_STEP)

    @staticmethod
    def _parse(given: Any) -> dict[int, float]:
        if given is None:
            return {}
        is_a_list = isinstance(given, Sequence | Mapping) and not isinstance(given, str)
        lengths = [whole_number("frames", length, 1) for length in (given if is_a_list else [given])]
        if not lengths:
            raise UsageError("frames is empty; give a length such as 17, a list of them, or a dict of their weights")
        if twice := [length for length in lengths if lengths.count(length) > 1]:
            raise UsageError(f"frames names {twice[0]} twice; name it once, and give it a weight")
        return dict(zip(lengths, given.values() if isinstance(given, Mapping) else [1] * len(lengths), strict=True))

    def at(self, turn: int) -> tuple[int, ...]:
        """The length that is drawn at that turn, after those below it, which are for the clips that are shorter."""
        return self.lengths[: self._turns.at(turn) + 1]
