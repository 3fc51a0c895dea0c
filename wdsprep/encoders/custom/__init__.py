"""An entry of the recipe's `custom` section: an encoder of the user's own."""

from typing import Literal

from pydantic import JsonValue

from wdsprep.encoders.base import EncoderSpec
from wdsprep.plugins import PluginName


class CustomSpec(EncoderSpec):
    use: PluginName
    options: dict[str, JsonValue] = {}
    input: Literal["image", "text"] = "image"
    store: Literal["float16", "float32"] = "float16"

    @property
    def reads_pixels(self) -> bool:
        return self.input == "image"

    @property
    def plugin(self) -> str:
        return self.use

    @property
    def encoder_class(self) -> str:
        return "wdsprep.encoders.custom.encoder:CustomEncoder"
