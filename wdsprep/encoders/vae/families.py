"""What differs between diffusers' VAE classes.

Each family's rule comes down to `stored = (raw - shift) * scale`, with one shift and scale per channel.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsprep.encoders.checkpoint import Checkpoint
from wdsprep.errors import UsageError

Config = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Family:
    channels: int  # after patching
    stride: int  # pixels per latent cell, after patching
    shift: Any  # a number, or one per channel
    scale: Any
    posterior: bool = True
    patch: int = 1
    time_axis: bool = False


def normalization(config: Config) -> tuple[Any, Any]:
    scale = config.get("scaling_factor") or 1.0
    if config.get("latents_mean") is not None and config.get("latents_std") is not None:
        return np.ravel(config["latents_mean"]), scale / np.ravel(config["latents_std"])
    return config.get("shift_factor") or 0.0, scale


def _kl(config: Config, checkpoint: Checkpoint) -> Family:
    return Family(config["latent_channels"], 2 ** (len(config["block_out_channels"]) - 1), *normalization(config))


def _deterministic(config: Config, checkpoint: Checkpoint) -> Family:
    stride = 2 ** (len(config["encoder_block_out_channels"]) - 1)
    return Family(config["latent_channels"], stride, *normalization(config), posterior=False)


def _flux2(config: Config, checkpoint: Checkpoint) -> Family:
    from safetensors import safe_open

    path = checkpoint.file("diffusion_pytorch_model.safetensors")
    if path is None or tuple(config["patch_size"]) != (2, 2):
        raise UsageError(f"{checkpoint.model} needs 2x2 patches and a diffusion_pytorch_model.safetensors")
    with safe_open(path, "pt") as weights:
        mean, variance = (weights.get_tensor(f"bn.running_{x}").double().numpy() for x in ("mean", "var"))
    scale = 1 / np.sqrt(variance + config["batch_norm_eps"])
    return Family(4 * config["latent_channels"], 2 ** len(config["block_out_channels"]), mean, scale, patch=2)


def _video(config: Config, checkpoint: Checkpoint) -> Family:
    stride = 2 ** (len(config["dim_mult"]) - 1) * (config.get("patch_size") or 1)
    return Family(config["z_dim"], stride, *normalization({**config, "scaling_factor": 1.0}), time_axis=True)


FAMILIES: dict[str, Callable[[Config, Checkpoint], Family]] = {
    "AutoencoderKL": _kl,
    "AutoencoderDC": _deterministic,
    "AutoencoderTiny": _deterministic,
    "AutoencoderKLFlux2": _flux2,
    "AutoencoderKLQwenImage": _video,
    "AutoencoderKLWan": _video,
}
