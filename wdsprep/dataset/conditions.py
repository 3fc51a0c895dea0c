"""The conditions of `--where` and of the Loader, for one sample. fields.py has what they may name."""

import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from wdsprep.dataset.fields import CLIP_FIELDS, Fields, Known, field_in, lookup, when_known
from wdsprep.errors import Rejected
from wdsprep.text import GAPS, plain_digits

CONTAINS, LACKS = "contains", "not contains"
COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}
_CONSTANTS = {"true": True, "false": False, "null": None}
_CONDITION = re.compile(r"([^<>=!()'\"]+)(>=|<=|==|!=|>|<)(.+)", re.DOTALL)
_SEARCH = re.compile(r"([^<>=!()'\"]*?[^<>=!()'\"\s])\s+(not\s+)?contains\s+([^<>=!\s].*)", re.DOTALL | re.IGNORECASE)
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))", re.ASCII)  # 1,234 might be a thousand


def _number(value: Any) -> int | float | None:
    """Text tables hold their numbers as text."""
    if isinstance(value, int | float):
        return value if value == value else None  # NaN is no number
    if not (isinstance(value, str) and len(value) < 100 and _NUMBER.fullmatch(text := plain_digits(value))):
        return None
    is_whole = text.lstrip("+-").isdigit()
    if is_whole:
        return int(text)
    return float(text)


def number_in(value: Any) -> int | float | None:
    """A field's value as a number. Unlike a condition's own, it may have a decimal comma."""
    if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(plain_digits(value)):
        value = plain_digits(value).replace(",", ".")
    return _number(value)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and number_in(value) is None and value.strip().lower() not in GAPS


def _contains(value: Any, text: str) -> bool:
    """A list contains what one of its texts does, and each of its numbers."""
    if isinstance(value, str):
        return text in value
    number = _number(text)
    return any(text in entry if isinstance(entry, str) else number is not None and entry == number for entry in value)


class Condition(NamedTuple):
    field: str
    operator: str
    value: int | float | str | bool | None

    @property
    def is_numeric(self) -> bool:
        return type(self.value) in (int, float)

    def holds(self, fields: Mapping[str, Any]) -> bool:
        return self.accepts(lookup(fields, self.field))

    def accepts(self, actual: Any) -> bool:
        """A missing or incomparable value fails every comparison but those with null."""
        if self.operator in (CONTAINS, LACKS):
            return isinstance(actual, str | list) and _contains(actual, str(self.value)) == (self.operator == CONTAINS)
        if self.value is None:
            return (actual is None or actual == "" or actual != actual) == (self.operator == "==")
        if isinstance(self.value, bool) and isinstance(actual, str):
            actual = {"true": True, "false": False, "1": True, "0": False}.get(actual.strip().lower())
        elif isinstance(self.value, str):
            actual = actual if isinstance(actual, str) else None
        else:
            actual = number_in(actual)
        return actual is not None and COMPARISONS[self.operator](actual, self.value)


def _parse_search(field: str, negation: str | None, literal: str) -> Condition:
    is_quoted = bool(_QUOTED.fullmatch(literal))
    if not (literal[1:-1] if is_quoted else re.fullmatch(r"[^\s'\"]+", literal)):
        raise ValueError("write one word after contains, or some text in quotes, such as txt contains 'red fox'")
    return Condition(field_in(field), LACKS if negation else CONTAINS, literal[1:-1] if is_quoted else literal)


@functools.cache
def parse_condition(text: str) -> Condition:
    advice = "write one comparison per entry, such as aesthetic >= 5, language == 'en' or txt contains fox"
    if search := _SEARCH.fullmatch(text.strip()):
        return _parse_search(*search.groups())
    match = _CONDITION.fullmatch(text.strip())
    if not match:
        raise ValueError(advice)
    field, sign, literal = (part.strip() for part in match.groups())
    field = field_in(field)
    if _QUOTED.fullmatch(literal):
        return Condition(field, sign, literal[1:-1])
    if (number := _number(literal)) is not None:
        return Condition(field, sign, number)
    if sign in ("==", "!=") and re.fullmatch(r"[^\W\d][\w.-]*", literal):
        return Condition(field, sign, _CONSTANTS.get(literal.lower(), literal))
    raise ValueError(advice)


@functools.cache
def _in_order(where: tuple[str, ...]) -> list[tuple[str, Condition, Known]]:
    """As `encode` comes to them, so that every command names the same one as the first that fails."""
    conditions = [(text, parse_condition(text), when_known(parse_condition(text).field)) for text in where]
    return sorted(conditions, key=operator.itemgetter(2))


def _check(text: str, condition: Condition, fields: Fields) -> None:
    value = fields.value(condition.field)
    if condition.accepts(value):
        return
    if value is None and condition.field in CLIP_FIELDS:
        raise Rejected("filtered", f"{text} is false, since a still has no {condition.field}")
    if value is None:
        raise Rejected("missing_field", f"no {condition.field} among {', '.join(map(str, fields.names()[:30]))}")
    if condition.is_numeric and _is_text(value):
        raise Rejected("not_a_number", f"{text}: {value!r} is not a number")
    if isinstance(condition.value, str) and isinstance(value, int | float) and value == value:
        fix = "leave the quotes out" if condition.operator in COMPARISONS else "compare it with one"
        raise Rejected("not_text", f"{text}: {value!r} is a number, so {fix}")
    raise Rejected("filtered", f"{text} is false for {value!r}")


def check_all(where: tuple[str, ...], fields: Fields, known: Known | None = None) -> None:
    """Raises Rejected if a condition fails. With `known`, only those on the fields that have just become known."""
    for text, condition, when in _in_order(where):
        if known in (None, when):
            _check(text, condition, fields)
