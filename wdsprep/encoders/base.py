"""What the recipe, the workers and the device ask of an encoder."""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from wdsprep.dataset.columns import FRAME, WHOLE_PICTURE, Column, Role
from wdsprep.dataset.manifest import ModelRecord
from wdsprep.encoders.forms import LIBRARY, Form
from wdsprep.media.images.spec import Frame, ImageSpec, View
from wdsprep.records import MAIN, Size, Spec

if TYPE_CHECKING:
    import numpy as np
    import torch

T = TypeVar("T")
# A list in YAML, or `tokens,hidden` on the command line.
Outputs = Annotated[
    tuple[T, ...],
    Field(min_length=1),
    BeforeValidator(lambda value: value.replace(" ", "").split(",") if isinstance(value, str) else value),
    AfterValidator(lambda value: tuple(dict.fromkeys(value))),
]
Arrays = dict[str, "Sequence[np.ndarray] | np.ndarray"]  # by column name, one array per sample
ON_HOST = "/host"  # a prepared tensor whose name ends so is never sent to the device


@dataclass(frozen=True, slots=True)
class Rows:
    """A batch as one encoder's `prepare` sees it: the pixels of its view, or its caption."""

    size: Size
    captions: list[str]
    seeds: list[tuple[int, ...]]  # one per sample, the same in every run
    images: Sequence[np.ndarray] = ()
    names: Sequence[str] = ()  # for errors
    further_captions: Sequence[list[str]] = ()  # the samples' second captions, then their third, and so on
    is_unconditional: bool = False  # the captions are empty, and stand for the input that guidance steers away from
    is_first_caption: bool = True  # if not, these samples have been prepared with another caption already
    pictures: Mapping[str, Sequence[np.ndarray]] = field(default_factory=dict)  # of each view that the encoder sees
    frames: int = 1  # in each of the `images`, which are [T, H, W, 3] if the encoder's view `has_time`


@dataclass(slots=True)
class Inputs:
    """What `prepare` makes of a batch."""

    tensors: dict[str, np.ndarray] = field(default_factory=dict)  # for the device, named NAME/...
    arrays: Arrays = field(default_factory=dict)  # columns that need no model
    notes: dict[str, int] = field(default_factory=dict)


class TokenCount(NamedTuple):
    length: int  # of a whole caption, with the tokens that a model gets around it
    limit: int | None = None

    @property
    def is_cut(self) -> bool:
        return self.limit is not None and self.length > self.limit


class EncoderSpec(Spec):
    """An encoder's entry in a recipe. Its module must import no model library."""

    @property
    def encoder_class(self) -> str:
        """MODULE:CLASS of its `Encoder`. That module imports torch, so it is loaded only by `bind`."""
        raise NotImplementedError

    def as_begun(self, columns: Sequence[Column]) -> EncoderSpec:
        """For a dataset that has these columns of it already. What the entry leaves open stays as they have it."""
        return self

    def bind(self, name: str, view: View, pinned: str | None = None, *further_views: View) -> Encoder:
        """`pinned` is the model's revision in an earlier run."""
        return pkgutil.resolve_name(self.encoder_class)(name, self, view, pinned, *further_views)

    @property
    def reads_pixels(self) -> bool:
        return True

    @property
    def own_view(self) -> str:
        """For an entry of one of the SECTIONS: the name of the view that it sees, if it reads pixels."""
        return MAIN

    @property
    def further_views(self) -> tuple[str, ...]:
        """The names of the views that it sees beside its own."""
        return ()

    @property
    def sees_whole_pictures(self) -> bool:
        """As its `Encoder` says. Then no stored crop can stand in for a view's file."""
        return False

    @property
    def frame(self) -> Frame | None:
        """Which frame of a clip it sees, as if that were a picture. None if it takes the whole clip."""
        return "middle"

    @property
    def reads_captions(self) -> bool:
        return not self.reads_pixels

    @property
    def plugin(self) -> str | None:
        """Its `use`, if it is the user's own code."""
        return None

    @property
    def trusts_remote_code(self) -> bool:
        return getattr(self, "trust_remote_code", False)


class Encoder(ABC):
    """Holds no weights, so it is cheap to hand to workers."""

    name: str
    section: str  # its path in the recipe
    model: ModelRecord
    view: View | None = None  # whose pixels it reads; with None, it reads captions
    further_views: Sequence[View] = ()  # it also sees those of these that a sample has
    own_scale: ImageSpec | None = None  # it sees what its views show scaled by this, straight from their files
    sees_whole_pictures = False  # it sees its views' files with no crop, through `from_whole_picture`
    has_weights = True
    forms: Sequence[Form] = (LIBRARY,)  # the likeliest to be fastest comes first
    takes_form_flag = False  # `--form` speaks of it
    convolutional = False  # its cost goes by the image's area
    tokens = 1  # otherwise it goes by this, the length of one sample's sequence
    chunk_frames = 1  # if it takes clips: how many of a clip's frames its layers work on at once
    frames_to_check = 1  # and the length of the shortest clip that takes it through all its paths
    memory_advice = "choose a smaller size or model"  # for when a single sample does not fit
    least_batch = 0  # it runs well only on this many samples at a time, even if the other models take fewer
    weight_bytes = 0  # the least room that its weights take, if they may be too large for a device or for the host
    finish_needs: tuple[str, ...] = ()  # the prepared tensors that `finish` reads
    multiple = 1  # both sides of an image must divide by it
    tolerance = 0.05  # of a narrow precision, as the relative L2 distance to fp32
    unsafe_precisions: tuple[str, ...] = ()  # they miss the tolerance on too few samples for the first check to see

    @property
    def views(self) -> list[View]:
        """All that it sees."""
        return [self.view, *self.further_views] if self.view else []

    @property
    def takes_clips(self) -> bool:
        return bool(self.view and self.view.has_time)

    @property
    def of_one_caption(self) -> Encoder:
        """What runs on the device, once for each of a sample's captions."""
        return self

    @property
    def pixels_tensor(self) -> str:
        """A batch has this tensor if it has the encoder's view. For whole pictures, `prepare` must give it."""
        assert self.view
        return f"{self.name}/pixels" if self.sees_whole_pictures else self.view.tensor

    @property
    def captions_tensor(self) -> str:
        """If `prepare` gives the captions under this name, and no pixels are read, equal ones are encoded once."""
        return f"{self.name}/captions{ON_HOST}"

    @property
    def unconditional_tensor(self) -> str:
        """`prepare` gives a tensor of this name if the unconditional input is not simply that of an empty caption."""
        return f"{self.name}/unconditional{ON_HOST}"

    def take_all_captions(self, count: int) -> bool:
        """Says that samples have several captions. Unless it answers that it takes them at once, it runs on each."""
        return False

    def examine(self, device: torch.device) -> None:  # noqa: B027
        """Called once, before all that follows. A model that no config describes is run here, to learn its shapes."""

    @abstractmethod
    def columns(self) -> list[Column]: ...

    def column(self, name: str, role: Role, dtype: str, shape: tuple[int | None, ...], **more: Any) -> Column:
        """A column of this encoder's, made from its input."""
        source: dict[str, Any] = {"caption": 0}
        if self.view:
            source = {"view": self.view.name, "optional": self.view.is_optional}
        if self.sees_whole_pictures:
            more["settings"] = {**more.get("settings", {}), WHOLE_PICTURE: True}
        if self.view and self.view.frame:
            more["settings"] = {**more.get("settings", {}), FRAME: self.view.frame}
        return Column.array(name, role, dtype, shape, encoder=self.name, **source | more)

    def with_mirrors(self, columns: Sequence[Column]) -> list[Column]:
        """Each column, followed by its mirror image's if the view is flipped."""
        if not (self.view and self.view.spec.flip):
            return list(columns)
        return [each for column in columns for each in (column, column.mirrored())]

    def check_caption(self, caption: str) -> None:  # noqa: B027
        """Runs in a worker. Raises Rejected for a caption that the model's own code cannot take."""

    def count_tokens(self, captions: list[str]) -> dict[str, list[TokenCount]]:
        """For each of its tokenizers, by the name of the model that this feeds. It needs no weights."""
        return {}

    def from_whole_picture(self, picture: np.ndarray) -> np.ndarray:
        """Runs in a worker's decoding threads, and gives what `prepare` finds in `Rows.pictures`.

        `picture` is upright uint8 [H, W, 3], with any colour profile ignored, and other encoders see the same array.
        Shrink it here, or a batch of large photos would wait in memory.
        """
        return picture

    def prepare(self, rows: Rows) -> Inputs:
        """Runs in a worker."""
        return Inputs()

    @abstractmethod
    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        """The model in its library's form."""

    @abstractmethod
    def encode(self, net: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Runs on the device, and gives a tensor for each column. `tensors` holds its view's and `prepare`'s."""

    def arbitrary_tokens(self, tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """By column, [B, tokens]: True where the model defines no state, so that two right results may differ."""
        return {}

    def count(self, outputs: Mapping[str, torch.Tensor]) -> dict[str, int]:
        """The notes that only `encode` could make. `prepare` makes all others."""
        return {}

    def count_unencoded(self, captions: list[str]) -> dict[str, int]:
        """Runs in a worker: what `count` gave for these captions, whose stored results are reused."""
        return {}

    def finish(self, outputs: dict[str, np.ndarray], tensors: Mapping[str, Any]) -> Arrays:
        """Runs in a thread of the writer, after the outputs were cast for storage and found finite."""
        return dict(outputs)


def flips(view: View, pixels: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    """The pixels and, if the view asks for it, their mirror image; each with the suffix of its columns' names."""
    if view.spec.flip:
        return [("", pixels), ("_flip", pixels.flip(-2))]
    return [("", pixels)]


def is_out_of_memory(error: BaseException) -> bool:
    """Or a tensor has more values than one of torch's kernels can count, which a smaller batch mends as well."""
    words = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "unable to find an engine", "32-bit index")
    is_torchs = type(error).__name__ == "OutOfMemoryError"
    return is_torchs or (isinstance(error, RuntimeError) and any(word in str(error) for word in words))
