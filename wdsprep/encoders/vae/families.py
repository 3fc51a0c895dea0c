"""What differs between diffusers' VAE classes.

Each family's rule comes down to `stored = (raw - shift) * scale`, with one shift and scale per channel.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsprep.encoders.checkpoint import Checkpoint
from wdsprep.errors import UsageError

Config = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class VaeFamily:
    channels: int  # after patching
    stride: int  # pixels per latent cell, after patching
    shift: Any  # a number, or one per channel
    scale: Any
    posterior: bool = True
    patch: int = 1
    time_axis: bool = False
    input_range: str | None = None  # if the class has a convention of its own; see pixels.py
    alpha: bool = False  # it takes a fourth channel
    grid: int = 0  # it resizes every image itself, and gives this many cells along each side


def normalization(config: Config) -> tuple[Any, Any]:
    scale = config.get("scaling_factor") or 1.0
    if config.get("latents_mean") is not None and config.get("latents_std") is not None:
        return np.ravel(config["latents_mean"]), scale / np.ravel(config["latents_std"])
    return config.get("shift_factor") or 0.0, scale


def _kl(config: Config, checkpoint: Checkpoint) -> VaeFamily:
    return VaeFamily(config["latent_channels"], 2 ** (len(config["block_out_channels"]) - 1), *normalization(config))


def _deterministic(config: Config, checkpoint: Checkpoint) -> VaeFamily:
    stride = 2 ** (len(config["encoder_block_out_channels"]) - 1)
    return VaeFamily(config["latent_channels"], stride, *normalization(config), posterior=False)


def _flux2(config: Config, checkpoint: Checkpoint) -> VaeFamily:
    from safetensors import safe_open

    path = checkpoint.file("diffusion_pytorch_model.safetensors")
    if path is None or tuple(config["patch_size"]) != (2, 2):
        raise UsageError(f"{checkpoint.model} needs 2x2 patches and a diffusion_pytorch_model.safetensors")
    with safe_open(path, "pt") as weights:
        mean, variance = (weights.get_tensor(f"bn.running_{x}").double().numpy() for x in ("mean", "var"))
    scale = 1 / np.sqrt(variance + config["batch_norm_eps"])
    return VaeFamily(4 * config["latent_channels"], 2 ** len(config["block_out_channels"]), mean, scale, patch=2)


def _video(config: Config, checkpoint: Checkpoint) -> VaeFamily:
    patch = config.get("patch_size") or 1
    channels = config.get("input_channels") or config.get("in_channels", 3) // patch**2
    stride, rule = 2 ** (len(config["dim_mult"]) - 1) * patch, normalization({**config, "scaling_factor": 1.0})
    return VaeFamily(config["z_dim"], stride, *rule, time_axis=True, alpha=channels == 4)


def _kl_with_another_decoder(widths: str) -> Callable[[Config, Checkpoint], VaeFamily]:
    """`widths` names the entry that lists the encoder's blocks."""
    return lambda config, checkpoint: _kl({**config, "block_out_channels": config[widths]}, checkpoint)


def _hunyuan(config: Config, checkpoint: Checkpoint) -> VaeFamily:
    has_time = "temporal_compression_ratio" in config  # the refiner's
    return VaeFamily(
        config["latent_channels"], config["spatial_compression_ratio"], *normalization(config), time_axis=has_time
    )


def _h3(config: Config, checkpoint: Checkpoint) -> VaeFamily:
    stride = math.prod(config["spatial_downsample_factors"])
    has_time = config["_class_name"] != "AutoencoderKLMiniMaxH3Image"
    return VaeFamily(
        config["latent_channels"], stride, *normalization(config), time_axis=has_time, input_range="imagenet"
    )


def _kvae(config: Config, checkpoint: Checkpoint) -> VaeFamily:
    return VaeFamily(config["z_channels"], 2 ** (len(config["ch_mult"]) - 1), *normalization(config))


def _vq(config: Config, checkpoint: Checkpoint) -> VaeFamily:
    """Its latents are not yet quantised; its decoder does that."""
    channels = config.get("vq_embed_dim") or config["latent_channels"]
    return VaeFamily(channels, 2 ** (len(config["block_out_channels"]) - 1), *normalization(config), posterior=False)


def _rae(config: Config, checkpoint: Checkpoint) -> VaeFamily:
    """It normalises both its pixels and its latents itself."""
    if not config["reshape_to_2d"]:
        raise UsageError(
            f"{checkpoint.model} gives a list of tokens (reshape_to_2d is off); call it in a `custom` plug-in"
        )
    grid = config["encoder_input_size"] // config["encoder_patch_size"]
    return VaeFamily(
        config["encoder_hidden_size"], config["patch_size"], 0.0, 1.0, posterior=False, input_range="unit", grid=grid
    )


FAMILIES: dict[str, Callable[[Config, Checkpoint], VaeFamily]] = {
    "AutoencoderKL": _kl,
    "AutoencoderDC": _deterministic,
    "AutoencoderTiny": _deterministic,
    "AutoencoderKLFlux2": _flux2,
    "AutoencoderKLQwenImage": _video,
    "AutoencoderKLQwenImage21": _video,
    "AutoencoderKLWan": _video,
    "AutoencoderKLHunyuanImage": _hunyuan,
    "AutoencoderKLHunyuanImageRefiner": _hunyuan,
    "AutoencoderKLMiniMaxH3Image": _h3,
    "AutoencoderKLPImageOSS": _h3,
    "AutoencoderKLPH3Image": _h3,  # the same class, as diffusers called it before 0.44
    "AutoencoderKLKVAE": _kvae,
    "AutoencoderRAE": _rae,
    "AsymmetricAutoencoderKL": _kl_with_another_decoder("down_block_out_channels"),
    "AutoencoderKLTemporalDecoder": _kl,
    "ConsistencyDecoderVAE": _kl_with_another_decoder("encoder_block_out_channels"),
    "VQModel": _vq,
}
