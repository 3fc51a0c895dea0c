"""An entry of the recipe's `custom` section: an encoder of the user's own."""

from typing import Literal

from pydantic import JsonValue

from wdsprep.encoders.base import Encoder, EncoderSpec
from wdsprep.media.images.spec import View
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

    def bind(self, name: str, view: View, pinned: str | None = None) -> Encoder:
        from wdsprep.encoders.custom.encoder import CustomEncoder

        return CustomEncoder(name, self, view)
