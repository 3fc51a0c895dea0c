"""The recipe's `filter` section. `dataset/conditions.py` says what its conditions mean."""

from collections.abc import Collection
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from wdsprep.dataset.conditions import check_all, parse_condition
from wdsprep.dataset.fields import Fields, Known, when_known
from wdsprep.errors import Rejected
from wdsprep.plugins import PluginName
from wdsprep.records import Size, Spec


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

    @property
    def may_go_by_captions(self) -> bool:
        return bool(self.where or self.use or self.need_caption)

    def on(self, fields: Collection[str], are_named: bool) -> "FilterSpec":
        """With only the conditions that name one of these fields, or with only the others."""
        where = [text for text in self.where if (parse_condition(text).field in fields) == are_named]
        return self.model_copy(update={"where": tuple(where)})

    def check(self, fields: Fields, known: Known | None = None) -> None:
        """Raises Rejected if a condition fails. With `known`, only those on the fields that have just become known."""
        check_all(self.where, fields, known)

    def check_size(self, size: Size) -> None:
        if min(size) < self.min_side:
            raise Rejected("too_small", f"{size[0]}x{size[1]}")
        if self.max_aspect and max(size) / min(size) > self.max_aspect:
            raise Rejected("aspect_ratio", f"{size[0]}x{size[1]}")
