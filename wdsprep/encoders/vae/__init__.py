"""The recipe's `vae` section."""

from typing import Literal

from wdsprep.encoders.base import Encoder
from wdsprep.encoders.checkpoint import ModelName
from wdsprep.images.spec import ImageSpec
from wdsprep.records import Spec


class VaeSpec(Spec):
    model: ModelName = "stabilityai/sd-vae-ft-mse"
    subfolder: str | None = None
    revision: str | None = None
    latent: Literal["sample", "mean", "moments"] = "sample"
    normalize: bool = True
    store: Literal["float16", "float32", "uint8"] = "float16"
    input_range: Literal["signed", "unit"] = "signed"
    trust_remote_code: bool = False

    def bind(self, name: str, image: ImageSpec, pinned: str | None = None) -> Encoder:
        from wdsprep.encoders.vae.encoder import VaeEncoder

        return VaeEncoder(self, image, pinned)
