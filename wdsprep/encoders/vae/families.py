"""What differs between diffusers' VAE classes.

Each family's rule comes down to `stored = (raw - shift) * scale`, with one shift and scale per channel.
"""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsprep.encoders.checkpoint import Checkpoint, weight_files
from wdsprep.errors import UsageError

Config = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class TimeRule:
    """A clip's first frame makes one cell by itself. The first cells of a clip are those of a shorter one."""

    stride: int  # the frames in each later cell
    step: int  # a clip has 1 + k * step frames, and goes through the model so many at a time
    has_own_chunks: bool  # the library goes through a clip in chunks; see streaming.py for the others
    first_frame_alone: bool = True  # the first cell is what that frame would give as a still

    def allows(self, frames: int) -> bool:
        return (frames - 1) % self.step == 0

    def nearest(self, frames: int) -> tuple[int, int]:
        """The allowed lengths on both sides of one that is not."""
        below = frames - (frames - 1) % self.step
        return below, below + self.step

    def cells(self, frames: int) -> int:
        return 1 + (frames - 1) // self.stride


@dataclass(frozen=True, slots=True)
class VaeFamily:
    channels: int  # after patching
    stride: int  # pixels per latent cell, after patching
    shift: Any  # a number, or one per channel
    scale: Any
    posterior: bool = True
    patch: int = 1
    time_axis: bool = False  # it takes even a still with an axis for time
    time: TimeRule | None = None  # if it is supported for clips
    input_range: str | None = None  # if the class has a convention of its own; see pixels.py
    alpha: bool = False  # it takes a fourth channel
    grid: int = 0  # it resizes every image itself, and gives this many cells along each side


def with_defaults(config: Config) -> dict[str, Any]:
    """Old configs leave out what was then no setting: sd-vae-ft-mse its scaling factor, and LTX 0.9.0 its blocks."""
    import diffusers

    parameters = inspect.signature(getattr(diffusers, config["_class_name"]).__init__).parameters
    return {name: parameter.default for name, parameter in parameters.items()} | dict(config)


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


def _wan(config: Config, checkpoint: Checkpoint) -> VaeFamily:
    """diffusers feeds it four frames at a time, and drops any that are left over."""
    family, stride = _video(config, checkpoint), 2 ** sum(config["temperal_downsample"][: len(config["dim_mult"]) - 1])
    if family.alpha or stride > 4:
        return family
    return dataclasses.replace(family, time=TimeRule(stride, 4, has_own_chunks=True))


def _hunyuan_video(config: Config, checkpoint: Checkpoint) -> VaeFamily:
    stride = config["temporal_compression_ratio"]
    return dataclasses.replace(_hunyuan(config, checkpoint), time=TimeRule(stride, stride, has_own_chunks=False))


def _cogvideox(config: Config, checkpoint: Checkpoint) -> VaeFamily:
    """Its norms span chunks of 8 frames, of which the first has one more. Other lengths do not decode to themselves.

    `invert_scale_latents` changes only an image-to-video pipeline's first frame, and never the denoiser's latents.
    """
    time = TimeRule(config["temporal_compression_ratio"], 8, has_own_chunks=True, first_frame_alone=False)
    return dataclasses.replace(_kl(config, checkpoint), time_axis=True, time=time)


def _ltx_statistics(checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """They lie among the weights."""
    from safetensors import safe_open

    stem = "diffusion_pytorch_model"
    whole, index, *_ = weight_files(stem, checkpoint.fetch_weights(stem))
    shards = checkpoint.json(index)["weight_map"] if not checkpoint.file(whole) and checkpoint.file(index) else {}
    statistics = {}
    for name in ("latents_mean", "latents_std"):
        path = checkpoint.file(shards.get(name, whole))
        if path is None:
            raise UsageError(f"{checkpoint.model} needs its weights as {whole}")
        with safe_open(path, "pt") as weights:
            statistics[name] = weights.get_tensor(name).double().numpy()
    return statistics


def _ltx(config: Config, checkpoint: Checkpoint) -> VaeFamily:
    """Its encoder repeats one log variance for all channels, so its posterior looks like any other."""
    blocks = config["down_block_types"]
    count = len(config["block_out_channels"]) - (blocks[-1] == "LTXVideo095DownBlock3D")
    halvings = [
        "conv" if blocks[n] == "LTXVideoDownBlock3D" else config["downsample_type"][n]
        for n in range(count)
        if config["spatio_temporal_scaling"][n]
    ]
    stride = config["patch_size"] * 2 ** (len(halvings) - halvings.count("temporal"))
    time_stride = 2 ** (len(halvings) - halvings.count("spatial"))
    is_causal = config["encoder_causal"] and config["patch_size_t"] == 1
    time = TimeRule(time_stride, time_stride, has_own_chunks=False) if is_causal else None
    rule = normalization({**_ltx_statistics(checkpoint), **config})
    return VaeFamily(config["latent_channels"], stride, *rule, time_axis=True, time=time)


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
    "AutoencoderKLWan": _wan,
    "AutoencoderKLHunyuanVideo15": _hunyuan_video,
    "AutoencoderKLLTXVideo": _ltx,
    "AutoencoderKLCogVideoX": _cogvideox,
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
