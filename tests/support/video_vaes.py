"""Small random VAEs for clips, with the published strides, and what diffusers makes of some frames."""

from typing import NamedTuple

import diffusers
import models
import pytest
import torch

CHANNELS = 4
_MEAN, _STD = [0.3, -0.2, 0.1, -0.4], [1.5, 0.7, 2.0, 1.2]
_WAN = {"base_dim": 4, "z_dim": CHANNELS, "dim_mult": [1, 1, 2, 2], "num_res_blocks": 1}
_WAN |= {"latents_mean": _MEAN, "latents_std": _STD}
_WAN_22 = _WAN | {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
_WAN_22 |= {"scale_factor_spatial": 16}
_HUNYUAN = {"latent_channels": CHANNELS, "block_out_channels": (8, 8, 8, 16, 16), "layers_per_block": 1}
_LTX = {"latent_channels": CHANNELS, "block_out_channels": (8, 8, 16, 16), "decoder_block_out_channels": (8,) * 4}
_LTX |= {"layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 5}
_LTX_095 = _LTX | {
    "block_out_channels": (8, 8, 16, 16, 32),
    "down_block_types": ("LTXVideo095DownBlock3D",) * 4,
    "downsample_type": ("spatial", "temporal", "spatiotemporal", "spatiotemporal"),
    "spatio_temporal_scaling": (True,) * 4,
    "spatial_compression_ratio": 32,
    "temporal_compression_ratio": 8,
    "timestep_conditioning": True,
}
_COG = {"latent_channels": CHANNELS, "block_out_channels": (8,) * 4, "layers_per_block": 1, "norm_num_groups": 2}


class Kind(NamedTuple):
    name: str  # of diffusers' class
    config: dict
    stride: int  # the pixels along a cell's side
    time_stride: int  # the frames in each cell after the first
    step: int  # a clip has 1 + k * step frames


KINDS = {
    "wan 2.1": Kind("AutoencoderKLWan", _WAN, 8, 4, 4),
    "wan 2.2": Kind("AutoencoderKLWan", _WAN_22, 16, 4, 4),  # the 5B model's; A14B has the VAE of 2.1
    "hunyuanvideo 1.5": Kind("AutoencoderKLHunyuanVideo15", _HUNYUAN, 16, 4, 4),
    "ltx": Kind("AutoencoderKLLTXVideo", _LTX, 32, 8, 8),
    "ltx 0.9.5": Kind("AutoencoderKLLTXVideo", _LTX_095, 32, 8, 8),
    "cogvideox": Kind("AutoencoderKLCogVideoX", _COG, 8, 4, 8),
    "cogvideox 1.5": Kind(
        "AutoencoderKLCogVideoX", _COG | {"scaling_factor": 0.7, "invert_scale_latents": True}, 8, 4, 8
    ),
}


def build(kind, **config):
    """No gain is one, no bias is zero, and the latents need normalising."""
    if not hasattr(diffusers, name := KINDS[kind].name):
        pytest.skip(f"diffusers {diffusers.__version__} has no {name}")
    torch.manual_seed(0)
    vae = models.shaken(getattr(diffusers, name)(**KINDS[kind].config | config)).requires_grad_(False)
    if kind.startswith("ltx"):
        vae.latents_mean.copy_(torch.tensor(_MEAN))
        vae.latents_std.copy_(torch.tensor(_STD))
    return vae


def saved(kind, path, **config):
    """The folder, as a recipe's `vae` takes it."""
    return str(models.save(path, build(kind, **config)))


def pixels_for(kind, clips, frames, rows, columns):
    """uint8 [B, T, H, W, 3] that give this many rows and columns of cells."""
    stride = KINDS[kind].stride
    shape = clips, frames, rows * stride, columns * stride, 3
    return torch.randint(0, 256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def posterior(vae, pixels):
    """By diffusers' own `encode`, of uint8 [B, T, H, W, 3]."""
    vae.use_slicing = True  # HunyuanVideo 1.5's attention fails on a batch
    x = torch.as_tensor(pixels).permute(0, 4, 1, 2, 3).to(vae.dtype) / 127.5 - 1
    return vae.encode(x.contiguous()).latent_dist


def normalized(vae, latents):
    """[B, C, T, h, w], as the VAE's pipelines give them to the denoiser."""
    if type(vae).__name__ == "AutoencoderKLLTXVideo":
        own_rule = diffusers.LTXPipeline._normalize_latents
        return own_rule(latents, vae.latents_mean, vae.latents_std, vae.config.scaling_factor)
    if type(vae).__name__ == "AutoencoderKLWan":
        mean, std = (torch.tensor(vae.config[x]).view(-1, 1, 1, 1) for x in ("latents_mean", "latents_std"))
        return (latents - mean) / std
    return latents * vae.config.scaling_factor


def means(vae, pixels):
    """What `vae.latent: mean` should store for uint8 [B, T, H, W, 3]."""
    return normalized(vae, posterior(vae, pixels).mean)
