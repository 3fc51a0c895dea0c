"""What the vision encoder asks of a library, and how each family of models wants its pixels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.functional import interpolate

Color = tuple[float, ...]
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_OPENAI = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True, slots=True)
class VisionFamily:
    mean: Color
    std: Color
    scale: float | None  # of the crop's sides; None for the model's own size, antialiased
    repa_final_norm: bool = True
    repa_class_token: bool = False


FAMILIES = {
    "dinov2": VisionFamily(*_IMAGENET, 224 / 256),
    "ijepa": VisionFamily(*_IMAGENET, 224 / 256),
    "clip": VisionFamily(*_OPENAI, 224 / 256, repa_final_norm=False),
    "mae": VisionFamily(*_IMAGENET, 1, repa_final_norm=False),
    "mocov3": VisionFamily(*_IMAGENET, 1, repa_class_token=True),
    "dino": VisionFamily(*_IMAGENET, 1),
    "siglip": VisionFamily((0.5,) * 3, (0.5,) * 3, None),
}


class Features(NamedTuple):
    before_norm: torch.Tensor  # [B, prefix + patches, D]
    after_norm: torch.Tensor
    pooled: torch.Tensor | None


class Backbone(ABC):
    record: dict[str, Any]
    family: str | None
    patch: int
    own_size: int
    width: int
    prefix: int  # class and register tokens
    has_class_token: bool
    final_norm = True  # what the library itself returns
    projection = 0  # its width; 0 if there is none
    projects = False
    quick_gelu = False  # wdsprep replaces the architecture's activation, since the weights need that one
    colors: tuple[Color, Color] | None = None  # mean and deviation, where the checkpoint states them

    @abstractmethod
    def load(self, projected: bool) -> torch.nn.Module:
        """In fp32."""

    @abstractmethod
    def run(self, net: Any, x: torch.Tensor, projected: bool) -> Features: ...


def resample_positions(table: torch.Tensor, prefix: int, rows: int, columns: int) -> torch.Tensor:
    """[prefix + side * side, D] to [prefix + rows * columns, D]: bicubic and antialiased, as timm does it."""
    side = round((len(table) - prefix) ** 0.5)
    if (rows, columns) == (side, side):
        return table
    grid = table[prefix:].float().T.reshape(1, -1, side, side)
    grid = interpolate(grid, (rows, columns), mode="bicubic", antialias=True)
    return torch.cat([table[:prefix], grid.flatten(2)[0].T.to(table.dtype)])
