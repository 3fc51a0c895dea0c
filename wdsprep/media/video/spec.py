"""The recipe's `video` section."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from wdsprep.records import Spec


def _as_lengths(value: Any) -> Any:
    """A list in YAML, or `17,49,81` on the command line."""
    if isinstance(value, str):
        return value.replace(" ", "").split(",")
    return [value] if isinstance(value, int) else value


def _as_rate(value: Any) -> Any:
    try:
        is_fine = value in (None, "native") or (not isinstance(value, bool) and 0 < float(value) <= 1000)
    except (TypeError, ValueError):
        is_fine = False
    if not is_fine:
        raise ValueError("give the frames in a second, such as 16, or native to keep every frame")
    return value


def _as_placement(value: Any) -> Any:
    if not (value in ("head", "middle", "chunk") or (type(value) is int and value > 0)):
        raise ValueError("choose head, middle, chunk, or a number of evenly spread clips")
    return value


_Length = Annotated[int, Field(gt=0, le=4097)]
_Lengths = Annotated[
    tuple[_Length, ...], BeforeValidator(_as_lengths), AfterValidator(lambda lengths: tuple(sorted(set(lengths))))
]
_Field = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
_A_TIME = re.compile(r"[0-9.:]+")


class VideoSpec(Spec):
    """What is left open here is filled in from the pipeline before a job starts."""

    frames: _Lengths = ()  # the allowed lengths, the shortest first
    fps: Annotated[float | Literal["native"] | None, BeforeValidator(_as_rate)] = None
    clips: Annotated[Literal["head", "middle", "chunk"] | int, BeforeValidator(_as_placement)] = "head"
    cuts: Literal["avoid", "ignore"] = "avoid"
    start: _Field | None = None
    end: _Field | None = None

    @model_validator(mode="after")
    def _two_fields(self) -> "VideoSpec":
        if self.start and self.start == self.end:
            raise ValueError("`start` and `end` name one field. If it holds both times, leave `end` out")
        return self

    @property
    def span_references(self) -> dict[str, str]:
        """By their paths in a recipe. A time in a field's place is none."""
        given = {"video.start": self.start, "video.end": self.end}
        return {path: text for path, text in given.items() if text and not _A_TIME.fullmatch(text)}

    @property
    def rate(self) -> float | None:
        """None if every frame is kept."""
        return None if self.fps == "native" else self.fps

    @property
    def longest(self) -> int:
        return self.frames[-1]

    def fitting(self, available: int) -> int:
        """The longest allowed length of at most so many frames, or 0."""
        return max((length for length in self.frames if length <= available), default=0)


def parse_video(value: Any) -> Any:
    """`none` and false keep a video model to stills."""
    if value is True:
        return {}
    return None if value is False or value == "none" else value
