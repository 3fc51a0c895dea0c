"""A Loader's state from 0.1.0 or 0.2.0, as today's Loader expects it.

Those releases left a field out where it had its default. Their epochs left out what filled no batch, unless
`every_sample` was set, and each epoch had draws of its own. The rest of the state's epoch keeps to that.
"""

import re
from collections.abc import Mapping
from typing import Any

from wdsprep.records import MAIN

STATE_VERSION = 2


def _views(bucketing: str | None, datasets: int) -> list[list[str]]:
    """It is written as `by the sizes of [image, hi] + by the sizes of [image]`."""
    if bucketing is None:
        return [[MAIN]] * datasets
    return [re.findall(r"\w+", names) for names in re.findall(r"\[(.*?)\]", bucketing)]


def state_as_today(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if "version" in state:
        return state
    datasets = len(state["dataset"].split("+"))
    return {
        "version": STATE_VERSION,
        "drops": [0] * datasets,
        "weights": None,
        "paired": False,
        "every_sample": False,
        "repeats": None,  # no sample had any, so either value fits
        "where": [],
        "rule": "fill" if state.get("every_sample") else "trim",
        "same_draws": False,
        "before": 0,
        "rosters": [[views, "", [], []] for views in _views(state.get("bucketing"), datasets)],
        "earlier": [],
        **state,
    }
