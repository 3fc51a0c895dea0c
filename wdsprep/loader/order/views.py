"""Which of several views a step is drawn in."""

import bisect
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from wdsprep.errors import UsageError
from wdsprep.loader.order.mix import as_shares
from wdsprep.records import MAIN

Views = str | None | Sequence[str | None] | Mapping[Any, float]

_CIRCLE = 2**64
_GOLDEN_STEP = 0x9E3779B97F4A7C15  # steps of the golden ratio round a circle cover it evenly at any length


class Turns:
    """Some choices that take turns evenly, each as often as its weight says. `what` names them in an error."""

    def __init__(self, weights: Collection[float], what: str, step: int) -> None:
        self._bounds = [int(bound * _CIRCLE) for bound in itertools.accumulate(as_shares(weights, what))]
        self._step = step

    def at(self, turn: int) -> int:
        """The place of that turn's choice."""
        return bisect.bisect_right(self._bounds, turn * self._step % _CIRCLE)


class ViewMix:
    """The Loader's `view`. A single one is a mix of one."""

    def __init__(self, given: Views) -> None:
        self.is_mix = not (given is None or isinstance(given, str))
        self.views: list[str | None] = [given] if given is None or isinstance(given, str) else self._parse(given)
        weights = given.values() if isinstance(given, Mapping) else [1] * len(self.views)
        self._turns = Turns(weights, "view", _GOLDEN_STEP)

    @staticmethod
    def _parse(given: Any) -> list[str | None]:
        is_a_list = isinstance(given, Sequence | Mapping) and all(x is None or isinstance(x, str) for x in given)
        if not (is_a_list and given):
            raise UsageError(
                f'view is a name, a list such as [None, "hi"], or a dict from names to weights; it is {given!r}'
            )
        views: list[str | None] = [MAIN if view is None else view for view in given]
        if twice := [view for view in views if views.count(view) > 1]:
            raise UsageError(f"view names {twice[0]} twice; name it once, and give it a weight")
        return views

    def at(self, turn: int) -> int:
        """The place in `views` of that turn's view."""
        return self._turns.at(turn)
