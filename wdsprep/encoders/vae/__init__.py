"""The recipe's `vae` section."""

from collections.abc import Sequence
from typing import Literal

from pydantic import JsonValue, model_validator

from wdsprep.encoders.base import EncoderSpec
from wdsprep.encoders.checkpoint import MODEL_FILES, Checkpoint, ModelName
from wdsprep.encoders.model_names import split_file
from wdsprep.encoders.vae.single_file import find_vae_file
from wdsprep.plugins import PluginName

DEFAULT_MODEL = "stabilityai/sd-vae-ft-mse"
_NORMALIZATION = ("scaling_factor", "shift_factor", "latents_mean", "latents_std", "batch_norm_eps")


def find_vae(
    model: str,
    subfolder: str | None,
    revision: str | None,
    usual: Sequence[str] = ("", "vae"),
    suffixes: Sequence[str] = MODEL_FILES,
) -> Checkpoint:
    """A VAE on its own, in a pipeline or in a single file. In a folder, the files with these `suffixes` are hashed."""
    path, base = split_file(model)
    if path:
        return find_vae_file(path, base, subfolder, revision, usual)
    return Checkpoint.find(model, subfolder, revision, usual, suffixes=suffixes)


class VaeSpec(EncoderSpec):
    model: ModelName = DEFAULT_MODEL
    subfolder: str | None = None
    revision: str | None = None
    use: PluginName | None = None
    options: dict[str, JsonValue] = {}
    config: dict[str, JsonValue] = {}  # in place of the model's own entries on normalisation
    latent: Literal["sample", "mean", "moments"] = "sample"
    normalize: bool = True
    store: Literal["float16", "float32", "uint8"] = "float16"
    input_range: Literal["signed", "unit"] = "signed"
    tiling: bool = False  # in space, as diffusers does it. It changes the latents.
    trust_remote_code: bool = False

    @model_validator(mode="after")
    def _one_model(self) -> "VaeSpec":
        if self.use and (self.model != DEFAULT_MODEL or self.subfolder or self.revision):
            raise ValueError("`use` and `model` both name a VAE; keep one")
        if self.options and not self.use:
            raise ValueError("`options` are for the function in `use`, and there is none")
        if unknown := sorted(self.config.keys() - set(_NORMALIZATION)):
            raise ValueError(f"`config` has {unknown[0]}, and may only have {', '.join(_NORMALIZATION)}")
        if self.use and self.config:
            raise ValueError("`config` is for a `model`; a plug-in normalises its latents itself")
        return self

    @property
    def frame(self) -> None:
        return None

    @property
    def plugin(self) -> str | None:
        return self.use

    @property
    def encoder_class(self) -> str:
        if self.use:
            return "wdsprep.encoders.vae.plugin:PluginVae"
        return "wdsprep.encoders.vae.encoder:VaeEncoder"
