"""Captions of similar length go through a text encoder together, so that little of its work is padding."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple


class LengthGroup(NamedTuple):
    """A run of the captions, once they are sorted from short to long."""

    captions: slice
    length: int  # of its longest


def length_groups(lengths: Sequence[int], call_tokens: int) -> list[LengthGroup]:
    """The cheapest calls for captions of these lengths. A call costs its padded tokens, and `call_tokens` more."""
    ordered = sorted(lengths)
    ends = list(itertools.accumulate(len(list(equal)) for _, equal in itertools.groupby(ordered)))
    # For the first so many captions: the least cost, and where the last of their calls begins.
    cheapest = {0: (0, 0)}
    for end in ends:
        length = ordered[end - 1]
        cheapest[end] = min(
            (cost + call_tokens + (end - start) * length, start) for start, (cost, _) in cheapest.items()
        )
    groups, end = [], len(ordered)
    while end:
        _, start = cheapest[end]
        groups.append(LengthGroup(slice(start, end), ordered[end - 1]))
        end = start
    return groups[::-1]
