"""Qwen-Image's and Wan's video VAE on a still image, with 2-D convolutions.

Their causal 3-D convolutions put two frames of zeros before the first frame. With one frame, only the last of a
kernel's three time slices meets anything but zeros, so a 2-D convolution with that slice gives the same sum.
"""

from typing import Any

import torch


class _LastSlice(torch.nn.Module):
    """A causal 3-D convolution of [B, C, 1, H, W]."""

    def __init__(self, causal: Any) -> None:
        super().__init__()
        sides, _, above, *_ = causal._padding  # the order of `functional.pad`
        shape = causal.in_channels, causal.out_channels, causal.kernel_size[1:], causal.stride[1:], (above, sides)
        self.conv = torch.nn.Conv2d(*shape, device="meta")
        self.conv.weight = torch.nn.Parameter(causal.weight[:, :, -1].clone(), requires_grad=False)
        self.conv.bias = causal.bias
        # diffusers counts the 3-D convolutions to size its cache of frames, so an empty one stays.
        causal.weight = causal.bias = None
        self.replaced = causal

    def forward(self, x: torch.Tensor, earlier_frames: None = None) -> torch.Tensor:
        return self.conv(x[:, :, 0])[:, :, None]


def _sees_only_the_last_slice(module: Any) -> bool:
    """The convolutions that halve a video's length have no such padding, and are never called on one frame."""
    if not type(module).__name__.endswith("CausalConv3d"):
        return False
    return module._padding[4] == module.kernel_size[0] - 1


def use_2d_convolutions(vae: torch.nn.Module) -> None:
    """Rebuilds the model in place. It can no longer encode a video."""
    for parent in list(vae.modules()):
        for name, child in list(parent.named_children()):
            if _sees_only_the_last_slice(child):
                setattr(parent, name, _LastSlice(child))
