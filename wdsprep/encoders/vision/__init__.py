"""An entry of the recipe's `vision` section."""

from typing import Literal

from wdsprep.dataset.codecs.state_types import StateType
from wdsprep.encoders.base import EncoderSpec, Outputs
from wdsprep.encoders.checkpoint import ModelName
from wdsprep.media.images.spec import SizeField
from wdsprep.records import MAIN


class VisionSpec(EncoderSpec):
    """None follows the model's library; "repa" follows what REPA does for the model's family."""

    model: ModelName
    subfolder: str | None = None
    revision: str | None = None
    view: str = MAIN
    family: Literal["dinov2", "dino", "mae", "mocov3", "ijepa", "clip", "siglip"] | None = None
    outputs: Outputs[Literal["patches", "pooled"]] = ("patches",)
    size: SizeField | None = None
    final_norm: Literal[True, False, "repa"] | None = None
    class_token: Literal[True, False, "repa"] = False
    positions: Literal["library", "antialias"] = "library"
    projected: bool | None = None
    timm_arguments: dict[str, int | float | bool | str] = {}
    store: StateType = "float16"

    @property
    def own_view(self) -> str:
        return self.view

    @property
    def encoder_class(self) -> str:
        return "wdsprep.encoders.vision.encoder:VisionEncoder"
