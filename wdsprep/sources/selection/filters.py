"""The recipe's `filter` section, and the conditions of `--where`. `dataset/fields.py` has what they may name."""

import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from wdsprep.dataset.fields import Fields, Known, field_in, lookup, when_known
from wdsprep.errors import Rejected
from wdsprep.plugins import PluginName
from wdsprep.records import Size, Spec
from wdsprep.sources.fields import GAPS
from wdsprep.text import plain_digits

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}
_CONSTANTS = {"true": True, "false": False, "null": None}
_CONDITION = re.compile(r"([^<>=!()'\"]+)(>=|<=|==|!=|>|<)(.+)", re.DOTALL)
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


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and _number(value) is None and value.strip().lower() not in GAPS


class Condition(NamedTuple):
    field: str
    operator: str
    value: int | float | str | bool | None

    @property
    def is_numeric(self) -> bool:
        return type(self.value) in (int, float)

    def holds(self, fields: Mapping[str, Any]) -> bool:
        """A missing or incomparable value fails every comparison but those with null."""
        actual = lookup(fields, self.field)
        if self.value is None:
            return (actual is None or actual == "" or actual != actual) == (self.operator == "==")
        if isinstance(self.value, bool) and isinstance(actual, str):
            actual = {"true": True, "false": False, "1": True, "0": False}.get(actual.strip().lower())
        elif isinstance(self.value, str):
            actual = actual if isinstance(actual, str) else None
        else:
            actual = _number(actual)
        return actual is not None and _OPERATORS[self.operator](actual, self.value)


@functools.cache
def parse_condition(text: str) -> Condition:
    advice = "write one comparison per entry, such as aesthetic >= 5 or language == 'en'"
    match = _CONDITION.fullmatch(text.strip())
    if not match:
        raise ValueError(advice)
    field, sign, literal = (part.strip() for part in match.groups())
    field = field_in(field)
    if re.fullmatch(r"'[^']*'|\"[^\"]*\"", literal):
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
    if condition.is_numeric and isinstance(value, str) and _DECIMAL_COMMA.fullmatch(plain_digits(value)):
        value = plain_digits(value).replace(",", ".")
    if condition.holds({condition.field: value}):
        return
    if value is None:
        raise Rejected("missing_field", f"no {condition.field} among {', '.join(map(str, fields.names()[:30]))}")
    if condition.is_numeric and _is_text(value):
        raise Rejected("not_a_number", f"{text}: {value!r} is not a number")
    if isinstance(condition.value, str) and isinstance(value, int | float) and value == value:
        raise Rejected("not_text", f"{text}: {value!r} is a number, so leave the quotes out")
    raise Rejected("filtered", f"{text} is false for {value!r}")


def _parsable(text: str) -> str:
    parse_condition(text)
    return text


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [value]
    return value or ()


class FilterSpec(Spec):
    min_side: int = Field(default=0, ge=0)
    max_aspect: float | None = Field(default=None, ge=1)
    need_caption: bool = False
    where: Annotated[tuple[Annotated[str, AfterValidator(_parsable)], ...], BeforeValidator(_as_list)] = ()
    use: Annotated[tuple[PluginName, ...], BeforeValidator(_as_list)] = ()

    @property
    def named_fields(self) -> list[str]:
        return [parse_condition(text).field for text in self.where]

    @property
    def needs_measures(self) -> bool:
        return Known.FROM_PIXELS in map(when_known, self.named_fields)

    def check(self, fields: Fields, known: Known | None = None) -> None:
        """Raises Rejected if a condition fails. With `known`, only those on the fields that have just become known."""
        for text, condition, when in _in_order(self.where):
            if known in (None, when):
                _check(text, condition, fields)

    def check_size(self, size: Size) -> None:
        if min(size) < self.min_side:
            raise Rejected("too_small", f"{size[0]}x{size[1]}")
        if self.max_aspect and max(size) / min(size) > self.max_aspect:
            raise Rejected("aspect_ratio", f"{size[0]}x{size[1]}")
