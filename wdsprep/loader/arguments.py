"""Checks the Loader's numbers as it is made, so that a wrong one is named before training starts."""

import numbers

from wdsprep.errors import UsageError


def whole_number(name: str, value: object, least: int) -> int:
    """As a plain int, since a NumPy integer in a state would not pass through JSON or a safe `torch.load`."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number, {least} or more, and is {value!r}")
    return int(value)


def check_chance(name: str, value: object) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise UsageError(f"{name} must lie between 0 and 1, and is {value!r}")
