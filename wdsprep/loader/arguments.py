"""Checks the Loader's numbers and conditions as it is made, so that a wrong one is named before training starts."""

import numbers
from collections.abc import Sequence

from wdsprep.dataset.conditions import parse_condition
from wdsprep.errors import UsageError


def whole_number(name: str, value: object, least: int) -> int:
    """As a plain int, since a NumPy integer in a state would not pass through JSON or a safe `torch.load`."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number, {least} or more, and is {value!r}")
    return int(value)


def check_chance(name: str, value: object) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise UsageError(f"{name} must lie between 0 and 1, and is {value!r}")


def conditions_in(where: str | Sequence[str] | None) -> list[str]:
    if where is None:
        return []
    texts = [where] if isinstance(where, str) else where
    if not (isinstance(texts, Sequence) and all(isinstance(text, str) for text in texts)):
        raise UsageError(f'where is a condition such as "aesthetic >= 5", or a list of them; it is {where!r}')
    for text in texts:
        try:
            parse_condition(text)
        except ValueError as error:
            raise UsageError(f"where={text!r}: {error}") from None
    return list(texts)


def spelled_alike(conditions: Sequence[str]) -> list[str]:
    """The same for all ways to write them."""
    return sorted({f"{field} {operator} {value!r}" for field, operator, value in map(parse_condition, conditions)})
