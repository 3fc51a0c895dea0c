"""The recipe's `source` section, and what every kind of source is given and gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from wdsprep.limits import Limits
from wdsprep.records import Spec, Unit


class SourceSpec(Spec):
    kind: Literal["tar"] | None = None
    image: str | None = None
    caption: str | None = None
    url: str | None = None
    strip: bool = True
    store_captions: bool | None = None
    store_labels: bool | None = None


@dataclass(frozen=True, slots=True)
class Context:
    spec: SourceSpec
    limits: Limits
    out: str = ""
    raw: str = ""
    accept_damaged: bool = False
    random_access: bool = False  # set when a unit is read again after `ReadAgain`


@dataclass(slots=True)
class Listing:
    """What the sources of one call hold."""

    warn: Callable[[str], None]
    planned: Mapping[str, Sequence[Unit]] = field(default_factory=dict)  # by source, from an earlier run
    files: int = 1  # how many were named
    units: list[Unit] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    captions: bool = False  # known to be there, without reading a sample
    labels: bool = False
