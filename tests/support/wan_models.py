"""Small VAEs of Wan's architecture, one of each kind, and what diffusers makes of some pixels."""

import copy

import models
import pipelines
import torch

_WAN_22 = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
# The class, its config, and the pixels in a latent cell.
KINDS = {
    "qwen-image": ("AutoencoderKLQwenImage", {"dim_mult": [1, 2, 2]}, 4),
    "qwen-image with alpha": ("AutoencoderKLQwenImage", {"dim_mult": [2, 1], "input_channels": 4}, 2),
    "wan 2.1": ("AutoencoderKLWan", {"dim_mult": [1, 2], "num_res_blocks": 2}, 2),
    "wan 2.2": ("AutoencoderKLWan", {"dim_mult": [1, 2, 2], **_WAN_22}, 8),
    "wan 2.2, uneven": ("AutoencoderKLWan", {"dim_mult": [2, 1, 1], **_WAN_22}, 8),
    "qwen-image 2.1": ("AutoencoderKLQwenImage21", {"dim_mult": [1, 2, 2], "decoder_base_dim": 4}, 4),
}


def build(kind, width):
    """No gamma is one, and no bias is zero."""
    name, config, _ = KINDS[kind]
    shared = {"base_dim": width, "z_dim": 4, "num_res_blocks": 1, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    torch.manual_seed(0)
    return models.shaken(pipelines.recent(name)(**shared | config)).requires_grad_(False)


def pixels_for(kind, images, rows, columns):
    """uint8 [B, H, W, 3] that give this many rows and columns of cells."""
    stride = KINDS[kind][2]
    shape = images, rows * stride, columns * stride, 3
    return torch.randint(0, 256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def moments(vae, pixels, dtype=torch.float64):
    """By diffusers' own code, in that precision."""
    x = pixels.permute(0, 3, 1, 2).double() / 127.5 - 1
    if vae.encoder.conv_in.in_channels == 4:
        x = torch.cat([x, torch.ones_like(x[:, :1])], 1)
    return copy.deepcopy(vae).to(dtype).encode(x[:, :, None].to(dtype)).latent_dist.parameters[:, :, 0].double()
