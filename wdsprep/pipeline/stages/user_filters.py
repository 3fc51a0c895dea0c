"""The functions of `filter.use`, and the sample as they see it."""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from wdsprep.errors import Rejected
from wdsprep.pipeline.stages.items import Cut
from wdsprep.pipeline.work import Work, describe_sample
from wdsprep.records import MAIN, Sample, Unit


@dataclass(frozen=True, slots=True)
class FilterSample:
    key: str  # in its source
    caption: str  # empty if it has none
    label: int | None
    fields: dict[str, Any]
    width: int  # of the upright original
    height: int
    image: Callable[[], Image.Image]  # the whole of it, upright and in RGB. Of a clip, the middle frame.


def _as_the_user_sees_it(sample: Sample, cuts: Mapping[str, Cut], work: Work) -> FilterSample:
    @functools.cache
    def pixels() -> np.ndarray:
        if MAIN not in cuts:
            raise LookupError("a prepared dataset no longer has its images; filter the original sources")
        main = cuts[MAIN].file
        return main.decoded(main.frames // 2, work.recipe.image).region()

    def image() -> Image.Image:
        return Image.fromarray(pixels()).copy()

    width, height = sample.earlier.original_size if sample.earlier else cuts[MAIN].file.size
    fields = copy.deepcopy(dict(sample.fields))
    return FilterSample(sample.key, sample.caption(), work.label_of(sample), fields, width, height, image)


def check_user_filters(sample: Sample, cuts: Mapping[str, Cut], unit: Unit, work: Work) -> None:
    """Raises Rejected if one of them says no, and PluginError if one of them fails."""
    seen = _as_the_user_sees_it(sample, cuts, work)
    for plugin in work.filters:
        function = plugin.load()
        try:
            answer = function(seen)
            keeps = bool(answer)
        except Rejected:  # its image cannot be decoded
            raise
        except (Exception, SystemExit) as error:
            raise plugin.failure(error, f"on {describe_sample(sample, unit)}") from error
        if answer is None:  # most likely a forgotten `return`, which would drop every sample
            raise plugin.breach(function, f"returns None for {describe_sample(sample, unit)}; return True or False")
        if not keeps:
            raise Rejected("filtered", f"{plugin.use.rpartition(':')[2]} returned False")
