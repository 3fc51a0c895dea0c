"""The rules by which editing pipelines size a picture that they are given. Each is a value of `crop`.

The pipelines aim at an area of 1024 x 1024. Here that is the area of the view's `size`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from wdsprep.errors import Rejected
from wdsprep.records import Size

_KONTEXT_SIDE = 1024
_KONTEXT_UPRIGHT = (
    (672, 1568),
    (688, 1504),
    (720, 1456),
    (752, 1392),
    (800, 1328),
    (832, 1248),
    (880, 1184),
    (944, 1104),
)
_KONTEXT_SIZES = (*_KONTEXT_UPRIGHT, (1024, 1024), *(size[::-1] for size in _KONTEXT_UPRIGHT))
_MAX_ASPECT = 100  # the image processors of Qwen's text encoders fail on a narrower picture


class Fit(NamedTuple):
    """The whole picture is resized, and then its middle is cut."""

    resized: Size
    size: Size


def _floored(size: tuple[float, float], multiple: int = 16) -> Size:
    return int(size[0] // multiple * multiple), int(size[1] // multiple * multiple)


def _qwen(source: Size, area: int) -> Fit:
    """Stretches to that area, with sides in steps of 32."""
    aspect = source[0] / source[1]
    width = math.sqrt(area * aspect)
    size = round(width / 32) * 32, round(width / aspect / 32) * 32
    return Fit(size, size)


def _kontext(source: Size, area: int) -> Fit:
    """Stretches to the nearest of the sizes that the model was trained on."""
    width, height = _floored(source)
    aspect = width / height if width and height else source[0] / source[1]
    width, height = min(_KONTEXT_SIZES, key=lambda size: (abs(aspect - size[0] / size[1]), size))
    scale = math.sqrt(area) / _KONTEXT_SIDE
    size = _floored((width * scale, height * scale))
    return Fit(size, size)


def _flux2(source: Size, area: int) -> Fit:
    """Shrinks a picture that is larger than that area, and never enlarges one. Then cuts to sides in steps of 16."""
    scale = min(1.0, math.sqrt(area / math.prod(source)))
    resized = int(source[0] * scale), int(source[1] * scale)
    return Fit(resized, _floored(resized))


RULES: dict[str, Callable[[Size, int], Fit]] = {"qwen": _qwen, "kontext": _kontext, "flux2": _flux2}


def fit(rule: str, source: Size, size: Size) -> Fit:
    """Raises Rejected for a picture of which nothing would be left."""
    found = RULES[rule](source, math.prod(size))
    if not min(found.size) or max(source) > _MAX_ASPECT * min(source):
        raise Rejected("too_small", f"{source[0]}x{source[1]} is too narrow for the crop {rule}")
    return found
