"""`source.tags`: variants of a caption that lists tags, since text that is encoded once cannot be shuffled later."""

import random
from collections.abc import Sequence
from typing import Any

from pydantic import Field, NonNegativeInt

from wdsprep.records import Spec


def parse_tags(value: Any) -> Any:
    if value is True:
        return {}
    if value is False or value == "none":
        return None
    return value


class TagSpec(Spec):
    variants: int = Field(default=4, ge=2)  # with the caption as it was written
    keep: NonNegativeInt = 1
    dropout: float = Field(default=0.0, ge=0, le=1)

    def _variant(self, tags: Sequence[str], generator: random.Random) -> str:
        """Of a generator's methods, only `random` gives the same numbers in every version of Python."""
        kept, others = tags[: self.keep], sorted(tags[self.keep :], key=lambda _: generator.random())
        staying = [tag for tag in others if generator.random() >= self.dropout]
        if not kept and not staying:  # an empty caption would count as a missing one
            staying = others[:1]
        return ", ".join([*kept, *staying])

    def further_variants(self, caption: str, seed: Sequence[int]) -> list[str]:
        """All but the first, which is the caption itself. `seed` is the sample's own."""
        tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
        return [self._variant(tags, random.Random(str([*seed, n]))) for n in range(1, self.variants)]
