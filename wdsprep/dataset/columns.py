"""A column is the same member of every sample. It states what it is, so that nothing goes by its name."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from wdsprep.records import MAIN


class Role(enum.StrEnum):
    LATENT = "latent"
    RANGE = "range"  # what another column's uint8 codes stand for
    TOKENS = "tokens"
    MASK = "mask"
    HIDDEN = "hidden"
    POOLED = "pooled"
    PATCHES = "patches"
    OUTPUT = "output"  # of a plug-in
    SCORE = "score"  # one number, from a scorer
    WEIGHTS = "weights"  # of the loss, for each cell of a latent
    IMAGE = "image"
    CAPTION = "caption"
    GENERATED = "generated"  # a captioner's text, whether or not it is also the sample's caption
    NOTE = "note"  # on such a text: why it is missing, or what it was made from
    LABEL = "label"
    MEASURES = "measures"
    RECORD = "record"  # where the sample came from, and how it was cut


# Code looks an axis up by its name, so that a column can gain one, such as time.
USUAL_AXES = {
    Role.LATENT: ("channel", "height", "width"),
    Role.WEIGHTS: ("channel", "height", "width"),
    Role.RANGE: ("channel", "bound"),
    Role.TOKENS: ("token",),
    Role.MASK: ("token",),
    Role.HIDDEN: ("token", "feature"),
    Role.POOLED: ("feature",),
    Role.PATCHES: ("token", "feature"),
}
TIME = "time"
CLIP_AXES = ("channel", TIME, "height", "width")  # of latents and weights in a video dataset
# The settings of a column with these axes. N frames make 1 + (N - 1) // TIME_STRIDE cells. The first cells of a longer
# clip's are what a clip of 1 + k * CUT_STEP frames would give, for each k from CUT_FROM on. With no CUT_STEP, none are.
TIME_STRIDE, CUT_STEP, CUT_FROM = "time_stride", "cut_step", "cut_from"
FRAME = "frame"  # the setting of a column that is made from one frame of a clip
FIRST_LATENT, FIRST_HIDDEN = "first_latent", "first_hidden"  # the encoders of an image-to-video pipeline's first frame
_STATED_IF_SET = ("encoder", "view", "caption", "mirrors", "range_of")
ABSENT = ".absent"
FAULT, INPUTS = "fault", "inputs"  # the subjects of a captioner's notes
WHOLE_PICTURE = "whole_picture"  # the setting of a column that is made from its views' files, with no crop
REPEATS = "repeats"  # the field of a sample's record that says how often an epoch shows it, if not once


def name_in_tar(member: str, size: int) -> str:
    """A missing value is an empty member under another name, so that no reader takes it for an array or a picture."""
    return member if size or member.endswith("txt") else member + ABSENT


def numbered(name: str, caption: int) -> str:
    """The first caption's columns have no number."""
    return f"{name}_{caption}" if caption else name


@dataclass(frozen=True, slots=True)
class Column:
    member: str  # the suffix after KEY
    role: Role
    dtype: str
    shape: tuple[int | None, ...] = ()  # None where samples differ
    axes: tuple[str, ...] = ()
    encoder: str | None = None
    view: str | None = None  # its input, if that is pixels
    caption: int | None = None  # its input, if that is a caption
    mirrors: str | None = None  # the column that holds the same for the image that is not flipped
    range_of: str | None = None
    optional: bool = False  # a sample may lack its view
    settings: Mapping[str, Any] = field(default_factory=dict)  # what else a reader needs to interpret it

    @classmethod
    def array(cls, name: str, role: Role, dtype: str, shape: tuple[int | None, ...], **more: Any) -> "Column":
        axes = USUAL_AXES.get(role) or tuple(f"axis{number}" for number in range(len(shape)))
        if role in (Role.LATENT, Role.WEIGHTS) and len(shape) == len(CLIP_AXES):
            axes = CLIP_AXES
        return cls(f"{name}.npy", role, dtype, shape, axes, **more)

    @classmethod
    def generated(cls, captioner: str) -> "Column":
        return cls(f"{captioner}.txt", Role.GENERATED, "text", encoder=captioner)

    @classmethod
    def note(cls, captioner: str, subject: str) -> "Column":
        """It is a column, and no field of the record, so that `add` need not rewrite a shard for it."""
        return cls(f"{captioner}.{subject}.txt", Role.NOTE, "text", encoder=captioner)

    @property
    def name(self) -> str:
        return self.member.removesuffix(".npy")

    @property
    def is_array(self) -> bool:
        return self.member != self.name

    @property
    def needs_a_value(self) -> bool:
        """Whether an empty member says that the value is missing. A text may be empty, and a view may be absent."""
        return not (self.optional or self.member.endswith("txt"))

    @property
    def views(self) -> list[str]:
        """All that it is made from. A text encoder may have seen several."""
        return self.settings.get("views") or ([self.view] if self.view else [])

    @property
    def is_of_whole_picture(self) -> bool:
        """Then it stays true however its view is cut or mirrored."""
        return WHOLE_PICTURE in self.settings

    @property
    def empty_of(self) -> str | None:
        """The column for which this one stands in when a sample's caption is dropped."""
        return self.settings.get("empty_of")

    def mirrored(self) -> "Column":
        """The same column for the flipped image."""
        return dataclasses.replace(self, member=f"{self.name}_flip.npy", mirrors=self.name)

    def of_caption(self, number: int) -> "Column":
        """For a column of the first caption: the same for another."""
        member, settings = f"{numbered(self.name, number)}.npy", dict(self.settings)
        if self.role is Role.CAPTION:
            member = f"caption_{number}.txt" if number else self.member
        if "mask" in settings:
            settings["mask"] = numbered(settings["mask"], number)
        mirrors = self.mirrors and numbered(self.mirrors, number)
        return dataclasses.replace(self, member=member, caption=number, mirrors=mirrors, settings=settings)

    def as_json(self) -> dict[str, Any]:
        entry = {"member": self.member, "dtype": self.dtype, "shape": list(self.shape)}
        stated = {name: getattr(self, name) for name in _STATED_IF_SET if getattr(self, name) is not None}
        if self.optional:
            stated["optional"] = True
        return entry | {"role": self.role.value, "axes": list(self.axes)} | stated | dict(self.settings)

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Column":
        rest = dict(entry)
        member, role, dtype = rest.pop("member"), Role(rest.pop("role")), rest.pop("dtype")
        shape, axes = tuple(rest.pop("shape")), tuple(rest.pop("axes"))
        stated = {name: rest.pop(name, None) for name in _STATED_IF_SET} | {"optional": rest.pop("optional", False)}
        return cls(member, role, dtype, shape, axes, **stated, settings=rest)


CAPTION = Column("txt", Role.CAPTION, "text", caption=0)
LABEL = Column("cls", Role.LABEL, "int")
MEASURES = Column("measures.json", Role.MEASURES, "json", view=MAIN)
RECORD = Column("json", Role.RECORD, "json", view=MAIN)


def view_latents(columns: Iterable[Column]) -> list[Column]:
    """The latents that show their views. That of a clip's first frame only conditions a denoiser."""
    return [column for column in with_role(columns, Role.LATENT) if column.encoder != FIRST_LATENT]


def main_latent(columns: Iterable[Column]) -> Column | None:
    """The latent of the main view, not flipped."""
    return next((x for x in view_latents(columns) if x.view == MAIN and not x.mirrors), None)


def with_role(columns: Iterable[Column], *roles: Role) -> list[Column]:
    return [column for column in columns if column.role in roles]


def sized_views(columns: Iterable[Column]) -> list[str]:
    """The main view, and then that of each of the `sized_columns`."""
    return [MAIN, *(str(column.view) for column in sized_columns(columns))]


def sized_columns(columns: Iterable[Column]) -> list[Column]:
    """For each view but the main one whose size may vary, or that may be absent, a column that shows that size."""
    by_view: dict[str | None, Column] = {}
    for column in with_role(columns, Role.LATENT, Role.WEIGHTS, Role.IMAGE):
        if column.view != MAIN:
            by_view.setdefault(column.view, column)
    return [column for column in by_view.values() if column.optional or not column.is_array or None in column.shape]
