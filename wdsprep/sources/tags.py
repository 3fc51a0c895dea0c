"""`source.tags`: variants of a caption that lists tags, since text that is encoded once cannot be shuffled later."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeInt

from wdsprep.records import Spec

_TAG_STREAM = 3  # the lower ones are a sample's noise and its crop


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

    def _variant(self, tags: Sequence[str], generator: np.random.Generator) -> str:
        kept, others = tags[: self.keep], tags[self.keep :]
        places, chances = generator.random((2, len(others)))
        order = places.argsort()
        staying = [others[at] for at in order if chances[at] >= self.dropout]
        if not kept and not staying:  # an empty caption would count as a missing one
            staying = [others[at] for at in order[:1]]
        return ", ".join([*kept, *staying])

    def further_variants(self, caption: str, seed: Sequence[int]) -> list[str]:
        """All but the first, which is the caption itself. `seed` is the sample's own."""
        tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
        return [self._variant(tags, np.random.default_rng([*seed, _TAG_STREAM, n])) for n in range(1, self.variants)]
