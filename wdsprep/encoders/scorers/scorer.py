"""What every scorer shares: whole pictures through the model's own preprocessing, and a column of one number."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from wdsprep.dataset.columns import Column, Role, numbered
from wdsprep.encoders import layers
from wdsprep.encoders.base import Encoder, Inputs, Rows
from wdsprep.encoders.checkpoint import Checkpoint, loading
from wdsprep.encoders.scorers import ScorerSpec
from wdsprep.errors import UsageError
from wdsprep.media.images.spec import View

_MOST_ASPECT = 64
_TRIAL_SIZES = (48, 32), (40, 72)
_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"


def _without_long_ends(picture: np.ndarray) -> np.ndarray:
    """A sliver of 1 x 5000 would take a gigabyte once its short side is the model's."""
    height, width = picture.shape[:2]
    rows, columns = min(height, _MOST_ASPECT * width), min(width, _MOST_ASPECT * height)
    top, left = (height - rows) // 2, (width - columns) // 2
    return picture[top : top + rows, left : left + columns]


class OwnProcessor:
    """A transformers model's image processor."""

    def __init__(self, checkpoint: Checkpoint, trust_remote_code: bool) -> None:
        import transformers

        fetched = [name for name in _PROCESSOR_FILES if checkpoint.file(name)]
        if not fetched:
            raise UsageError(
                f"{checkpoint.model} has no {_PROCESSOR_FILES[0]}, so it does not say how it wants its pixels; "
                "save its image processor beside it"
            )
        with loading(checkpoint.model):
            self._processor = transformers.AutoImageProcessor.from_pretrained(
                checkpoint.model, **checkpoint.arguments, trust_remote_code=trust_remote_code
            )

    def __call__(self, picture: Image.Image) -> torch.Tensor:
        return self._processor(images=picture, return_tensors="pt")["pixel_values"][0]


class ScorerNet(torch.nn.Module):
    """A library's model on a device. `dtype` is applied through autocast."""

    def __init__(self, model: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        layers.narrow_products(model, device, dtype)
        self.model, self.device, self.dtype = model.to(device), device, dtype

    def call(self, function: Callable[[Any, torch.Tensor], torch.Tensor], batch: torch.Tensor) -> torch.Tensor:
        """`function` takes the model and the batch."""
        with layers.autocast(self.device, self.dtype), layers.masks_without_waiting(self.device):
            return function(self.model, batch).float()


class Scorer(Encoder):
    view: View
    sees_whole_pictures = True
    tokens = 256
    unsafe_precisions = ("bf16",)  # its three digits would move too many samples across a threshold
    reads_captions = False
    settings: Mapping[str, Any] = {}  # of its column

    def __init__(self, name: str, spec: ScorerSpec, view: View) -> None:
        self.name, self.section, self.spec, self.view = name, f"scorers.{name}", spec, view
        self._caption_count = 1

    def take_all_captions(self, count: int) -> bool:
        """So that a picture goes through its model only once."""
        self._caption_count = count if self.reads_captions else 1
        return True

    def refusal(self, problem: str, field: str) -> UsageError:
        return UsageError(f"{self.spec.model} {problem}; change {self.section}.{field}")

    @abstractmethod
    def preprocess(self, picture: Image.Image) -> Any:
        """The model's input for one picture, as a tensor or an array."""

    def from_whole_picture(self, picture: np.ndarray) -> np.ndarray:
        return np.asarray(self.preprocess(Image.fromarray(_without_long_ends(picture))))

    def trial_pictures(self) -> list[np.ndarray]:
        """Two of different shapes, preprocessed."""
        random = np.random.default_rng(0)
        return [self.from_whole_picture(random.integers(0, 256, (*size, 3), np.uint8)) for size in _TRIAL_SIZES]

    def examine(self, device: torch.device) -> None:
        with loading(str(self.spec.model)):
            first, second = self.trial_pictures()
        if first.shape != second.shape:
            raise self.refusal("does not bring all pictures to one size, so they make no batch", "model")

    def columns(self) -> list[Column]:
        if not self.reads_captions:
            return [self.column(self.name, Role.SCORE, "float32", (), settings=self.settings)]
        first = self.column(self.name, Role.SCORE, "float32", (), caption=0, settings=self.settings)
        return list(map(first.of_caption, range(self._caption_count)))

    def captions_in(self, rows: Rows) -> list[list[str]]:
        """The samples' first captions, then their second, and so on."""
        return [rows.captions, *(rows.further_captions or [rows.captions] * (self._caption_count - 1))]

    def prepare(self, rows: Rows) -> Inputs:
        return Inputs({self.pixels_tensor: np.stack(rows.pictures[self.view.name])})

    @abstractmethod
    def scores(self, net: Any, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """[B, captions]. A scorer that reads no caption gives [B, 1]."""

    def encode(self, net: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {numbered(self.name, number): x for number, x in enumerate(self.scores(net, tensors).unbind(1))}
