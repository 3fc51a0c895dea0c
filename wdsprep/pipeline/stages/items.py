"""What passes from one stage to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from wdsprep.encoders.base import Encoder
from wdsprep.encoders.captioner.answers import Answer
from wdsprep.media.images.geometry import Crop
from wdsprep.media.images.spec import View
from wdsprep.pipeline.stages.files import Footage, Picture
from wdsprep.records import Clip, Sample, Shape, Skip

UNALIGNED = "unaligned"  # the view's file has another shape than the main image, and is cut on its own
UNMASKED = "unmasked"  # the sample has no mask, and the cut is the main image's
REPEATED_FRAMES = "repeated_frames"  # a note: the clips whose videos have a lower rate than they have
FOOTAGE_MS = "footage_ms"  # a note that only a look has: how much video its clips were chosen from
AHEAD_MS = "ahead_ms"  # another: how much of that is still to be read after its last clip


@dataclass(frozen=True, slots=True)
class Cut:
    """A view's file, and where it is to be cut."""

    image: str  # equal for the views of one file
    file: Picture | Footage
    crop: Crop
    note: str = ""  # UNALIGNED or UNMASKED, if one of them applies


@dataclass(frozen=True, slots=True)
class Naming:
    """What a sample is known by."""

    key: str
    sha256: str  # of the main file
    repeat: int  # how many earlier samples of its source have its name
    seed: tuple[int, ...]  # of the random crop and the noise


@dataclass(frozen=True, slots=True)
class Generated:
    """What one captioner is asked about a sample, and what it has answered."""

    prompt: str
    inputs: str  # a digest of what the answer depends on besides the KEY. Empty if that is the same for all samples.
    answer: Answer | None  # None until the captioner's pass has come to it


class StandIn(NamedTuple):
    """How a captioner's text has become a sample's caption. Both are empty if it has not."""

    captioner: str = ""  # if the sample had none
    replaced: str = ""  # the source's own, if that has made way


@dataclass(frozen=True, slots=True)
class Selected:
    """A sample that has passed the filters."""

    position: int  # in its unit, counting skipped samples
    sample: Sample
    naming: Naming
    source_captions: Sequence[str] | None  # before the template, if there is one
    sizes: tuple[Shape, ...]  # of its views, the main one first. A batch's samples agree in them.
    cuts: Mapping[str, Cut]  # by view, without those that it lacks
    measures: Mapping[str, Any] = field(default_factory=dict)  # once it is decoded
    generated: Mapping[str, Generated] = field(default_factory=dict)  # by captioner
    stand_in: StandIn = StandIn()
    corrects: str = ""  # see dataset/corrections.py
    reused: Mapping[str, bytes] = field(default_factory=dict)  # the members that need not be computed
    clip: Clip | None = None
    number: int = 0  # among the clips of its row
    footage: float = 0.0  # the seconds of video that it was chosen from. Only the first clip of them counts them.
    ahead: float = 0.0  # those of them that may still give clips

    @property
    def held_bytes(self) -> int:
        files = {cut.image: cut.file.held_bytes for cut in self.cuts.values()}
        return sum(files.values())


@dataclass(frozen=True, slots=True)
class Group:
    """The samples of one batch, and the skips since the last one."""

    samples: list[Selected]
    skips: list[Skip]
    progress: float
    pixels: Mapping[str, list[np.ndarray]] = field(default_factory=dict)  # by `View.tensor` or `pixels_name`
    is_continued: bool = False  # it is a part of a batch, and not the last

    @property
    def reused(self) -> frozenset[str]:
        """The members that all its samples have already."""
        return frozenset(self.samples[0].reused if self.samples else ())


def pixels_name(view: View, encoder: Encoder) -> str:
    """Where a group's `pixels` has what this encoder sees of one of its views."""
    return f"{view.name} for {encoder.name}" if encoder.own_scale or encoder.sees_whole_pictures else view.tensor


@dataclass(slots=True)
class Quota:
    """A limit on a unit's kept samples. Only decoding tells that one is kept, so the earlier stages look here."""

    cap: int | None
    kept: int = 0

    def is_filled_by(self, more: int) -> bool:
        return self.kept + more == self.cap
