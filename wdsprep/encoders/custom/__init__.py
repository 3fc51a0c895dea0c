"""An entry of the recipe's `custom` section: an encoder of the user's own."""

from typing import Literal

from pydantic import JsonValue, model_validator

from wdsprep.encoders.base import EncoderSpec
from wdsprep.plugins import PluginName
from wdsprep.records import MAIN


class CustomSpec(EncoderSpec):
    use: PluginName
    options: dict[str, JsonValue] = {}
    input: Literal["image", "text"] = "image"
    view: str = MAIN
    store: Literal["float16", "float32"] = "float16"

    @model_validator(mode="after")
    def _view_is_seen(self) -> "CustomSpec":
        if self.view != MAIN and not self.reads_pixels:
            raise ValueError("with `input: text` it sees no picture, so leave `view` out")
        return self

    @property
    def own_view(self) -> str:
        return self.view

    @property
    def reads_pixels(self) -> bool:
        return self.input == "image"

    @property
    def plugin(self) -> str:
        return self.use

    @property
    def encoder_class(self) -> str:
        return "wdsprep.encoders.custom.encoder:CustomEncoder"
