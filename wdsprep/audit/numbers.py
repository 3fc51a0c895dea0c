"""Which fields hold quantities, and their values as floats."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from wdsprep.dataset.conditions import number_in
from wdsprep.text import GAPS


def as_floats(values: Iterable[Any]) -> np.ndarray:
    """As a condition reads them, with NaN for each that is no number."""
    numbers = (number if number is not None and abs(number) < 1e300 else np.nan for number in map(number_in, values))
    return np.fromiter(numbers, float)


def is_a_quantity(value: Any) -> bool:
    """Or a gap among such. A flag is none, and nor is a name such as 000123."""
    if isinstance(value, str):
        is_padded = value.startswith("0") and value[1:2].isdigit()
        return value.strip().lower() in GAPS or (number_in(value) is not None and not is_padded)
    return value is None or type(value) in (int, float)
