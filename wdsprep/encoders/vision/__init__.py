"""An entry of the recipe's `vision` section."""

from typing import Literal

from wdsprep.encoders.base import EncoderSpec, Outputs
from wdsprep.encoders.checkpoint import ModelName
from wdsprep.media.images.spec import SizeField


class VisionSpec(EncoderSpec):
    """None follows the model's library; "repa" follows what REPA does for the model's family."""

    model: ModelName
    subfolder: str | None = None
    revision: str | None = None
    family: Literal["dinov2", "dino", "mae", "mocov3", "ijepa", "clip", "siglip"] | None = None
    outputs: Outputs[Literal["patches", "pooled"]] = ("patches",)
    size: SizeField | None = None
    final_norm: Literal[True, False, "repa"] | None = None
    class_token: Literal[True, False, "repa"] = False
    positions: Literal["library", "antialias"] = "library"
    projected: bool | None = None
    timm_arguments: dict[str, int | float | bool | str] = {}
    store: Literal["float16", "float32"] = "float16"

    @property
    def encoder_class(self) -> str:
        return "wdsprep.encoders.vision.encoder:VisionEncoder"
